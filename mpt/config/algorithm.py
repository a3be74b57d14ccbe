"""Keys for the RL algorithm."""

from dataclasses import dataclass, field
from typing import Any

from mpt.errors import require, require_at_least, require_choice, require_default


@dataclass
class AlgorithmConfig:
    epochs: int = 2
    """Passes over a step's rollouts."""
    minibatches: int = 2
    """Updates in each pass."""
    kl_coef: float = 0.05
    """Weight of the penalty on each token's log-ratio to the reference. At 0 the built-in loss needs no reference."""
    kl_in: str = "reward"
    """Where that penalty goes: into each token's reward, or into the loss as the k3 estimate."""
    kl_target: float | None = None
    """Makes the coefficient adaptive, steering a sample's summed KL to this value."""
    kl_horizon: float = 10000
    """Samples over which the adaptive coefficient moves by up to 20%."""
    loss: str = "ppo"
    """The policy loss: ppo, gspo, cispo, sapo, dr_grpo, or file.py:name."""
    loss_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of that loss, such as clip, clip_high and entropy_coef."""
    advantage: str = "gae"
    """The advantage estimator: gae, grpo, gdpo, rloo, reinforce_pp, or file.py:name."""
    advantage_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of that estimator, such as gae's gamma and lam."""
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
    length_buffer: int = 0
    """Over the last so many tokens of rollout.max_new_tokens, a completion's reward falls by length_penalty."""
    length_penalty: float = 1.0
    """What a completion of the full length loses."""
    mask_cut_samples: bool = False
    """Samples that a length limit ended get no gradient. Their rewards still count in their groups' baselines."""
    dynamic_sampling: int = 0
    """Drops groups whose rewards are all equal, and samples up to this many more batches to replace them."""
    skip_zero_advantage: bool = True
    """Groups with no advantage are left out of the passes, where that leaves the update as it is."""
    routing_replay: bool = True
    """In a mixture of experts, the actor trains each token on the experts that the sampler chose for it."""

    def __post_init__(self) -> None:
        require_choice("algorithm.kl_in", self.kl_in, ("reward", "loss"))
        require_at_least(1, "algorithm", self, "epochs", "minibatches", "kl_horizon")
        require_at_least(0, "algorithm", self, "kl_coef", "value_coef", "length_buffer", "dynamic_sampling")
        require_at_least(0, "algorithm", self, "kl_target", "value_clip", "reward_clip", inclusive=False)
        require(self.kl_target is None or self.kl_coef > 0, "algorithm.kl_target needs algorithm.kl_coef above 0.")
        if self.kl_target is None:
            require_default("algorithm", self, "kl_horizon", when="without algorithm.kl_target")
        if not self.length_buffer:
            require_default("algorithm", self, "length_penalty", when="without algorithm.length_buffer")
        if self.advantage == "gdpo":
            when = "with algorithm.advantage=gdpo, which normalises each reward term"
            require_default("algorithm", self, "reward_clip", "reward_scale", when=when)
            require(self.kl_in == "loss" or not self.kl_coef, "algorithm.advantage=gdpo needs algorithm.kl_in=loss.")
        require(
            self.reward_scale == "running" or (type(self.reward_scale) in (int, float) and self.reward_scale > 0),
            f"algorithm.reward_scale must be running or a number above 0, not {self.reward_scale}.",
        )

    @property
    def reads_reward_terms(self) -> bool:
        """Whether the advantage estimator may need each term of a reward, and not only their sum."""
        return self.advantage == "gdpo" or ":" in self.advantage
