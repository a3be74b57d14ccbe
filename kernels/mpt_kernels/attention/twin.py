"""Attention in plain torch: up to 128 queries at a time, against only the keys that they can see.

On CPUs this is as fast as torch's fused attention in fp32 and faster in bf16. Probabilities are recomputed in the
backward pass, so memory is linear in the tokens.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from mpt_kernels.attention.plan import AttentionPlan

# Fewer rows a chunk cost more calls; more rows compute more masked scores.
MIN_ROWS, MAX_ROWS = 32, 128
# The masks that a plan keeps for its other layers and passes are at most this wide.
KEPT_MASK_WIDTH = 1024


@dataclass
class Chunk:
    rows: slice  # of q
    keys: slice | torch.Tensor  # of k and v; a slice where there are no gaps, which spares a gather
    keeps_mask: bool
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
        chunks.append(Chunk(rows, places, keeps_mask=len(keys) <= KEPT_MASK_WIDTH))
        start = stop
    return chunks


class _Chunks:
    """The operands of one call, widened once and ordered by KV head.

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
        self.dtype, self.kv_heads = torch.promote_types(q.dtype, torch.float32), k.shape[1]
        self.q, self.k, self.v = self.widen(q).mul_(scale), self.widen(k)[:, :, 0], self.widen(v)[:, :, 0]
        self.all = plan.derive(_split_into_chunks, window)

    def widen(self, x: torch.Tensor) -> torch.Tensor:
        """A copy of x [T, H, D], as [Hkv, T, H / Hkv, D]."""
        by_head = x.unflatten(1, (self.kv_heads, -1)).transpose(0, 1)
        return by_head.to(self.dtype, memory_format=torch.contiguous_format, copy=True)

    def load(self, chunk: Chunk) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Scaled queries [Hkv, rows x group, D], keys [Hkv, keys, D] and probabilities [Hkv, rows x group, keys]."""
        q, k = self.q[:, chunk.rows].flatten(1, 2), _take(self.k, chunk.keys)
        scores = torch.bmm(q, k.mT)
        by_row = scores.view(self.kv_heads, -1, self.q.shape[2], k.shape[1])
        if self.slopes is not None:
            by_row.addcmul_(self.slopes.view(self.kv_heads, 1, -1, 1), self._distance(chunk).to(self.dtype), value=-1)
        by_row.add_(self._mask(chunk))  # Several times faster than masked_fill_ on every head.
        return q, k, scores.softmax(-1)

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
        chunk.mask = mask if chunk.keeps_mask else None
        return mask


def _token_numbers(plan: AttentionPlan) -> torch.Tensor:
    return torch.arange(plan.num_keys, dtype=torch.int32, device=plan.device)


def _take(x: torch.Tensor, keys: slice | torch.Tensor) -> torch.Tensor:
    return x[:, keys] if isinstance(keys, slice) else x.index_select(1, keys)


def _narrow(wide: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undoes `widen`."""
    out = like.new_empty(like.shape)
    out.unflatten(1, (len(wide), -1)).copy_(wide.transpose(0, 1))
    return out


def _accumulate(total: torch.Tensor, keys: slice | torch.Tensor, part: torch.Tensor) -> None:
    if isinstance(keys, slice):
        total[:, keys].add_(part)
    else:
        total.index_add_(1, keys, part)  # No index repeats, so this is deterministic on any device.


def _without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type if torch.amp.is_autocast_available(device.type) else "cpu", enabled=False)


class TwinAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *settings: Any) -> torch.Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.settings = settings
        chunks = _Chunks(q, k, v, *settings)
        with _without_autocast(q.device):
            for chunk in chunks.all:
                queries, _, probabilities = chunks.load(chunk)
                # The chunk's queries are no longer needed, so its result takes their place.
                queries.copy_(torch.bmm(probabilities, _take(chunks.v, chunk.keys)))
        return _narrow(chunks.q, q)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        chunks = _Chunks(q, k, v, *ctx.settings)
        chunks.plan.require_backward()
        grad_q, grad_k, grad_v = chunks.widen(grad_out), torch.zeros_like(chunks.k), torch.zeros_like(chunks.v)
        with _without_autocast(q.device):
            for chunk in chunks.all:
                queries, keys, probabilities = chunks.load(chunk)
                grad = grad_q[:, chunk.rows].flatten(1, 2)
                grad_scores = torch.bmm(grad, _take(chunks.v, chunk.keys).mT).mul_(probabilities)
                grad_scores.addcmul_(probabilities, grad_scores.sum(-1, keepdim=True), value=-1)
                _accumulate(grad_k, chunk.keys, torch.bmm(grad_scores.mT, queries))
                _accumulate(grad_v, chunk.keys, torch.bmm(probabilities.mT, grad))
                torch.mul(torch.bmm(grad_scores, keys), chunks.scale, out=grad)
        return (
            _narrow(grad_q, q),
            _narrow(grad_k[:, :, None], k),
            _narrow(grad_v[:, :, None], v),
            None,
            None,
            None,
            None,
        )
