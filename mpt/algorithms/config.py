"""Keys for the RL algorithm."""

from dataclasses import dataclass, field
from typing import Any

from mpt.errors import require, require_at_least


@dataclass
class AlgorithmConfig:
    epochs: int = 2
    """Passes over a step's rollouts."""
    minibatches: int = 2
    """Updates in each pass."""
    kl_coef: float = 0.05
    """Weight of the penalty on each token's log-ratio to the reference. At 0 the built-in loss needs no reference."""
    kl_target: float | None = None
    """Makes the coefficient adaptive, steering a sample's summed KL to this value."""
    kl_horizon: float = 10000
    """Samples over which the adaptive coefficient moves by up to 20%."""
    loss: str = "ppo"
    """The policy loss: ppo, or file.py:name."""
    loss_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of that loss. ppo takes clip (0.2) and entropy_coef (0)."""
    advantage: str = "gae"
    """The advantage estimator: gae, or file.py:name."""
    advantage_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of that estimator. gae takes gamma (1) and lam (0.95)."""
    whiten_advantages: bool = True
    """Gives a step's advantages mean 0 and deviation 1, over all ranks."""
    value_clip: float | None = 0.2
    """How far a value may move from the rollout's before its error stops falling; null turns clipping off."""
    value_coef: float = 1.0
    """Weight of the value loss."""
    reward_clip: float | None = None
    """Rewards are clipped to plus or minus this, before scaling."""
    reward_scale: Any = 1.0
    """Rewards are divided by this number; running divides by the deviation of all rewards so far."""

    def __post_init__(self) -> None:
        require_at_least(1, "algorithm", self, "epochs", "minibatches", "kl_horizon")
        require_at_least(0, "algorithm", self, "kl_coef", "value_coef")
        require_at_least(0, "algorithm", self, "kl_target", "value_clip", "reward_clip", inclusive=False)
        require(self.kl_target is None or self.kl_coef > 0, "algorithm.kl_target needs algorithm.kl_coef above 0.")
        require(
            self.reward_scale == "running" or (type(self.reward_scale) in (int, float) and self.reward_scale > 0),
            f"algorithm.reward_scale must be running or a number above 0, not {self.reward_scale}.",
        )
