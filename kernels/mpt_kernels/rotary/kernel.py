"""Head norms, rotary embedding and cache write in Triton. A program handles a block of one token's heads.

A head is held as pairs of elements, `first` and `second`. `place` says where the pairs are in the head: the index of
each first element, the distance to its second, and which pairs exist.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpt_kernels.movable import Movable, Stored, launch_argument
from mpt_kernels.movable.kernel import element_count, locate
from mpt_kernels.operands import ceil_div, power_of_two, unit_stride
from mpt_kernels.overlap import await_previous, early_launch
from mpt_kernels.rotary.reference import HeadNorms

# These are the numbers of rotated pairs per program and per warp.
SIZES = (1024, 256)
# The norms' gradient sums over heads, which is faster with fewer warps.
NORM_GRADIENT_SIZES = (1024, 1024)


@triton.jit
def _load_one_of(q, k, v, is_q, is_k, is_v):
    """Choosing among the pointers instead would keep the compiler from vectorising the load."""
    return tl.where(is_q, tl.load(q, is_q), tl.where(is_k, tl.load(k, is_k), tl.load(v, is_v, 0.0))).to(tl.float32)


@triton.jit
def _inverse_rms(first, second, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)


@triton.jit
def _norm_weights(QNorm, KNorm, is_q, place, ZERO_CENTERED: tl.constexpr):
    dim, gap, in_half = place
    first = tl.where(is_q, tl.load(QNorm + dim, in_half, 0.0), tl.load(KNorm + dim, in_half, 0.0))
    second = tl.where(is_q, tl.load(QNorm + gap + dim, in_half, 0.0), tl.load(KNorm + gap + dim, in_half, 0.0))
    first, second = first.to(tl.float32), second.to(tl.float32)
    if ZERO_CENTERED:
        first, second = first + 1.0, second + 1.0
    return first, second


@triton.jit
def _store_sums(Sums, chosen, place, first, second, HALF: tl.constexpr):
    first, second = tl.where(chosen, first, 0.0), tl.where(chosen, second, 0.0)
    _store_heads(Sums, 0, place, tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True), place[2], HALF)


@triton.jit
def _store_heads(Out, head, place, first, second, mask, HALF: tl.constexpr):
    dim, gap, _ = place
    tl.store(Out + head * (2 * HALF) + dim, first, mask)
    tl.store(Out + head * (2 * HALF) + gap + dim, second, mask)


# fmt: off
@triton.jit(do_not_specialize=["Positions", "Slots", "table_rows", "cache_slots"])
def rotate_heads(
    Q, K, V, q_strides, k_strides, v_strides, Out, Table, Positions, KCache, VCache, Slots, table_rows, cache_slots,
    QNorm, KNorm, eps, Inputs, DNorms,
    SIGN: tl.constexpr, QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, ANGLES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, ZERO_CENTERED: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    if Slots is not None:
        slot_count = element_count(KCache) // (KV_HEADS * 2 * HALF) if cache_slots is None else cache_slots
        KCache, VCache = locate(KCache, Out.dtype.element_ty), locate(VCache, Out.dtype.element_ty)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    if ANGLES == HALF:
        dim, gap = pair, HALF
    else:
        # The elements that are not rotated follow the others, and are paired among themselves. With `where` in
        # place of these products, the compiler would not vectorise the loads.
        is_rest = (pair >= ANGLES).to(tl.int32)
        dim = pair + is_rest * ANGLES
        gap = ANGLES + is_rest * (HALF - 2 * ANGLES)
    place = (dim, gap, pair < HALF)
    k_head, v_head = head - QUERY_HEADS, head - QUERY_HEADS - KV_HEADS
    mask = (v_head < KV_HEADS) & (pair < HALF)
    is_q, is_k, is_v = mask & (k_head < 0), mask & (k_head >= 0) & (v_head < 0), mask & (v_head >= 0)
    q = Q + token * q_strides[0] + head * q_strides[1] + dim
    k = K + token * k_strides[0] + k_head * k_strides[1] + dim
    v = V + token * v_strides[0] + v_head * v_strides[1] + dim
    first = _load_one_of(q, k, v, is_q, is_k, is_v)
    second = _load_one_of(q + gap, k + gap, v + gap, is_q, is_k, is_v)

    if QNorm is not None:
        first_weight, second_weight = _norm_weights(QNorm, KNorm, is_q, place, ZERO_CENTERED)
        if Inputs is None:
            scale = _inverse_rms(first, second, eps, HALF)
            first = tl.where(is_q | is_k, first * scale * first_weight, first)
            second = tl.where(is_q | is_k, second * scale * second_weight, second)

    if Table is not None:
        # The host cannot check positions without a sync. One outside the table gives NaN, not a stray read.
        position = tl.load(Positions + token).to(tl.int64).broadcast_to(1, 1)
        known = (position >= 0) & (position < table_rows) & (pair < ANGLES)
        cos = tl.load(Table + position * (2 * ANGLES) + pair, known, float("nan"))
        sin = tl.load(Table + position * (2 * ANGLES) + ANGLES + pair, known, float("nan")) * SIGN
        turns = v_head < 0 if ANGLES == HALF else (v_head < 0) & (pair < ANGLES)
        first, second = (
            tl.where(turns, first * cos - second * sin, first),
            tl.where(turns, second * cos + first * sin, second),
        )

    row = token * (QUERY_HEADS + 2 * KV_HEADS) + head
    if Inputs is not None:  # The norms' backward pass: `first` and `second` are the gradient of their result.
        first_unit = tl.load(Inputs + row * (2 * HALF) + dim, is_q | is_k, 0.0).to(tl.float32)
        second_unit = tl.load(Inputs + row * (2 * HALF) + gap + dim, is_q | is_k, 0.0).to(tl.float32)
        scale = _inverse_rms(first_unit, second_unit, eps, HALF)
        first_unit, second_unit = first_unit * scale, second_unit * scale
        first_term, second_term = first * first_unit, second * second_unit
        sums = DNorms + (token * tl.num_programs(1) + tl.program_id(1)) * (4 * HALF)
        _store_sums(sums, is_q, place, first_term, second_term, HALF)
        _store_sums(sums + 2 * HALF, is_k, place, first_term, second_term, HALF)
        along = tl.where(is_q | is_k, first_term * first_weight + second_term * second_weight, 0.0)
        along = tl.sum(along, 1, keep_dims=True) / (2 * HALF)
        first = tl.where(is_q | is_k, (first * first_weight - first_unit * along) * scale, first)
        second = tl.where(is_q | is_k, (second * second_weight - second_unit * along) * scale, second)
    _store_heads(Out, row, place, first, second, mask, HALF)

    if Slots is not None:
        slot = tl.load(Slots + token).to(tl.int64).broadcast_to(1, 1)
        in_cache = (slot >= 0) & (slot < slot_count)
        _store_heads(KCache, slot * KV_HEADS + k_head, place, first, second, is_k & in_cache, HALF)
        _store_heads(VCache, slot * KV_HEADS + v_head, place, first, second, is_v & in_cache, HALF)
# fmt: on


def forward(
    qkv: Tensor,
    heads: tuple[int, ...],
    table: Tensor | None,
    positions: Tensor,
    norms: HeadNorms | None,
    cache: tuple[Stored, Stored] | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    return _launch(qkv.split_with_sizes(heads, 1), 1, table, positions, norms, cache, slots, None)[0]


def backward(
    grads: Sequence[Tensor], table: Tensor | None, positions: Tensor, norms: HeadNorms | None, qkv: Tensor | None
) -> tuple[Tensor | None, ...]:
    inputs = None if qkv is None else qkv.contiguous()
    d_qkv, shares = _launch(grads, -1, table, positions, norms, None, None, inputs)
    if shares is None:
        return d_qkv, None, None
    return d_qkv, *shares.sum(0).unbind()


def _slot_count(keys: Stored) -> int | None:
    """The kernel reads the size of a movable cache from its place."""
    return None if isinstance(keys, Movable) else keys.shape[:2].numel()


def _launch(
    parts: Sequence[Tensor],
    sign: int,
    table: Tensor | None,
    positions: Tensor,
    norms: HeadNorms | None,
    cache: tuple[Stored, Stored] | None,
    slots: Tensor | None,
    inputs: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = map(unit_stride, parts)
    tokens, query_heads, head_dim = q.shape
    kv_heads = k.shape[1]
    heads = query_heads + 2 * kv_heads
    out = q.new_empty(tokens, heads, head_dim)
    in_block, in_warp = SIZES if inputs is None else NORM_GRADIENT_SIZES
    angles = (head_dim if table is None else table.shape[1]) // 2
    block_half = power_of_two(head_dim // 2)
    block_heads = min(power_of_two(heads), max(1, in_block // block_half))
    blocks = ceil_div(heads, block_heads)
    shares = None if inputs is None else q.new_empty(tokens * blocks, 2, head_dim, dtype=torch.float32)
    with torch.cuda.device_of(out):
        rotate_heads[tokens, blocks](
            q, k, v, q.stride()[:2], k.stride()[:2], v.stride()[:2], out,
            None if table is None else table.contiguous(), positions.contiguous(),
            *(map(launch_argument, cache) if cache else (None, None)), None if slots is None else slots.contiguous(),
            0 if table is None else table.shape[0], _slot_count(cache[0]) if cache else 0,
            *((norms.query.contiguous(), norms.key.contiguous(), norms.eps) if norms else (None, None, None)),
            inputs, shares, sign, query_heads, kv_heads, head_dim // 2, angles, block_heads, block_half,
            ZERO_CENTERED=bool(norms and norms.zero_centered),
            num_warps=max(1, block_heads * block_half // in_warp), **early_launch(out),
        )  # fmt: skip
    return out, shares
