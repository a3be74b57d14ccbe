"""LayerNorm and RMSNorm, fused with the residual addition before them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpt.errors import require
from mpt.parallel.layers import zero_parameter
from mpt.parallel.layout import Layout
from mpt_kernels.backend import Backend
from mpt_kernels.norm import add_norm


@dataclass(frozen=True)
class NormSpec:
    size: int
    eps: float = 1e-5
    rms: bool = False
    """RMSNorm, which has no bias, instead of LayerNorm."""

    def __post_init__(self) -> None:
        require(0 <= self.eps < math.inf, f"A model's norm_eps must be finite and at least 0, not {self.eps}.")

    def saved_values(self, tp: int) -> float:
        """The values per token that one rank keeps for the backward pass: its share of the input."""
        return self.size / tp

    def build(self, layout: Layout, dtype: torch.dtype, kernels: Backend) -> "Norm":
        return Norm(self, layout, dtype, kernels)


class Norm(nn.Module):
    def __init__(self, spec: NormSpec, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = kernels
        self.weight = zero_parameter(layout, dtype, spec.size)
        self.bias = None if spec.rms else zero_parameter(layout, dtype, spec.size)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum."""
        return add_norm(x, residual, self.weight, self.bias, eps=self.spec.eps, rms=self.spec.rms, backend=self.kernels)
