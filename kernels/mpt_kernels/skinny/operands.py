"""What a skinny matmul can do beside its product."""

from typing import NamedTuple

from torch import Tensor

NO_GROUP = -1


class InputNorm(NamedTuple):
    """The matmul's input is the RMSNorm of `x + residual`, as `add_norm` defines it."""

    residual: Tensor | None
    weight: Tensor
    eps: float
    zero_centered: bool = False


class LowRank(NamedTuple):
    """LoRA for a weight that stacks several projections. Those in one group share their rows of `lora_A`."""

    lora_A: Tensor
    """`[groups * rank, inputs]`."""
    lora_B: Tensor
    """`[outputs, rank]`."""
    scale: float
    widths: tuple[int, ...]
    """The number of outputs in each projection."""
    groups: tuple[int, ...]
    """The group of each projection, or `NO_GROUP` for one that is not adapted."""

    @property
    def rank(self) -> int:
        return self.lora_B.shape[1]
