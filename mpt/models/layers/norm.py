"""LayerNorm and RMSNorm, fused with the residual addition before them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mpt.errors import require
from mpt.parallel.functions import gather_rows
from mpt.parallel.layers import zero_parameter
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Part
from mpt_kernels.backend import Backend
from mpt_kernels.norm import add_norm


@dataclass(frozen=True)
class NormSpec:
    size: int
    eps: float = 1e-5
    rms: bool = False
    """RMSNorm, which has no bias, instead of LayerNorm."""
    zero_centered: bool = False
    """The gain is one plus the weight, which is then named `centered_weight` and starts at zero."""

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
        self._weight_name = "centered_weight" if spec.zero_centered else "weight"
        self.register_parameter(self._weight_name, zero_parameter(layout, dtype, spec.size))
        self.bias = None if spec.rms else zero_parameter(layout, dtype, spec.size)

    @property
    def stored_gain(self) -> Tensor:
        """The weight, under either of its names."""
        return getattr(self, self._weight_name)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum."""
        spec = self.spec
        return add_norm(
            x,
            residual,
            self.stored_gain,
            self.bias,
            eps=spec.eps,
            rms=spec.rms,
            zero_centered=spec.zero_centered,
            backend=self.kernels,
        )


def add_and_norm(norm: Norm | None, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum. Either the norm or the residual may be missing."""
    if norm is not None:
        return norm(x, residual)
    total = x if residual is None else x + residual
    return total, total


class SplitRMSNorm(nn.Module):
    """An RMSNorm over `size` features that are split over TP. Each share is held by `copies` adjacent ranks."""

    def __init__(
        self, size: int, eps: float, copies: int, layout: Layout, dtype: torch.dtype, kernels: Backend
    ) -> None:
        super().__init__()
        self.size = size
        self.eps = eps
        self.copies = copies
        self.tp = layout.tp
        self.kernels = kernels
        self.weight = zero_parameter(layout, dtype, size * copies // self.tp.size)

    def forward(self, x: Tensor) -> Tensor:
        if self.tp.size == 1:
            return add_norm(x, None, self.weight, None, eps=self.eps, rms=True, backend=self.kernels)[0]
        own_squares = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32).square()
        squares = gather_rows(own_squares[None], self.tp, partial_gradient=True).sum(0)
        scale = torch.rsqrt(squares / (self.size * self.copies) + self.eps)
        return (x * scale[:, None] * self.weight).to(x.dtype)

    def parts(self, local: Part) -> Iterator[Part]:
        start = self.tp.rank // self.copies * len(self.weight)
        yield replace(local, shape=(self.size,), offset=(start,), copies=self.copies)
