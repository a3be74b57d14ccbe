"""The experts of a mixture-of-experts layer. Each of the TP x EP ranks holds a run of whole experts.

Every projection of every expert is a whole tensor of its own, such as `experts.5.gate.weight`. So a rank reads, draws
and saves only its own experts, and a checkpoint does not depend on who held them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mpt.parallel.dispatch import join_routes, run_dispatched, run_gathered, split_routes
from mpt.parallel.functions import gather_rows, sum_partials
from mpt.parallel.layers import zero_parameter
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Part
from mpt_kernels.backend import Backend
from mpt_kernels.experts import ClampedGLU, ExpertLinear, expert_mlp


class GroupedLinear(nn.Module):
    """One linear layer of each expert in `own`, as `[experts * out, in]`, and any LoRA factors.

    An expert's rows are those of its `projections`, one after another. They share the expert's `lora_A`.
    """

    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None

    def __init__(
        self,
        own: range,
        projections: tuple[str, ...],
        in_features: int,
        out_features: int,
        layout: Layout,
        *,
        bias: bool,
        dtype: torch.dtype,
    ) -> None:
        """`out_features` is the size of one projection."""
        super().__init__()
        self.own = own
        self.projections = projections
        self.reduction = layout.expert_dp if layout.ep.size > 1 else None
        rows = len(own) * len(projections) * out_features
        self.weight = zero_parameter(layout, dtype, rows, in_features)
        self.bias = zero_parameter(layout, dtype, rows) if bias else None
        self.remove_factors()

    @property
    def operands(self) -> ExpertLinear:
        return ExpertLinear(self.weight, self.bias, self.lora_A, self.lora_B, self.lora_scale)

    def add_factors(self, rank: int, scale: float) -> None:
        rows, columns = self.weight.shape
        self.lora_scale = scale
        self.lora_A = nn.Parameter(self.weight.new_zeros(len(self.own) * rank, columns))
        self.lora_B = nn.Parameter(self.weight.new_zeros(rows, rank))

    def remove_factors(self) -> None:
        self.lora_A = self.lora_B = None
        self.lora_scale = 0.0

    def parts(self, local: Part) -> Iterator[Part]:
        # A shared `lora_A` is named after the first projection.
        projections = self.projections[:1] if local.parameter is self.lora_A else self.projections
        names = [f"{expert}.{projection}" for expert in self.own for projection in projections]
        height = local.shape[0] // len(names)
        shape = (height, *local.shape[1:])
        for index, name in enumerate(names):
            rows = range(index * height, (index + 1) * height)
            yield Part(name, shape, local.offset, local.parameter, rows, reduction=self.reduction)


class ParallelExperts(nn.Module):
    """This rank's experts, each a gated MLP. It brings rows to their experts and sums the weighted results."""

    def __init__(
        self,
        experts: int,
        hidden_size: int,
        ffn_size: int,
        layout: Layout,
        *,
        bias: bool = False,
        activation: ClampedGLU | None = None,
        dtype: torch.dtype = torch.float32,
        kernels: Backend = "torch",
    ) -> None:
        """Without an `activation`, the experts use SwiGLU."""
        super().__init__()
        self.layout = layout
        self.experts = experts
        self.own = layout.expert_ranks.share(experts)
        self.activation = activation
        self.kernels = kernels
        self.up = GroupedLinear(self.own, ("gate", "up"), hidden_size, ffn_size, layout, bias=bias, dtype=dtype)
        self.down = GroupedLinear(self.own, ("down",), ffn_size, hidden_size, layout, bias=bias, dtype=dtype)

    def forward(
        self, x: Tensor, indices: Tensor, weights: Tensor, sequence_parallel: bool, is_decoding: bool = False
    ) -> Tensor:
        """`indices` and `weights` are the router's for the rows of `x`, which are also the rows that come out.

        With TP, gradients need `sequence_parallel`. With `is_decoding`, all EP ranks have the same number of rows.
        """
        tp = self.layout.tp
        ep = self.layout.ep
        if tp.size > 1 and not sequence_parallel:
            assert not x.requires_grad, "The gradient of rows that every TP rank holds would not be summed."
        if ep.size == 1:
            return self._run_on_tp(x, indices, weights, sequence_parallel)
        if is_decoding:
            return tp.sum_(run_gathered(self._run_local, x, indices, weights, ep))
        if sequence_parallel or tp.size == 1:
            return self._dispatch(x, indices, weights)
        # In prefill every TP rank has all rows, so each dispatches a share of them.
        share = tp.share(len(x))
        own = slice(share.start, share.stop)
        partial = torch.zeros_like(x)
        partial[own] = self._dispatch(x[own], indices[own], weights[own])
        return tp.sum_(partial)

    def _run_on_tp(self, x: Tensor, indices: Tensor, weights: Tensor, sequence_parallel: bool) -> Tensor:
        """Every TP rank computes on all rows, so no size depends on the routes and the host never waits."""
        tp = self.layout.tp
        if tp.size > 1 and sequence_parallel:
            x = gather_rows(x, tp, partial_gradient=True)
            indices, weights = split_routes(gather_rows(join_routes(indices, weights), tp, partial_gradient=True))
        return sum_partials(self._run_local(x, indices, weights), tp, sequence_parallel)

    def _dispatch(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        return run_dispatched(self._run_local, x, indices, weights, self.layout.expert_ranks, self.experts)

    def _run_local(self, x: Tensor, indices: Tensor, weights: Tensor, max_pairs: int | None = None) -> Tensor:
        return expert_mlp(
            x,
            indices,
            weights,
            self.up.operands,
            self.down.operands,
            first_expert=self.own.start,
            all_experts=self.experts,
            activation=self.activation,
            max_pairs=max_pairs,
            backend=self.kernels,
        )
