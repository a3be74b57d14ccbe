"""The keys of PPO and GRPO."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mpt.config.algorithm import AlgorithmConfig
from mpt.config.data import DataConfig
from mpt.config.generation import SamplingConfig, sampling_settings
from mpt.config.parallel import LAYOUT_KEYS
from mpt.config.reward import RewardConfig
from mpt.config.rollout import RolloutConfig
from mpt.config.run import EvalConfig, ReferenceConfig, RunConfig, TrainConfig
from mpt.errors import UsageError, require, require_at_least, require_default


@dataclass
class RLTrainConfig(TrainConfig):
    offload: bool = False
    """Keeps frozen models and optimizer state in host memory whenever they are not in use."""


@dataclass
class SampledEvalConfig(EvalConfig):
    function: Any = None
    """Functions like reward.function that are only reported."""
    samples_per_prompt: int = 1
    """Completions of each prompt; pass@k is reported up to this k."""
    pass_reward: float = 1.0
    """A sample passes when its reward is at least this."""
    temperature: float | None = None
    """0 is greedy; null takes rollout.temperature."""
    top_p: float | None = None
    """null takes rollout.top_p."""
    top_k: int | None = None
    """null takes rollout.top_k."""
    max_new_tokens: int | None = None
    """null takes rollout.max_new_tokens."""
    prompts_per_round: int | None = None
    """Prompts that are sampled and then scored together; null takes a whole set, unless it has environments."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "eval", self, "prompts_per_round")

    def sampling(self, rollout: RolloutConfig) -> SamplingConfig:
        try:
            return rollout.sampling(n_samples_per_prompt=self.samples_per_prompt, **sampling_settings(self))
        except UsageError as error:
            raise UsageError(f"eval.{error}") from None


@dataclass
class RLConfig(RunConfig):
    has_teacher: ClassVar[bool] = False
    """A sample then has something to learn even without a reward."""

    data: DataConfig = field(default_factory=DataConfig)
    train: RLTrainConfig = field(default_factory=RLTrainConfig)
    eval: SampledEvalConfig = field(default_factory=SampledEvalConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        algorithm = self.algorithm
        rollout = self.rollout
        self.eval.sampling(rollout)
        samples = rollout.prompts_per_step * rollout.samples_per_prompt
        require(
            algorithm.minibatches <= samples,
            f"algorithm.minibatches={algorithm.minibatches} is more than a step's {samples} samples.",
        )
        if not self.has_teacher:
            self.require_groups()
        require(
            algorithm.length_buffer <= rollout.max_new_tokens, "algorithm.length_buffer is over rollout.max_new_tokens."
        )
        require(
            not (rollout.ranks and self.reward.has_own_layout),
            "With rollout.ranks, the reward model is on those ranks and has their layout. "
            "Remove reward.tp, pp, ep and cp.",
        )
        if not algorithm.kl_coef and ":" not in algorithm.loss:
            unused = "with algorithm.kl_coef=0 and a built-in loss"
            require_default("reference", self.reference, "path", *LAYOUT_KEYS, when=unused)

    @property
    def loss_arguments(self) -> dict[str, Any]:
        """`algorithm.loss_args`, with the defaults that other keys supply."""
        defaults = {"length": self.rollout.max_new_tokens} if self.algorithm.loss == "dr_grpo" else {}
        return defaults | self.algorithm.loss_args

    @property
    def named_sources(self) -> set[str]:
        """The sources of data that keys list by name."""
        training = self.data.train if isinstance(self.data.train, Mapping) else ()
        return {*training, *self.reward.by_source, *(self.reward.model_sources or ())}

    def require_groups(self) -> None:
        """Refuses lone samples if the algorithm would compare their rewards with those of others."""
        algorithm = self.algorithm
        compares = algorithm.advantage in ("grpo", "gdpo", "rloo") or algorithm.advantage_args.get("group_baseline")
        require(
            self.rollout.samples_per_prompt > 1 or not (compares or algorithm.dynamic_sampling),
            "This algorithm compares a prompt's samples: set rollout.samples_per_prompt to 2 or more.",
        )


@dataclass
class CriticConfig:
    path: str | None = None
    """The critic's start, with the actor's vocabulary; null takes model.path. A reward model brings its head."""
    lr: float | None = None
    """The critic's peak rate; null takes optim.lr."""
    on_actor: bool = False
    """A value head on the actor's trunk takes the place of a separate critic."""
    ranks: int = 0
    """The last so many ranks hold only the critic, which then updates while the actor does. At 0, all are shared."""
    tp: int = 1
    """Tensor-parallel ranks of a critic with its own ranks."""
    pp: int = 1
    """Pipeline stages of a critic with its own ranks."""
    cp: int = 1
    """Context-parallel ranks of a critic with its own ranks."""

    def __post_init__(self) -> None:
        require_at_least(0, "critic", self, "lr", "ranks")
        require_at_least(1, "critic", self, "tp", "pp", "cp")
        together = self.tp * self.pp * self.cp
        require(
            (self.ranks or 1) % together == 0,
            f"critic.tp, critic.pp and critic.cp need critic.ranks, as a multiple of {together}.",
        )
        require(
            not self.on_actor or (self.path, self.lr, self.ranks) == (None, None, 0),
            "With critic.on_actor there is no separate critic: remove critic.path, critic.lr and critic.ranks.",
        )


@dataclass
class PPOConfig(RLConfig):
    critic: CriticConfig = field(default_factory=CriticConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.critic.ranks and self.rollout.ranks),
            "critic.ranks and rollout.ranks both ask for the last ranks. Remove critic.ranks: the critic then shares "
            "the actor's ranks.",
        )


def grpo_algorithm() -> AlgorithmConfig:
    return AlgorithmConfig(
        epochs=1, minibatches=1, kl_coef=0.0, kl_in="loss", advantage="grpo", whiten_advantages=False
    )


def require_no_critic(algorithm: AlgorithmConfig) -> None:
    require(algorithm.advantage != "gae", "algorithm.advantage=gae needs a critic: use mpt ppo.")
    require_default("algorithm", algorithm, "value_clip", "value_coef", when="without a critic: use mpt ppo")


@dataclass
class GRPOConfig(RLConfig):
    rollout: RolloutConfig = field(default_factory=lambda: RolloutConfig(prompts_per_step=8, samples_per_prompt=8))
    algorithm: AlgorithmConfig = field(default_factory=grpo_algorithm)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_no_critic(self.algorithm)
