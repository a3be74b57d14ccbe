"""Attention of one new token per row over a paged cache, reading a prompt once for the rows that share it."""

import torch
from torch import Tensor

from mpt_kernels.backend import resolve_backend
from mpt_kernels.decode import reference
from mpt_kernels.decode.tables import PageTables, group_tiles, rows_per_tile
from mpt_kernels.movable import Stored, tensor_of
from mpt_kernels.operands import check_cache, check_sinks

__all__ = ["PageTables", "decode_attention", "group_tiles", "rows_per_tile"]


def decode_attention(
    q: Tensor,
    k_cache: Stored,
    v_cache: Stored,
    tables: PageTables,
    *,
    scale: float | None = None,
    alibi_slopes: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attend `q [rows, query_heads, head_dim]` to caches `[pages, page_size, kv_heads, head_dim]`. Not differentiable.

    A key at `distance` positions before the query is visible if `distance < window`, and its score is lowered by
    `alibi_slopes[head] * distance`. `sinks[head]` is a logit that joins the softmax, like a key whose value is zero.

    The Triton path reads no value on the host, so a CUDA graph can capture it. The caches may be `Movable`.
    """
    keys, values = tensor_of(k_cache), tensor_of(v_cache)
    check_cache(keys, values, q)
    _, page_size, kv_heads, head_dim = keys.shape
    if q.dim() != 3 or q.shape[0] != tables.own_lens.shape[0] or q.shape[1] % kv_heads:
        raise ValueError(
            f"q must be [{len(tables.own_lens)} rows, a multiple of {kv_heads} heads, {head_dim}], not {list(q.shape)}."
        )
    if page_size < 16 or page_size & (page_size - 1):
        raise ValueError(f"The page size must be a power of two from 16 up, not {page_size}.")
    if alibi_slopes is not None and (alibi_slopes.shape != q.shape[1:2] or alibi_slopes.dtype != torch.float32):
        raise ValueError(f"alibi_slopes must be {q.shape[1]} float32 values, one for each query head.")
    check_sinks(sinks, q)
    if window is not None and window < 1:
        raise ValueError(f"The window must be at least 1, not {window}.")

    uses_triton = resolve_backend(backend, q.device) == "triton"
    if q.shape[0] == 0:
        return q.new_empty(q.shape)
    if scale is None:
        scale = head_dim**-0.5
    if not uses_triton:
        return reference.attend(q, keys, values, tables, scale, alibi_slopes, window, sinks)
    from mpt_kernels.decode import kernel

    return kernel.attend(q, k_cache, v_cache, tables, scale, alibi_slopes, window, sinks)
