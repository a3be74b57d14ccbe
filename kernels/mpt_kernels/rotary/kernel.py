"""Rotary embedding and cache write in Triton. A program handles a block of one token's heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpt_kernels.operands import unit_stride
from mpt_kernels.overlap import await_previous, early_launch
from mpt_kernels.rotary.twin import HeadNorms


@triton.jit
def _load_one_of(q, k, v, is_q, is_k, is_v):
    """Choosing among the pointers instead would keep the compiler from vectorising the load."""
    return tl.where(is_q, tl.load(q, is_q), tl.where(is_k, tl.load(k, is_k), tl.load(v, is_v, 0.0))).to(tl.float32)


@triton.jit
def _weigh(x, scale, q_weight, k_weight, in_head, is_q, is_k):
    """Rounded as `add_norm` rounds, which is what training runs."""
    weight = tl.where(is_q, tl.load(q_weight, in_head, 0.0), tl.load(k_weight, in_head, 0.0))
    return tl.where(is_q | is_k, (x * scale * weight.to(tl.float32)).to(weight.dtype).to(tl.float32), x)


@triton.jit
def _store_heads(Out, head, dim, first, second, mask, HALF: tl.constexpr):
    tl.store(Out + head * (2 * HALF) + dim, first, mask)
    tl.store(Out + head * (2 * HALF) + HALF + dim, second, mask)


# fmt: off
@triton.jit(do_not_specialize=["Positions", "Slots", "table_rows", "cache_slots"])
def rotate_heads(
    Q, K, V, q_strides, k_strides, v_strides, Out, Table, Positions, KCache, VCache, Slots, table_rows, cache_slots,
    QNorm, KNorm, eps, SIGN: tl.constexpr, QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dim = tl.arange(0, BLOCK_HALF)[None, :]
    k_head, v_head = head - QUERY_HEADS, head - QUERY_HEADS - KV_HEADS
    mask = (v_head < KV_HEADS) & (dim < HALF)
    is_q, is_k, is_v = mask & (k_head < 0), mask & (k_head >= 0) & (v_head < 0), mask & (v_head >= 0)
    q = Q + token * q_strides[0] + head * q_strides[1] + dim
    k = K + token * k_strides[0] + k_head * k_strides[1] + dim
    v = V + token * v_strides[0] + v_head * v_strides[1] + dim
    first = _load_one_of(q, k, v, is_q, is_k, is_v)
    second = _load_one_of(q + HALF, k + HALF, v + HALF, is_q, is_k, is_v)

    if QNorm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        first = _weigh(first, scale, QNorm + dim, KNorm + dim, dim < HALF, is_q, is_k)
        second = _weigh(second, scale, QNorm + HALF + dim, KNorm + HALF + dim, dim < HALF, is_q, is_k)

    if Table is not None:
        # The host cannot check positions without a sync. One outside the table gives NaN, not a stray read.
        position = tl.load(Positions + token).to(tl.int64).broadcast_to(1, 1)
        known = (position >= 0) & (position < table_rows) & (dim < HALF)
        cos = tl.load(Table + position * (2 * HALF) + dim, known, float("nan"))
        sin = tl.load(Table + position * (2 * HALF) + HALF + dim, known, float("nan")) * SIGN
        first, second = (
            tl.where(v_head < 0, first * cos - second * sin, first),
            tl.where(v_head < 0, second * cos + first * sin, second),
        )
    _store_heads(Out, token * (QUERY_HEADS + 2 * KV_HEADS) + head, dim, first, second, mask, HALF)

    if Slots is not None:
        slot = tl.load(Slots + token).to(tl.int64).broadcast_to(1, 1)
        in_cache = (slot >= 0) & (slot < cache_slots)
        _store_heads(KCache, slot * KV_HEADS + k_head, dim, first, second, is_k & in_cache, HALF)
        _store_heads(VCache, slot * KV_HEADS + v_head, dim, first, second, is_v & in_cache, HALF)
# fmt: on


def rotate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    positions: Tensor,
    sign: int,
    cache: tuple[Tensor, Tensor] | None,
    slots: Tensor | None,
    norms: HeadNorms | None = None,
) -> Tensor:
    q, k, v = unit_stride(q), unit_stride(k), unit_stride(v)
    (tokens, query_heads, head_dim), kv_heads = q.shape, k.shape[1]
    heads = query_heads + 2 * kv_heads
    out = q.new_empty(tokens, heads, head_dim)
    block_half = triton.next_power_of_2(head_dim // 2)
    block_heads = min(triton.next_power_of_2(heads), max(1, 1024 // block_half))
    with torch.cuda.device_of(out):
        rotate_heads[tokens, triton.cdiv(heads, block_heads)](
            q, k, v, q.stride()[:2], k.stride()[:2], v.stride()[:2], out,
            None if table is None else table.contiguous(), positions.contiguous(),
            *(cache or (None, None)), None if slots is None else slots.contiguous(),
            0 if table is None else table.shape[0], 0 if cache is None else cache[0].shape[:2].numel(),
            *((norms.query.contiguous(), norms.key.contiguous(), norms.eps) if norms else (None, None, None)),
            sign, query_heads, kv_heads, head_dim // 2, block_heads, block_half,
            num_warps=max(1, block_heads * block_half // 256), **early_launch(out),
        )  # fmt: skip
    return out
