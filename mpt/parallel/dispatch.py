"""Takes rows to the ranks that hold their experts, and brings the results back. No row is dropped.

Every rank of the group must make the same calls in the same order, also one that has no rows.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.parallel.axis import Axis


class LocalExperts(Protocol):
    def __call__(self, x: Tensor, indices: Tensor, weights: Tensor, max_pairs: int | None = None) -> Tensor:
        """The weighted sum over this rank's experts, for rows that choose them at most `max_pairs` times."""


def join_routes(indices: Tensor, weights: Tensor) -> Tensor:
    """fp32 holds an index exactly, so one collective can carry both."""
    return torch.cat((indices.float(), weights), dim=1)


def split_routes(routes: Tensor) -> tuple[Tensor, Tensor]:
    indices, weights = routes.chunk(2, dim=1)
    return indices.int(), weights


def run_gathered(local: LocalExperts, x: Tensor, indices: Tensor, weights: Tensor, ranks: Axis) -> Tensor:
    """For decoding: every rank gets all rows. No size depends on the routes, so a CUDA graph can capture it.

    All ranks must have the same number of rows. It is not differentiable.
    """
    # A decode step waits for each collective's latency, so the three tensors travel as one.
    fields = (x, indices, weights)
    as_bytes = [field.contiguous().view(torch.uint8) for field in fields]
    gathered = ranks.gather(torch.cat(as_bytes, dim=1)).split([each.shape[1] for each in as_bytes], dim=1)
    x, indices, weights = (each.contiguous().view(field.dtype) for each, field in zip(gathered, fields, strict=True))
    return ranks.sum_scatter(local(x, indices, weights))


def run_dispatched(
    local: LocalExperts, x: Tensor, indices: Tensor, weights: Tensor, ranks: Axis, experts: int
) -> Tensor:
    """For any other pass: a row goes once to each rank that holds any of its experts, by all-to-all.

    The ranks hold equal runs of the layer's `experts`. The host waits for the device once, to learn the sizes.
    """
    plan = _Plan.make(indices, ranks, experts)
    x, routes = _Dispatch.apply(plan, x, join_routes(indices, weights))
    return _Combine.apply(plan, local(x, *split_routes(routes), plan.received_pairs))


def even_reach(experts: int, top_k: int, ranks: int) -> float:
    """The share of the rows that go to any one rank, if all experts are equally likely."""
    elsewhere = experts - experts // ranks
    return 1 - math.comb(elsewhere, top_k) / math.comb(experts, top_k)


@dataclass(frozen=True)
class _Plan:
    """Copies of rows are sent in order of destination, and then of row."""

    ranks: Axis
    sent: list[int]
    received: list[int]
    received_pairs: int
    """How many times the received rows choose one of this rank's experts."""
    sources: Tensor
    """The row that each sent copy is of."""
    copies_by_row: Tensor
    """The sent copies in order of row, and then of destination."""
    row_starts: Tensor
    """Where each row's run starts in `copies_by_row`."""

    @staticmethod
    def make(indices: Tensor, ranks: Axis, experts: int) -> "_Plan":
        holders = indices // (experts // ranks.size)
        destinations = torch.arange(ranks.size, device=indices.device)
        pairs = (holders == destinations[:, None, None]).sum(2)
        is_sent = pairs > 0
        leaving = torch.stack((is_sent.sum(1), pairs.sum(1)), dim=1)
        one_each = [1] * ranks.size
        arriving = ranks.all_to_all(leaving, one_each, one_each)
        if indices.is_meta:
            sent, received, received_pairs = _even_sizes(indices, ranks, experts)
        else:
            sent, received, received_pairs = torch.cat((leaving[:, :1], arriving), dim=1).T.tolist()
        # Unlike `nonzero`, a sort does not wait for the device again.
        cells = is_sent.flatten().byte().argsort(descending=True, stable=True)[: sum(sent)]
        sources = cells % max(1, len(indices))
        copies = is_sent.sum(0)
        row_starts = copies.cumsum(0) - copies
        return _Plan(ranks, sent, received, sum(received_pairs), sources, sources.argsort(stable=True), row_starts)

    def send(self, values: Tensor) -> Tensor:
        """From this rank's own rows to the rows that its experts serve."""
        return self.ranks.all_to_all(values.index_select(0, self.sources), self.sent, self.received)

    def sum_back(self, values: Tensor) -> Tensor:
        """The transpose of `send`. A row's terms are added in order of rank, with no atomics."""
        returned = self.ranks.all_to_all(values, self.received, self.sent)
        if not len(returned):
            return returned.new_zeros(len(self.row_starts), returned.shape[1])
        return F.embedding_bag(self.copies_by_row, returned, self.row_starts, mode="sum")


def _even_sizes(indices: Tensor, ranks: Axis, experts: int) -> tuple[list[int], list[int], list[int]]:
    """The meta device has no routes to count, so there all experts are chosen equally often."""
    rows, top_k = indices.shape
    copies = [math.ceil(rows * even_reach(experts, top_k, ranks.size))] * ranks.size
    pairs = [math.ceil(rows * top_k / ranks.size)] * ranks.size
    return copies, copies, pairs


class _Dispatch(torch.autograd.Function):
    """The rows and their routes share a node, so that all ranks return their gradients in one order."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, routes: Tensor) -> tuple[Tensor, Tensor]:
        ctx.plan = plan
        return plan.send(x), plan.send(routes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(grads, ctx.needs_input_grad[1:], strict=True)
        return None, *(ctx.plan.sum_back(grad) if is_wanted else None for grad, is_wanted in wanted)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, outputs: Tensor) -> Tensor:
        ctx.plan = plan
        return plan.sum_back(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.plan.send(grad)
