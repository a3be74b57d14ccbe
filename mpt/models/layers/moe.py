"""The sparse feed-forward part: a router, the experts that it chooses from, and any shared experts."""

from collections.abc import Set
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.errors import require
from mpt.models.batch import TokenBatch
from mpt.models.layers.mlp import MLPSpec
from mpt.models.layers.router import RouterSpec
from mpt.models.layers.spec import Footprint, TPLimit
from mpt.parallel.dispatch import even_reach
from mpt.parallel.experts import ParallelExperts
from mpt.parallel.layers import zero_parameter
from mpt.parallel.layout import Layout
from mpt_kernels.backend import Backend
from mpt_kernels.experts import ClampedGLU

Rows = TypeVar("Rows", float, np.ndarray)


@dataclass(frozen=True)
class MoESpec:
    router: RouterSpec
    ffn_size: int
    """The width of one expert, which is a gated MLP."""
    bias: bool = False
    activation: ClampedGLU | None = None
    """None is SwiGLU."""
    shared: MLPSpec | None = None
    """The experts that every token goes through, as one MLP."""
    gated_shared: bool = False
    """The sigmoid of one trained logit per token scales the shared experts' result."""

    def __post_init__(self) -> None:
        require(self.ffn_size > 0, f"A model's sizes must be above 0, but its experts' is {self.ffn_size}.")
        require(self.shared or not self.gated_shared, "gated_shared needs shared experts.")

    @property
    def hidden_size(self) -> int:
        return self.router.hidden_size

    @property
    def experts(self) -> int:
        return self.router.experts

    @property
    def top_k(self) -> int:
        return self.router.rule.top_k

    @property
    def expert_flops(self) -> int:
        """The FLOPs of one row through the three matrices of one routed expert."""
        return 2 * 3 * self.hidden_size * self.ffn_size

    @property
    def flops_per_token(self) -> int:
        routed = 2 * self.hidden_size * self.experts + self.top_k * self.expert_flops
        return routed + (self.shared.flops_per_token if self.shared else 0)

    def chosen_share(self, rows: Rows) -> Rows:
        """The share of the experts that at least one of so many rows chooses, if all are equally likely."""
        return 1 - (1 - self.top_k / self.experts) ** rows

    @property
    def tp_limit(self) -> TPLimit:
        sizes = frozenset(tp for tp in range(1, self.experts + 1) if self.experts % tp == 0)
        return TPLimit(sizes, f"{self.experts} experts")

    def matmul_sizes(self, tp: int) -> dict[str, int]:
        return {"expert width": self.ffn_size} | (self.shared.matmul_sizes(tp) if self.shared else {})

    def footprint(self, tp: int, frozen: Set[str], ep: int = 1) -> Footprint:
        """With EP, this holds where all experts are chosen equally often."""
        if ep == 1:
            # The kernels' buffers have a row for each of a token's experts, whichever rank holds it.
            pairs: float = self.top_k
            rows = 1.0
        else:
            pairs = self.top_k / tp
            rows = ep * even_reach(self.experts, self.top_k, tp * ep)
        activated = pairs * self.ffn_size
        projected = 2 * activated
        # The experts keep all rows that reach them, even when frozen. If those are copies, the router keeps its own.
        saved = projected + rows * self.hidden_size
        if tp * ep > 1:
            saved += self.hidden_size / tp
        if self.shared:
            # The shared experts' input is the tensor that is counted above.
            shared_frozen = {"up", "down"} if "shared.down" in frozen else {"up"}
            saved += self.shared.footprint(tp, shared_frozen).saved
        if self.gated_shared:
            saved += self.hidden_size / tp
        scratch = pairs * self.hidden_size
        if ep > 1:
            scratch += 2 * rows * self.hidden_size
        return Footprint(saved, column_output=projected, row_input=activated, scratch=scratch)

    def build(self, layout: Layout, dtype: torch.dtype, kernels: Backend) -> "MoE":
        return MoE(self, layout, dtype, kernels)


class MoE(nn.Module):
    def __init__(self, spec: MoESpec, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.router = spec.router.build(layout, dtype, kernels)
        self.experts = ParallelExperts(
            spec.experts,
            spec.hidden_size,
            spec.ffn_size,
            layout,
            bias=spec.bias,
            activation=spec.activation,
            dtype=dtype,
            kernels=kernels,
        )
        self.shared = spec.shared.build(layout, dtype, kernels) if spec.shared else None
        self.shared_gate = zero_parameter(layout, dtype, 1, spec.hidden_size) if spec.gated_shared else None

    def forward(self, x: Tensor, batch: TokenBatch, depth: int, rows: Tensor | None) -> Tensor:
        indices, weights = self.router(x, batch, depth, rows)
        output = self.experts(x, indices, weights, batch.sequence_parallel, batch.is_decoding)
        if self.shared is None:
            return output
        shared = self.shared(x, batch, depth, rows)
        if self.shared_gate is None:
            return output + shared
        return output.addcmul(shared, F.linear(x, self.shared_gate).sigmoid())
