"""Attention in plain torch: a few dozen queries at a time, against only the keys that they can see.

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
MIN_ROWS, MAX_ROWS = 32, 64


@dataclass(frozen=True)
class Chunk:
    rows: slice  # of q
    keys: slice | torch.Tensor  # of k and v; a slice where there are no gaps, which spares a gather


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
        chunks.append(Chunk(rows, slice(int(keys[0]), stop) if len(keys) == stop - keys[0] else plan.upload(keys)))
        start = stop
    return chunks


class _Chunks:
    """The operands of one call. Query heads that share a KV head are stacked into the rows of one matmul."""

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
        self.q, self.k, self.v = q, k, v
        self.plan, self.scale, self.slopes, self.window = plan, scale, slopes, window
        self.dtype = torch.promote_types(q.dtype, torch.float32)
        self.tokens = torch.arange(plan.num_keys, dtype=torch.int32, device=q.device)
        self.all = plan.derive(_split_into_chunks, window)

    def stack(self, x: torch.Tensor, chunk: Chunk) -> torch.Tensor:
        """A copy of the chunk's rows of x [Tq, Hq, D], as [Hkv, group x rows, D]."""
        rows = x[chunk.rows].transpose(0, 1).to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        return rows.view(self.k.shape[1], -1, x.shape[2])

    def unstack(self, stacked: torch.Tensor) -> torch.Tensor:
        return stacked.view(self.q.shape[1], -1, self.q.shape[2]).transpose(0, 1)

    def load(self, chunk: Chunk) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """Scaled queries, keys and values [Hkv, keys, D], and probabilities [Hkv, group x rows, keys]."""
        q = self.stack(self.q, chunk).mul_(self.scale)
        k, v = (_take(x, chunk.keys).to(self.dtype).transpose(0, 1) for x in (self.k, self.v))
        scores = torch.bmm(q, k.mT)
        by_head = scores.view(self.q.shape[1], -1, k.shape[1])
        plan = self.plan
        queries = self.tokens[plan.first_query :][chunk.rows, None]
        visible = (self.tokens[chunk.keys] <= queries) & (queries < plan.device_end[chunk.keys])
        if self.slopes is not None or self.window is not None:
            distance = plan.device_positions[plan.first_query :][chunk.rows, None] - plan.device_positions[chunk.keys]
            if self.slopes is not None:
                by_head.addcmul_(self.slopes[:, None, None], distance.to(self.dtype), value=-1)
            if self.window is not None:
                visible &= distance < self.window
        by_head.add_(torch.where(visible, 0.0, -torch.inf))  # Several times faster than masked_fill_ on every head.
        return q, k, v, scores.softmax(-1)


def _take(x: torch.Tensor, keys: slice | torch.Tensor) -> torch.Tensor:
    return x[keys] if isinstance(keys, slice) else x.index_select(0, keys)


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
        out = q.new_empty(q.shape)
        with _without_autocast(q.device):
            for chunk in chunks.all:
                _, _, values, probabilities = chunks.load(chunk)
                out[chunk.rows] = chunks.unstack(torch.bmm(probabilities, values))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        chunks = _Chunks(q, k, v, *ctx.settings)
        chunks.plan.require_backward()
        grad_q = q.new_empty(q.shape)
        grad_k, grad_v = k.new_zeros((2, k.shape[1], k.shape[0], k.shape[2]), dtype=chunks.dtype)
        with _without_autocast(q.device):
            for chunk in chunks.all:
                queries, keys, values, probabilities = chunks.load(chunk)
                grad = chunks.stack(grad_out, chunk)
                grad_scores = torch.bmm(grad, values.mT).mul_(probabilities)
                grad_scores.addcmul_(probabilities, grad_scores.sum(-1, keepdim=True), value=-1)
                grad_q[chunk.rows] = chunks.unstack(torch.bmm(grad_scores, keys).mul_(chunks.scale))
                _accumulate(grad_k, chunk.keys, torch.bmm(grad_scores.mT, queries))
                _accumulate(grad_v, chunk.keys, torch.bmm(probabilities.mT, grad))
        grad_k, grad_v = (k.new_empty(k.shape).copy_(x.transpose(0, 1)) for x in (grad_k, grad_v))
        return grad_q, grad_k, grad_v, None, None, None, None
