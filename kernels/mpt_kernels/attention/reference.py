"""The reference implementation of attention. It takes a block of queries at a time, with only the keys that they see.

Scores and their softmax are in fp32. In bf16 the other products take bf16 operands, as the Triton kernels' do.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from mpt_kernels.attention.plan import AttentionPlan
from mpt_kernels.operands import ceil_div

# Blocks with fewer rows need more calls, and blocks with more rows compute more scores that are then masked.
MIN_ROWS, MAX_ROWS = 64, 160
# A plan keeps masks of up to this many keys, for the other layers and passes to reuse.
KEPT_MASK_WIDTH = 1024
# Probabilities over more keys than this are computed again in the backward pass, so memory is linear in the tokens.
KEPT_PROBABILITY_WIDTH = 384


@dataclass
class QueryBlock:
    """Consecutive queries, and the keys that any of them can see."""

    rows: slice
    """The rows of q."""
    keys: slice | torch.Tensor
    """The rows of k and v. They are a slice if they have no gaps, which saves a gather."""
    width: int
    """The number of keys."""
    mask: torch.Tensor | None = None


def _split_into_blocks(plan: AttentionPlan, window: int | None) -> list[QueryBlock]:
    boundaries = np.append(plan.segment_starts, plan.num_keys)
    furthest_end = np.maximum.accumulate(plan.end)
    blocks = []
    start = plan.first_query
    while start < plan.num_keys:
        # A block ends with the first segment that gives it enough rows. If that is too many, it takes an even share.
        stop = int(boundaries[np.searchsorted(boundaries, min(start + MIN_ROWS, plan.num_keys))])
        pieces = ceil_div(stop - start, MAX_ROWS)
        stop = start + (stop - start) // pieces
        # No query in the block sees a key before `root`.
        root = int(np.searchsorted(furthest_end, np.int32(start), side="right"))
        seen = plan.end[root:stop] > start
        if window is not None:
            seen &= plan.positions[start:stop].min() - plan.positions[root:stop] < window
        keys = root + np.flatnonzero(seen)
        rows = slice(start - plan.first_query, stop - plan.first_query)
        has_gaps = len(keys) != stop - keys[0]
        key_rows = plan.upload(keys) if has_gaps else slice(int(keys[0]), stop)
        blocks.append(QueryBlock(rows, key_rows, len(keys)))
        start = stop
    return blocks


class _Operands:
    """The operands of one call, ordered by KV head.

    A row's query heads that share a KV head are adjacent, so a block's queries are one matrix for each KV head.
    """

    def __init__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        plan: AttentionPlan,
        scale: float,
        slopes: torch.Tensor | None,
        window: int | None,
    ) -> None:
        self.sinks = sinks
        self.plan = plan
        self.scale = scale
        self.slopes = slopes
        self.window = window
        # Scores and sums have the wide dtype, and the operands of the other products have the narrow one.
        self.wide = torch.promote_types(q.dtype, torch.float32)
        self.narrow = q.dtype if q.dtype == torch.bfloat16 else self.wide
        self.kv_heads = k.shape[1]
        self._q, self._k = q, k
        self.v = self.by_head(v, self.narrow)[:, :, 0]
        self.blocks = plan.derive(_split_into_blocks, window)

    def by_head(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy of x [T, H, D], as [Hkv, T, H / Hkv, D]."""
        moved = x.unflatten(1, (self.kv_heads, -1)).transpose(0, 1)
        return moved.to(dtype, memory_format=torch.contiguous_format, copy=True)

    @functools.cached_property
    def _score_operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        q = self.by_head(self._q, self.wide)
        scaled_k = self.by_head(self._k, self.wide)[:, :, 0].mul_(self.scale)
        return q, scaled_k

    def probabilities(self, block: QueryBlock) -> torch.Tensor:
        """The block's attention probabilities, as [Hkv, rows x query heads per KV head, keys].

        With sinks, their probabilities are one more column at the end.
        """
        q, k = self._score_operands
        scores = torch.bmm(q[:, block.rows].flatten(1, 2), _take(k, block.keys).mT)
        by_row = scores.view(self.kv_heads, -1, q.shape[2], block.width)
        if self.slopes is not None:
            by_row.addcmul_(self.slopes.view(self.kv_heads, 1, -1, 1), self._distance(block).to(self.wide), value=-1)
        by_row.add_(self._mask(block))  # This is several times faster than masked_fill_ on every head.
        if self.sinks is not None:
            column = self.sinks.to(self.wide).view(self.kv_heads, 1, -1, 1).expand(*by_row.shape[:3], 1)
            scores = torch.cat((by_row, column), -1).flatten(1, 2)
        return scores.softmax(-1).to(self.narrow)

    def _distance(self, block: QueryBlock) -> torch.Tensor:
        positions = self.plan.device_positions
        return positions[self.plan.first_query :][block.rows, None, None] - positions[block.keys]

    def _mask(self, block: QueryBlock) -> torch.Tensor:
        if block.mask is not None:
            return block.mask
        plan = self.plan
        tokens = plan.derive(_token_numbers)
        queries = tokens[plan.first_query :][block.rows, None, None]
        visible = (tokens[block.keys] <= queries) & (queries < plan.device_end[block.keys])
        if self.window is not None:
            visible &= self._distance(block) < self.window
        mask = torch.where(visible, 0.0, -torch.inf)
        if block.width <= KEPT_MASK_WIDTH:
            block.mask = mask
        return mask


def _token_numbers(plan: AttentionPlan) -> torch.Tensor:
    return torch.arange(plan.num_keys, dtype=torch.int32, device=plan.device)


def _take(x: torch.Tensor, keys: slice | torch.Tensor) -> torch.Tensor:
    return x[:, keys] if isinstance(keys, slice) else x.index_select(1, keys)


def _by_token(by_head: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undoes `by_head`."""
    out = like.new_empty(like.shape)
    out.unflatten(1, (len(by_head), -1)).copy_(by_head.transpose(0, 1))
    return out


def _accumulate(total: torch.Tensor, keys: slice | torch.Tensor, part: torch.Tensor) -> None:
    part = part.to(total.dtype)
    if isinstance(keys, slice):
        total[:, keys].add_(part)
    else:
        total.index_add_(1, keys, part)  # No index repeats, so this is deterministic on any device.


def _without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type if torch.amp.is_autocast_available(device.type) else "cpu", enabled=False)


class ReferenceAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, *settings: Any
    ) -> torch.Tensor:
        operands = _Operands(q, k, v, sinks, *settings)
        out = q.new_empty(q.shape)
        kept = []
        out_by_head = out.unflatten(1, (k.shape[1], -1)).transpose(0, 1)
        with _without_autocast(q.device):
            for block in operands.blocks:
                probabilities = operands.probabilities(block)
                rows = out_by_head[:, block.rows]
                values = _take(operands.v, block.keys)
                rows.copy_(torch.bmm(probabilities[..., : block.width], values).view(rows.shape))
                is_kept = block.width <= KEPT_PROBABILITY_WIDTH and any(ctx.needs_input_grad)
                kept.append(probabilities if is_kept else None)
        ctx.save_for_backward(q, k, v, sinks, out, *kept)
        ctx.settings = settings
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, sinks, out, *kept = ctx.saved_tensors
        operands = _Operands(q, k, v, sinks, *ctx.settings)
        operands.plan.require_backward()
        queries, keys, grad_q = (operands.by_head(x, operands.narrow) for x in (q, k, grad_out))
        grad_k, grad_v = (torch.zeros_like(operands.v, dtype=operands.wide) for _ in range(2))
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=operands.wide)
        # The softmax's gradient does not change if a constant is subtracted from a row of the incoming gradient.
        # Subtracting the row's weighted mean moves it near zero, where less is lost when it is rounded.
        centres = operands.by_head((grad_out.to(operands.narrow) * out).sum(-1, keepdim=True), operands.narrow)
        with _without_autocast(q.device):
            for block, probabilities in zip(operands.blocks, kept, strict=True):
                if probabilities is None:
                    probabilities = operands.probabilities(block)
                query, grad, centre = (x[:, block.rows].flatten(1, 2) for x in (queries, grad_q, centres))
                grad_scores = torch.baddbmm(centre, grad, _take(operands.v, block.keys).mT, beta=-1)
                if sinks is not None:  # A sink's value is zero, which leaves only the centre.
                    grad_scores = torch.cat((grad_scores, -centre), -1)
                grad_scores = torch.ops.aten._softmax_backward_data(grad_scores, probabilities, -1, operands.narrow)
                if grad_sinks is not None:
                    by_row = grad_scores[..., -1].unflatten(1, (-1, queries.shape[2]))
                    grad_sinks += by_row.sum(1, dtype=operands.wide).flatten()
                    grad_scores, probabilities = grad_scores[..., :-1], probabilities[..., :-1]
                _accumulate(grad_k, block.keys, torch.bmm(grad_scores.mT, query))
                _accumulate(grad_v, block.keys, torch.bmm(probabilities.mT, grad))
                # `grad_q` starts as a copy of `grad_out`. This block's part has been used, so q's gradient replaces it.
                torch.mul(torch.bmm(grad_scores, _take(keys[:, :, 0], block.keys)), operands.scale, out=grad)
        grad_k.mul_(operands.scale)
        grads = grad_q, grad_k[:, :, None], grad_v[:, :, None]
        return *map(_by_token, grads, (q, k, v)), grad_sinks, None, None, None, None
