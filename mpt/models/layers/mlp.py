"""The dense feed-forward part, with or without a gate."""

from collections.abc import Set
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.errors import require, require_choice
from mpt.models.batch import TokenBatch
from mpt.models.layers.spec import Footprint
from mpt.parallel.layers import ColumnParallelLinear, Projection, RowParallelLinear
from mpt.parallel.layout import Layout
from mpt_kernels.activation import bias_gelu, swiglu
from mpt_kernels.backend import Backend
from mpt_kernels.operands import ceil_div

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")


@dataclass(frozen=True)
class MLPSpec:
    hidden_size: int
    ffn_size: int
    activation: str = "gelu_tanh"
    gated: bool = False
    bias: bool = True

    def __post_init__(self) -> None:
        require_choice("activation", self.activation, ACTIVATIONS)
        require(self.ffn_size > 0, f"A model's sizes must be above 0, but its MLP's is {self.ffn_size}.")

    @property
    def up_projections(self) -> tuple[str, ...]:
        return ("gate", "up") if self.gated else ("up",)

    @property
    def is_swiglu(self) -> bool:
        return self.gated and self.activation == "silu"

    @property
    def flops_per_token(self) -> int:
        matrices = len(self.up_projections) + 1
        return 2 * matrices * self.hidden_size * self.ffn_size

    @property
    def tp_limit(self) -> None:
        """A width that TP does not divide is padded."""

    def matmul_sizes(self, tp: int) -> dict[str, int]:
        return {"MLP width": ceil_div(self.ffn_size, tp)}

    def footprint(self, tp: int, frozen: Set[str]) -> Footprint:
        activated = self.ffn_size / tp
        projected = len(self.up_projections) * activated
        saved = projected
        if "up" not in frozen:
            saved += self.hidden_size / tp
        # ReLU keeps its result instead of its input, and the down projection shares that tensor.
        if "down" not in frozen and self.activation != "relu":
            saved += activated
        # Only SwiGLU is one kernel. Any other gate keeps its activated half for the product.
        gate = activated if self.gated and self.activation != "silu" else 0
        return Footprint(saved + gate, column_output=projected, row_input=activated, forward_scratch=projected + gate)

    def build(self, layout: Layout, dtype: torch.dtype, kernels: Backend) -> "MLP":
        return MLP(self, layout, dtype, kernels)


class MLP(nn.Module):
    def __init__(self, spec: MLPSpec, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = kernels
        projections = dict.fromkeys(spec.up_projections, Projection(spec.ffn_size))
        self.up = ColumnParallelLinear(spec.hidden_size, projections, layout, bias=spec.bias, dtype=dtype)
        self.down = RowParallelLinear(spec.ffn_size, spec.hidden_size, layout, bias=spec.bias, dtype=dtype)

    def forward(self, x: Tensor, batch: TokenBatch, depth: int, rows: Tensor | None) -> Tensor:
        x = self.activate(self.up(x, batch.sequence_parallel))
        return self.down(x, batch.sequence_parallel)

    def activate(self, projected: Tensor) -> Tensor:
        """All that lies between the two linears."""
        if self.spec.is_swiglu:
            return swiglu(projected, backend=self.kernels)
        if not self.spec.gated:
            return self._nonlinearity(projected)
        gate, up = projected.chunk(2, dim=1)
        return self._nonlinearity(gate) * up

    def _nonlinearity(self, x: Tensor) -> Tensor:
        activation = self.spec.activation
        if activation.startswith("gelu"):
            # The matmul has already added the bias, which costs it nothing.
            return bias_gelu(x, None, approximate="tanh" if activation == "gelu_tanh" else "none", backend=self.kernels)
        return F.relu(x) if activation == "relu" else F.silu(x)
