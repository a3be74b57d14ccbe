"""Splitting a fused QKV projection, with the rotary embedding and the write to the KV cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpt_kernels.backend import resolve_backend
from mpt_kernels.operands import check_cache, needs_grad
from mpt_kernels.rotary import twin
from mpt_kernels.rotary.twin import HeadNorms

__all__ = ["HeadNorms", "rotary_qkv"]


def rotary_qkv(
    qkv: Tensor,
    query_heads: int,
    table: Tensor | None,
    positions: Tensor,
    *,
    cache: tuple[Tensor, Tensor] | None = None,
    slots: Tensor | None = None,
    norms: HeadNorms | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Split `qkv [tokens, query_heads + 2 * kv_heads, head_dim]`, and rotate q and k. `qkv` is left unchanged.

    Row `p` of the fp32 `table` holds the cosines of position `p`'s `head_dim / 2` angles, then their sines; angle `i`
    turns elements `i` and `i + head_dim / 2`. With no table, nothing is rotated. With a `cache`, token `t`'s k and v
    are also written to `slots[t]`, which is `page * page_size + offset`. `norms` come before the rotation,
    and have no gradient here: to train, use `add_norm`.
    """
    if qkv.dim() != 3 or not 0 < query_heads < qkv.shape[1] or (qkv.shape[1] - query_heads) % 2:
        raise ValueError(f"qkv must be [tokens, {query_heads} + 2 * kv_heads, head_dim], not {list(qkv.shape)}.")
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = (all_heads - query_heads) // 2
    heads = (query_heads, kv_heads, kv_heads)
    if head_dim % 2:
        raise ValueError(f"The head size must be even, not {head_dim}.")
    if table is not None and (table.shape[1:] != (head_dim,) or table.dtype != torch.float32):
        raise ValueError(f"The table must be float32 [positions, {head_dim}], not {table.dtype} {list(table.shape)}.")
    if positions.shape != (tokens,):
        raise ValueError(f"positions must be [{tokens}], not {list(positions.shape)}.")
    if cache is not None:
        check_cache(*cache, qkv)
        if cache[0].shape[2] != kv_heads or slots is None or slots.shape != (tokens,):
            raise ValueError(f"Writing needs a cache with {kv_heads} KV heads, and {tokens} slots.")
        if needs_grad(qkv):
            raise ValueError("Writing to the cache has no gradient: call this under torch.no_grad().")
    elif slots is not None:
        raise ValueError("slots were given without a cache.")
    if norms:
        if any(weight.shape != (head_dim,) or weight.dtype != qkv.dtype for weight in norms[:2]):
            raise ValueError(f"The norms' weights must be {qkv.dtype} [{head_dim}].")
        if needs_grad(qkv, *norms[:2]):
            raise ValueError("The norms have no gradient here: call this under torch.no_grad(), or use add_norm.")

    rotate = twin.rotate
    if resolve_backend(backend, qkv.device) == "triton":
        from mpt_kernels.rotary.kernel import rotate
    if table is not None and needs_grad(qkv):
        return _Rotary.apply(rotate, qkv, heads, table, positions)
    q, k, v = qkv.split_with_sizes(heads, 1)
    if table is not None or cache is not None or norms:
        q, k, v = rotate(q, k, v, table, positions, 1, cache, slots, norms).split_with_sizes(heads, 1)
    return q, k, v


class _Rotary(torch.autograd.Function):
    """The backward pass is the forward pass with the angles negated."""

    @staticmethod
    def forward(
        ctx: Any, rotate: Callable[..., Tensor], qkv: Tensor, heads: tuple[int, ...], table: Tensor, positions: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(table, positions)
        ctx.rotate = rotate
        return rotate(*qkv.split_with_sizes(heads, 1), table, positions, 1, None, None).split_with_sizes(heads, 1)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.rotate(dq, dk, dv, *ctx.saved_tensors, -1, None, None), None, None, None
