"""Splits a fused QKV projection, applies the rotary embedding and writes to the KV cache, as one op."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mpt_kernels.backend import resolve_backend
from mpt_kernels.movable import Stored, tensor_of
from mpt_kernels.operands import check_cache, needs_grad
from mpt_kernels.rotary import reference
from mpt_kernels.rotary.reference import HeadNorms

__all__ = ["HeadNorms", "rotary_qkv"]


def rotary_qkv(
    qkv: Tensor,
    query_heads: int,
    table: Tensor | None,
    positions: Tensor,
    *,
    cache: tuple[Stored, Stored] | None = None,
    slots: Tensor | None = None,
    norms: HeadNorms | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Split `qkv [tokens, query_heads + 2 * kv_heads, head_dim]`, and rotate q and k. `qkv` is left unchanged.

    Row `p` of the fp32 `table` holds the cosines of position `p`'s `n` angles, then their sines. Angle `i` rotates
    elements `i` and `i + n`, so a table narrower than the head leaves each head's last elements as they are. With no
    table, nothing is rotated. `norms` cover the whole head, and are applied before the rotation.

    With a `cache`, token `t`'s k and v are also written to `slots[t]`, which is `page * page_size + offset`. Its
    tensors may be `Movable`.
    """
    if qkv.dim() != 3 or not 0 < query_heads < qkv.shape[1] or (qkv.shape[1] - query_heads) % 2:
        raise ValueError(f"qkv must be [tokens, {query_heads} + 2 * kv_heads, head_dim], not {list(qkv.shape)}.")
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = (all_heads - query_heads) // 2
    heads = (query_heads, kv_heads, kv_heads)
    weights = (norms.query, norms.key) if norms else ()
    if head_dim % 2:
        raise ValueError(f"The head size must be even, not {head_dim}.")
    if table is not None:
        _check_table(table, head_dim)
    if positions.shape != (tokens,):
        raise ValueError(f"positions must be [{tokens}], not {list(positions.shape)}.")
    if cache is not None:
        keys, values = map(tensor_of, cache)
        check_cache(keys, values, qkv)
        if keys.shape[2] != kv_heads or slots is None or slots.shape != (tokens,):
            raise ValueError(f"Writing needs a cache with {kv_heads} KV heads, and {tokens} slots.")
        if needs_grad(qkv, *weights):
            raise ValueError("Writing to the cache has no gradient: call this under torch.no_grad().")
    elif slots is not None:
        raise ValueError("slots were given without a cache.")
    if norms and not norms.query.shape == norms.key.shape == (head_dim,):
        raise ValueError(f"The norms' weights must be [{head_dim}].")

    ops: ModuleType = reference
    if resolve_backend(backend, qkv.device) == "triton":
        from mpt_kernels.rotary import kernel as ops
    if table is None and cache is None and not norms:
        q, k, v = qkv.split_with_sizes(heads, 1)
    elif needs_grad(qkv, *weights):
        # Autograd sees only tensors that are passed directly, so the norms' fields are passed one by one.
        norm_fields = norms or (None,) * len(HeadNorms._fields)
        q, k, v = _Rotary.apply(ops, qkv, heads, table, positions, *norm_fields)
    else:
        q, k, v = ops.forward(qkv, heads, table, positions, norms, cache, slots).split_with_sizes(heads, 1)
    return q, k, v


def _check_table(table: Tensor, head_dim: int) -> None:
    if table.dim() != 2 or table.shape[1] not in range(2, head_dim + 1, 2) or table.dtype != torch.float32:
        raise ValueError(
            f"The table must be float32 [positions, an even width up to {head_dim}], "
            f"not {table.dtype} {list(table.shape)}."
        )


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ops: ModuleType, qkv: Tensor, heads: tuple[int, ...], table: Tensor, positions: Tensor, *fields: Any
    ) -> tuple[Tensor, ...]:
        """`fields` are those of `HeadNorms`, or None for each."""
        ctx.ops = ops
        ctx.norms = None if fields[0] is None else HeadNorms(*fields)
        ctx.save_for_backward(table, positions, qkv if ctx.norms else None)
        return ops.forward(qkv, heads, table, positions, ctx.norms).split_with_sizes(heads, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        table, positions, qkv = ctx.saved_tensors
        d_qkv, *d_weights = ctx.ops.backward(grads, table, positions, ctx.norms, qkv)
        return None, d_qkv, None, None, None, *d_weights, None, None
