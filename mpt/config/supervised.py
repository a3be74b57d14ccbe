"""The keys of the supervised jobs. A section is subclassed where a job has more keys, or other defaults."""

from dataclasses import dataclass, field

from mpt.config.data import CorpusConfig, ExampleConfig
from mpt.config.parallel import OptimConfig
from mpt.config.run import EvalConfig, ReferenceConfig, RunConfig, TrainConfig
from mpt.errors import require, require_at_least


@dataclass
class BatchConfig(TrainConfig):
    batch_size: int = 32
    """Examples, pairs or sequences in a step, over all ranks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "train", self, "batch_size")


@dataclass
class DropoutConfig(BatchConfig):
    hidden_dropout: float | None = 0.0
    """Dropout on the embeddings and on each block's two outputs; null takes the rate in the model's config."""
    load_balancing_coef: float | None = 0.0
    """Weight of a mixture of experts' load-balancing loss; null takes the model's router_aux_loss_coef."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "train", self, "load_balancing_coef")
        rate = self.hidden_dropout or 0
        require(0 <= rate < 1, f"train.hidden_dropout must be at least 0 and below 1, not {rate}.")


@dataclass
class ValidationConfig(EvalConfig):
    batches: int | None = None
    """An evaluation reads at most this many batches of each set, the same ones each time; null reads all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "eval", self, "batches")

    @property
    def first_metric(self) -> str:
        return "loss"


@dataclass
class FineTuningOptimConfig(OptimConfig):
    lr: float = 2e-5


@dataclass
class SupervisedConfig(RunConfig):
    data: ExampleConfig = field(default_factory=ExampleConfig)
    train: BatchConfig = field(default_factory=BatchConfig)
    eval: ValidationConfig = field(default_factory=ValidationConfig)


@dataclass
class SFTConfig(SupervisedConfig):
    train: DropoutConfig = field(default_factory=DropoutConfig)
    optim: FineTuningOptimConfig = field(default_factory=FineTuningOptimConfig)


@dataclass
class RewardModelConfig(SupervisedConfig):
    optim: FineTuningOptimConfig = field(default_factory=FineTuningOptimConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.data.chat_template_kwargs,
            "Remove data.chat_template_kwargs: a reward model's template gets no arguments when it scores rollouts.",
        )


@dataclass
class DPOAlgorithmConfig:
    beta: float = 0.1
    """Scales the log-ratios to the reference. A higher value keeps the model closer to it."""

    def __post_init__(self) -> None:
        require_at_least(0, "algorithm", self, "beta", inclusive=False)


@dataclass
class DPOConfig(SupervisedConfig):
    algorithm: DPOAlgorithmConfig = field(default_factory=DPOAlgorithmConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)


@dataclass
class PretrainBatchConfig(DropoutConfig):
    hidden_dropout: float | None = None
    load_balancing_coef: float | None = None


@dataclass
class PretrainOptimConfig(OptimConfig):
    lr: float = 3e-4
    beta2: float = 0.95
    weight_decay: float = 0.1


@dataclass
class PretrainValidationConfig(ValidationConfig):
    batches: int | None = 20


@dataclass
class PretrainConfig(SupervisedConfig):
    data: CorpusConfig = field(default_factory=CorpusConfig)  # type: ignore[assignment]
    train: PretrainBatchConfig = field(default_factory=PretrainBatchConfig)
    optim: PretrainOptimConfig = field(default_factory=PretrainOptimConfig)
    eval: PretrainValidationConfig = field(default_factory=PretrainValidationConfig)
