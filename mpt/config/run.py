"""The keys of a training run."""

import math
from dataclasses import dataclass, field
from typing import Any

from mpt.config.data import SourceConfig
from mpt.config.model import KERNELS, PRECISIONS, LoraConfig, ModelConfig
from mpt.config.parallel import LAYOUT_KEYS, FrozenLayoutKeys, OptimConfig, ParallelConfig
from mpt.errors import require, require_at_least, require_choice

DEFAULT_KEEP = 2
# These leave a run's meaning alone, so a resumed run may change them. The data is checked by its content instead.
FREE_KEYS = (
    *("output", "log", "kernels", "parallel", "checkpoint", "eval.every", "data.train", "data.eval", "reward.timeout"),
    *("train.steps", "train.epochs", "train.microbatch_tokens", "train.recompute", "rollout.save"),
    *("optim.implementation", "train.offload", "critic.ranks", "critic.tp", "critic.pp", "critic.cp"),
    *("rollout.servers", "rollout.weights_dir", "rollout.timeout", "rollout.retries", "rollout.max_episodes"),
    *("rollout.cache_gib", "rollout.max_batch", "rollout.prefill_tokens", "rollout.cuda_graphs"),
    *("rollout.prefix_cache", "rollout.max_failure_share", "reward.workers", "reward.retries"),
    "eval.prompts_per_round",
    *("reward.per_sample", "data.cache_gib", "rollout.keep_steps"),
    *(f"{section}.{name}" for section in ("reference", "reward", "teacher") for name in LAYOUT_KEYS),
    *("rollout.ranks", "rollout.tp", "rollout.pp", "rollout.ep"),
    *("algorithm.skip_zero_advantage", "rollout.speculation", "rollout.balance"),
)


@dataclass
class TrainConfig:
    steps: int = 100
    """The step at which the run ends. An RL step is one rollout and its updates."""
    epochs: float | None = None
    """Passes over the training data, in the place of train.steps. It may be a fraction."""
    seed: int = 0
    """Decides the data order, the samples and the minibatches."""
    microbatch_tokens: int | None = None
    """Tokens a pass. It changes memory and speed, not the result. null is 2048 on a CPU, 4096 or more on a GPU."""
    precision: str = "auto"
    """fp32, bf16 or fp16 weights and activations. auto is bf16 where the hardware has it, and otherwise fp32."""
    recompute: bool = False
    """Saves memory by running each block again in the backward pass."""
    fp8: bool = False
    """Runs the blocks' matmuls in FP8 in training passes, with transformer-engine. It has never run on a GPU."""
    init_from: str | None = None
    """A checkpoint of another run to carry on from, with its step, optimizer state and data position."""

    def __post_init__(self) -> None:
        require_at_least(1, "train", self, "steps", "microbatch_tokens")
        require_at_least(0, "train", self, "seed")
        if self.epochs is not None:
            require(0 < self.epochs < math.inf, f"train.epochs must be a finite number above 0, not {self.epochs}.")
            require(self.steps == TrainConfig.steps, "Set train.steps or train.epochs, not both.")
        require_choice("train.precision", self.precision, PRECISIONS)

    @property
    def length_key(self) -> str:
        """The key that decides how long the run is."""
        return "train.steps" if self.epochs is None else "train.epochs"

    @property
    def least_microbatch_tokens(self) -> int:
        """What a GPU that is short of memory runs."""
        return self.microbatch_tokens or 4096


@dataclass
class CheckpointConfig:
    every: int = 50
    """Steps between checkpoints. The last step always saves; at 0, only it does."""
    keep: Any = "auto"
    """How many of the newest checkpoints stay, besides the best; null keeps all. auto is 2, or what the run had."""
    background: bool = True
    """Writes while training goes on, from a copy in host memory of each rank's share of the checkpoint."""
    export_dtype: str = "auto"
    """The final model's type: fp32, bf16, fp16, or auto, which is 16 bits only if that keeps 90% of the update."""

    def __post_init__(self) -> None:
        require_at_least(0, "checkpoint", self, "every")
        if self.keep not in ("auto", None):
            require(type(self.keep) is int, f"checkpoint.keep must be a whole number, null or auto, not {self.keep}.")
            require_at_least(1, "checkpoint", self, "keep")
        require_choice("checkpoint.export_dtype", self.export_dtype, PRECISIONS)


@dataclass
class EvalConfig:
    every: int = 50
    """Steps between evaluations. The start and the last step always evaluate; at 0, only they do."""
    metric: str | None = None
    """The metric that decides best_checkpoint. By default, the first one that evaluation reports."""
    lower_is_better: bool | None = None
    """Whether that metric's lowest value is the best. null goes by its name: true for a loss or an error."""

    def __post_init__(self) -> None:
        require_at_least(0, "eval", self, "every")

    @property
    def first_metric(self) -> str:
        return "reward"


@dataclass
class LogConfig:
    tensorboard: bool = False
    """Also writes the metrics for TensorBoard, under tensorboard/ in the output."""
    wandb: str | None = None
    """Also sends the metrics and the keys to this Weights & Biases project."""
    profile_steps: list[int] = field(default_factory=list)
    """Steps that torch.profiler records, such as [3]. Each gives a trace under profile/ in the output."""
    profile_ranks: list[int] = field(default_factory=lambda: [0])
    """The ranks that record those steps."""
    peak_tflops: float | None = None
    """A device's peak TFLOP/s, of which perf/mfu is the share; null knows the A100, H100, H200 and B200."""

    def __post_init__(self) -> None:
        require_at_least(0, "log", self, "peak_tflops", inclusive=False)
        require(min(self.profile_steps, default=1) >= 1, "log.profile_steps counts steps from 1.")
        require(min(self.profile_ranks, default=-1) >= 0, "log.profile_ranks needs at least one rank, counted from 0.")


@dataclass
class RunConfig:
    """What every training job has."""

    output: str = "runs/latest"
    """The folder for metrics, samples, checkpoints and the final model. Every rank must see it."""
    kernels: str = "auto"
    """triton, torch, or auto: Triton on CUDA and torch on a CPU."""
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: SourceConfig = field(default_factory=SourceConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)

    def __post_init__(self) -> None:
        require_choice("kernels", self.kernels, KERNELS)


@dataclass
class ReferenceConfig(FrozenLayoutKeys):
    path: str | None = None
    """The frozen model that the trained one is kept close to, with the same vocabulary; null takes model.path."""

    def __post_init__(self) -> None:
        require_at_least(1, "reference", self, *LAYOUT_KEYS)
