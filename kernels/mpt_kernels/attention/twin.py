"""Attention in plain torch: up to 160 queries at a time, against only the keys that they can see.

Scores and their softmax are in fp32. In bf16 the other products take bf16 operands, as the Triton kernels' do.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from mpt_kernels.attention.plan import AttentionPlan

# Fewer rows a chunk cost more calls; more rows compute more masked scores.
MIN_ROWS, MAX_ROWS = 64, 160
# The masks that a plan keeps for its other layers and passes are at most this wide.
KEPT_MASK_WIDTH = 1024
# Wider probabilities than this are computed again in the backward pass, so memory is linear in the tokens.
KEPT_PROBABILITY_WIDTH = 384


@dataclass
class Chunk:
    rows: slice  # of q
    keys: slice | torch.Tensor  # of k and v; a slice where there are no gaps, which spares a gather
    width: int  # the number of keys
    mask: torch.Tensor | None = None


def _split_into_chunks(plan: AttentionPlan, window: int | None) -> list[Chunk]:
    boundaries = np.append(plan.segment_starts, plan.num_keys)
    furthest_end = np.maximum.accumulate(plan.end)
    chunks = []
    start = plan.first_query
    while start < plan.num_keys:
        stop = int(boundaries[np.searchsorted(boundaries, min(start + MIN_ROWS, plan.num_keys))])
        pieces = -(-(stop - start) // MAX_ROWS)
        stop = start + (stop - start) // pieces
        root = int(np.searchsorted(furthest_end, np.int32(start), side="right"))
        seen = plan.end[root:stop] > start
        if window is not None:
            seen &= plan.positions[start:stop].min() - plan.positions[root:stop] < window
        keys = root + np.flatnonzero(seen)
        rows = slice(start - plan.first_query, stop - plan.first_query)
        places = slice(int(keys[0]), stop) if len(keys) == stop - keys[0] else plan.upload(keys)
        chunks.append(Chunk(rows, places, len(keys)))
        start = stop
    return chunks


class _Chunks:
    """The operands of one call, ordered by KV head.

    A row's query heads that share a KV head are adjacent, so a chunk's queries are one matrix for each KV head.
    """

    def __init__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        plan: AttentionPlan,
        scale: float,
        slopes: torch.Tensor | None,
        window: int | None,
    ) -> None:
        self.plan, self.scale, self.slopes, self.window = plan, scale, slopes, window
        self.wide = torch.promote_types(q.dtype, torch.float32)
        self.narrow = q.dtype if q.dtype == torch.bfloat16 else self.wide
        self.kv_heads, self._q, self._k = k.shape[1], q, k
        self.v = self.by_head(v, self.narrow)[:, :, 0]
        self.all = plan.derive(_split_into_chunks, window)

    def by_head(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy of x [T, H, D], as [Hkv, T, H / Hkv, D]."""
        moved = x.unflatten(1, (self.kv_heads, -1)).transpose(0, 1)
        return moved.to(dtype, memory_format=torch.contiguous_format, copy=True)

    @functools.cached_property
    def _score_operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.by_head(self._q, self.wide), self.by_head(self._k, self.wide)[:, :, 0].mul_(self.scale)

    def probabilities(self, chunk: Chunk) -> torch.Tensor:
        """[Hkv, rows x group, keys]"""
        q, k = self._score_operands
        scores = torch.bmm(q[:, chunk.rows].flatten(1, 2), _take(k, chunk.keys).mT)
        by_row = scores.view(self.kv_heads, -1, q.shape[2], chunk.width)
        if self.slopes is not None:
            by_row.addcmul_(self.slopes.view(self.kv_heads, 1, -1, 1), self._distance(chunk).to(self.wide), value=-1)
        by_row.add_(self._mask(chunk))  # Several times faster than masked_fill_ on every head.
        return scores.softmax(-1).to(self.narrow)

    def _distance(self, chunk: Chunk) -> torch.Tensor:
        positions = self.plan.device_positions
        return positions[self.plan.first_query :][chunk.rows, None, None] - positions[chunk.keys]

    def _mask(self, chunk: Chunk) -> torch.Tensor:
        if chunk.mask is not None:
            return chunk.mask
        plan = self.plan
        tokens = plan.derive(_token_numbers)
        queries = tokens[plan.first_query :][chunk.rows, None, None]
        visible = (tokens[chunk.keys] <= queries) & (queries < plan.device_end[chunk.keys])
        if self.window is not None:
            visible &= self._distance(chunk) < self.window
        mask = torch.where(visible, 0.0, -torch.inf)
        chunk.mask = mask if chunk.width <= KEPT_MASK_WIDTH else None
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


class TwinAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *settings: Any) -> torch.Tensor:
        chunks, out, kept = _Chunks(q, k, v, *settings), q.new_empty(q.shape), []
        out_by_head = out.unflatten(1, (k.shape[1], -1)).transpose(0, 1)
        with _without_autocast(q.device):
            for chunk in chunks.all:
                probabilities, rows = chunks.probabilities(chunk), out_by_head[:, chunk.rows]
                rows.copy_(torch.bmm(probabilities, _take(chunks.v, chunk.keys)).view(rows.shape))
                is_kept = chunk.width <= KEPT_PROBABILITY_WIDTH and any(ctx.needs_input_grad)
                kept.append(probabilities if is_kept else None)
        ctx.save_for_backward(q, k, v, out, *kept)
        ctx.settings = settings
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, out, *kept = ctx.saved_tensors
        chunks = _Chunks(q, k, v, *ctx.settings)
        chunks.plan.require_backward()
        queries, keys, grad_q = (chunks.by_head(x, chunks.narrow) for x in (q, k, grad_out))
        grad_k, grad_v = (torch.zeros_like(chunks.v, dtype=chunks.wide) for _ in range(2))
        # The softmax's gradient ignores a shift of a row. This one centres it before it is rounded.
        centres = chunks.by_head((grad_out.to(chunks.narrow) * out).sum(-1, keepdim=True), chunks.narrow)
        with _without_autocast(q.device):
            for chunk, probabilities in zip(chunks.all, kept, strict=True):
                probabilities = chunks.probabilities(chunk) if probabilities is None else probabilities
                query, grad, centre = (x[:, chunk.rows].flatten(1, 2) for x in (queries, grad_q, centres))
                grad_scores = torch.baddbmm(centre, grad, _take(chunks.v, chunk.keys).mT, beta=-1)
                grad_scores = torch.ops.aten._softmax_backward_data(grad_scores, probabilities, -1, chunks.narrow)
                _accumulate(grad_k, chunk.keys, torch.bmm(grad_scores.mT, query))
                _accumulate(grad_v, chunk.keys, torch.bmm(probabilities.mT, grad))
                # The chunk's incoming gradient is no longer needed, so its result takes that place.
                torch.mul(torch.bmm(grad_scores, _take(keys[:, :, 0], chunk.keys)), chunks.scale, out=grad)
        grads = grad_q, grad_k.mul_(chunks.scale)[:, :, None], grad_v[:, :, None]
        return *map(_by_token, grads, (q, k, v)), None, None, None, None
