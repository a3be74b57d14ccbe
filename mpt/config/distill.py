"""The keys of on-policy distillation."""

from dataclasses import dataclass, field
from typing import ClassVar

from mpt.config.algorithm import AlgorithmConfig
from mpt.config.parallel import LAYOUT_KEYS, FrozenLayoutKeys
from mpt.config.rl import RLConfig, SampledEvalConfig, grpo_algorithm, require_no_critic
from mpt.config.rollout import RolloutConfig
from mpt.errors import require, require_at_least, require_choice, require_default

KL_METRIC = "distill/kl"


@dataclass
class TeacherConfig(FrozenLayoutKeys):
    path: str | None = None
    """The frozen model that the student learns from. Its tokenizer must have the student's tokens and ids."""
    by_source: dict[str, str] = field(default_factory=dict)
    """Other teachers for some data sources, as teacher.by_source.math=MODEL. teacher.path has the remaining rows."""

    def __post_init__(self) -> None:
        require_at_least(1, "teacher", self, *LAYOUT_KEYS)
        for source, path in self.by_source.items():
            require(path, f"teacher.by_source.{source} must name a model.")

    def path_of(self, source: str) -> str | None:
        return self.by_source.get(source, self.path)

    def keys_by_path(self) -> dict[str, str]:
        """Each different teacher, with the first key that names it."""
        keys = {self.path: "teacher.path"} if self.path else {}
        for source, path in sorted(self.by_source.items()):
            keys.setdefault(path, f"teacher.by_source.{source}")
        return keys


@dataclass
class DivergenceConfig:
    divergence: str = "reverse_kl"
    """reverse_kl, forward_kl or jsd over the whole vocabulary; or sampled, the reverse KL at the sampled tokens."""
    beta: float = 0.5
    """For jsd, the teacher's share of the mixture. Near 0 it acts like forward_kl, and near 1 like reverse_kl."""
    coef: float = 1.0
    """The weight of the divergence beside the rewards' policy loss."""

    def __post_init__(self) -> None:
        require_choice("distill.divergence", self.divergence, ("reverse_kl", "forward_kl", "jsd", "sampled"))
        require_at_least(0, "distill", self, "coef", inclusive=False)
        if self.divergence != "jsd":
            require_default("distill", self, "beta", when="without distill.divergence=jsd")
        require(
            0 < self.beta < 1,
            f"distill.beta must be between 0 and 1, not {self.beta}. For TRL's beta of 0 or 1, set distill.divergence "
            "to forward_kl or reverse_kl.",
        )

    @property
    def is_sampled(self) -> bool:
        return self.divergence == "sampled"

    @property
    def head_beta(self) -> float:
        """The `beta` of `linear_divergence`."""
        return {"reverse_kl": 1.0, "forward_kl": 0.0}.get(self.divergence, self.beta)


@dataclass
class DistillEvalConfig(SampledEvalConfig):
    @property
    def first_metric(self) -> str:
        return KL_METRIC


@dataclass
class DistillConfig(RLConfig):
    has_teacher: ClassVar[bool] = True

    eval: DistillEvalConfig = field(default_factory=DistillEvalConfig)
    rollout: RolloutConfig = field(default_factory=lambda: RolloutConfig(prompts_per_step=16, samples_per_prompt=4))
    algorithm: AlgorithmConfig = field(default_factory=grpo_algorithm)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    distill: DivergenceConfig = field(default_factory=DivergenceConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        algorithm = self.algorithm
        require_no_critic(algorithm)
        require(
            not algorithm.dynamic_sampling,
            "algorithm.dynamic_sampling drops groups whose rewards are equal, but those learn from the teacher too. "
            "Remove it.",
        )
        require(
            algorithm.kl_in == "loss", "In distillation a sample may have no reward, so algorithm.kl_in must be loss."
        )
        require(
            not (self.distill.is_sampled and algorithm.loss == "gspo"),
            "distill.divergence=sampled gives each token its own advantage, but gspo has one ratio per sample. "
            "Choose another algorithm.loss.",
        )

    @property
    def named_sources(self) -> set[str]:
        return super().named_sources | self.teacher.by_source.keys()
