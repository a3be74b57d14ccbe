"""Keys for the parallel layout and the optimizer."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mpt.errors import require, require_at_least, require_choice, require_default

LAYOUT_KEYS = ("tp", "pp", "ep", "cp")


@dataclass
class ParallelConfig:
    tp: int = 1
    """Tensor-parallel ranks. Data parallelism takes what remains of the world."""
    pp: int = 1
    """Pipeline stages."""
    virtual_stages: int = 1
    """Chunks of layers on each stage. More shrink the pipeline's bubble, and send as many times more between stages."""
    ep: int = 1
    """DP ranks over which a mixture's experts are split, besides the TP ranks. It must divide their number."""
    cp: int = 1
    """DP ranks that split each micro-batch's rows, for long samples. They still generate as separate replicas."""
    timeout: float = 1800
    """In training, seconds without progress before the ranks give up. Loading, saving and export get ten times that."""

    def __post_init__(self) -> None:
        require_at_least(1, "parallel", self, "tp", "pp", "virtual_stages", "ep", "cp", "timeout")
        require(self.pp > 1 or self.virtual_stages == 1, "parallel.virtual_stages above 1 needs parallel.pp above 1.")


@dataclass(kw_only=True)
class FrozenLayoutKeys:
    """Gives a frozen model a layout of its own, on the actor's ranks."""

    tp: int | None = None
    """Tensor-parallel ranks of this frozen model, which shares the actor's ranks; null takes parallel.tp."""
    pp: int | None = None
    """Pipeline stages of this frozen model; null takes parallel.pp."""
    ep: int | None = None
    """DP ranks over which this frozen model's experts are split; null takes parallel.ep."""
    cp: int | None = None
    """Context-parallel ranks of this frozen model; null takes parallel.cp."""

    @property
    def has_own_layout(self) -> bool:
        return any(getattr(self, name) for name in LAYOUT_KEYS)

    def sizes(self, section: str, usual: ParallelConfig, ranks: int, has_experts: bool) -> ParallelConfig | None:
        """The model's layout on `ranks` ranks, or None if it is the `usual` one.

        A size that is not given is the usual one, or else its largest divisor that fits beside the given sizes.
        """
        given = {name: size for name in LAYOUT_KEYS if (size := getattr(self, name))}
        if all(size == getattr(usual, name) for name, size in given.items()):
            return None
        # EP and CP each divide the DP ranks by themselves.
        least_dp = math.lcm(self.ep or 1, self.cp or 1)
        together = (self.tp or 1) * (self.pp or 1) * least_dp
        keys = " and ".join(f"{section}.{name}={size}" for name, size in given.items())
        require(ranks % together == 0, f"With {keys}, the actor needs a multiple of {together} ranks, not {ranks}.")
        tp = self.tp or math.gcd(usual.tp, ranks // together)
        pp = self.pp or math.gcd(usual.pp, ranks // (tp * least_dp))
        dp = ranks // (tp * pp)
        ep = self.ep or (math.gcd(usual.ep, dp) if has_experts else 1)
        return ParallelConfig(tp, pp, ep=ep, cp=self.cp or math.gcd(usual.cp, dp), timeout=usual.timeout)


class RunLength(NamedTuple):
    planned: int
    """The number of steps, if each uses one batch of the data."""
    last: int
    """The step at which the run ends, as far as is known now."""


@dataclass
class OptimConfig:
    lr: float = 1e-6
    """AdamW's peak learning rate."""
    beta1: float = 0.9
    """Decay of Adam's first moment."""
    beta2: float = 0.999
    """Decay of Adam's second moment."""
    eps: float = 1e-8
    """Added to Adam's denominator."""
    weight_decay: float = 0.0
    """Decoupled weight decay of matrices; biases and norms have none."""
    clip_norm: float | None = 1.0
    """Limit of each model's global gradient norm; null turns clipping off."""
    schedule: str = "constant"
    """The rate after warm-up: constant, linear or cosine."""
    warmup_steps: int = 0
    """Steps over which the rate rises linearly."""
    warmup_ratio: float | None = None
    """The share of the run's steps that warm up, in the place of optim.warmup_steps."""
    decay_steps: int | None = None
    """Steps, warm-up included, after which a linear or cosine schedule stays at its floor; null is the whole run."""
    min_lr_ratio: float = 0.0
    """That floor, as a share of the peak rate."""
    implementation: str = "torch"
    """Whose fused AdamW kernel makes the update: torch, or apex, which has never run on a GPU."""

    def __post_init__(self) -> None:
        require_at_least(0, "optim", self, "lr", "beta1", "beta2", "weight_decay", "warmup_steps", "min_lr_ratio")
        require_at_least(0, "optim", self, "eps", "clip_norm", inclusive=False)
        require(max(self.beta1, self.beta2) < 1, "optim.beta1 and optim.beta2 must be below 1.")
        require(self.min_lr_ratio <= 1, "optim.min_lr_ratio is a share of the peak rate, so at most 1.")
        require_choice("optim.implementation", self.implementation, ("torch", "apex"))
        require_choice("optim.schedule", self.schedule, ("constant", "linear", "cosine"))
        if self.warmup_ratio is not None:
            require(0 <= self.warmup_ratio <= 1, f"optim.warmup_ratio must be from 0 to 1, not {self.warmup_ratio}.")
            require(not self.warmup_steps, "Set optim.warmup_steps or optim.warmup_ratio, not both.")
        if self.schedule == "constant":
            require(self.decay_steps is None, "optim.decay_steps needs optim.schedule=linear or cosine.")
            require_default("optim", self, "min_lr_ratio", when="without optim.schedule=linear or cosine")
        elif self.decay_steps is not None:
            require(self.decay_steps > self.warmup_steps, "optim.decay_steps must be above optim.warmup_steps.")

    def rate_factor(self, step: int, length: RunLength | None = None) -> float:
        """The share of the peak rate at `step`, counted from 1. The first step after warm-up has all of it."""
        warmup = self.warmup_steps
        if self.warmup_ratio:
            assert length, "optim.warmup_ratio needs the run's length."
            # A run that drops prompts can end long before its planned length.
            warmup = math.ceil(self.warmup_ratio * min(length.planned, length.last))
        if step <= warmup:
            return step / warmup
        if self.schedule == "constant":
            return 1.0
        end = self.decay_steps
        if end is None:
            assert length, "A schedule without optim.decay_steps needs the run's length."
            end = length.last
        progress = min(1.0, (step - 1 - warmup) / max(1, end - warmup))
        left = 1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * left
