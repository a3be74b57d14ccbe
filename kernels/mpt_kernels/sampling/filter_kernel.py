"""Top-k and top-p in Triton, by bisection instead of a sort. `filters.py` defines the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpt_kernels import vocabulary
from mpt_kernels.operands import ceil_div, power_of_two, unit_stride
from mpt_kernels.sampling import filters

LOG2_E = tl.constexpr(vocabulary.LOG2_E)
NO_LOGIT = tl.constexpr(vocabulary.NO_LOGIT)
WEIGHT_UNITS = tl.constexpr(2.0**filters.WEIGHT_BITS)
TILE, WARPS = 2048, 8
# Compacting the remaining candidates costs several plain passes, so it waits until they have shrunk by this factor.
SHRINKAGE = tl.constexpr(8)


def filtered(logits: Tensor, scale: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    logits = unit_stride(logits)
    rows, width = logits.shape
    limits = (None if each is None else each.contiguous() for each in (top_k, top_p))
    out = logits.new_empty(rows, width)
    tile = min(TILE, power_of_two(width))
    with torch.cuda.device_of(logits):
        _filter[(rows,)](logits, logits.stride(0), scale.contiguous(), *limits, out, width, tile, num_warps=WARPS)
    return out


def weights(logits: Tensor, top: Tensor, scale: Tensor) -> Tensor:
    """The same integers that `filtered` sums."""
    logits = logits.contiguous()
    rows, width = logits.shape
    out = logits.new_empty(rows, width, dtype=torch.int64)
    tile = min(TILE, power_of_two(width))
    with torch.cuda.device_of(logits):
        _weigh[(rows, ceil_div(width, tile))](logits, top.contiguous(), scale.contiguous(), out, width, tile)
    return out


@triton.jit(do_not_specialize_on_alignment=["tops", "scales"])
def _weigh(logits, tops, scales, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    x, exists = _load(logits + row * WIDTH, start, WIDTH, TILE)
    top, scale = tl.maximum(tl.load(tops + row), NO_LOGIT), tl.load(scales + row) * LOG2_E
    tl.store(out + row * WIDTH + start + tl.arange(0, TILE), _weights(x, exists, top, scale), exists)


@triton.jit(do_not_specialize_on_alignment=["scales", "top_k", "top_p"])
def _filter(logits, stride, scales, top_k, top_p, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits, out, scale = logits + row * stride, out + row * WIDTH, tl.load(scales + row) * LOG2_E
    lows, tops = tl.full((TILE,), float("inf"), tl.float32), tl.full((TILE,), NO_LOGIT, tl.float32)
    for start in range(0, WIDTH, TILE):
        x, exists = _load(logits, start, WIDTH, TILE)
        lows, tops = tl.minimum(lows, tl.where(exists, x, float("inf"))), tl.maximum(tops, x)
    floor, top = tl.min(lows), tl.max(tops)

    if top_k is not None:
        k = tl.load(top_k + row).to(tl.int64)
        if k > 0 and k < WIDTH:
            floor = _select(logits, out, floor, top, None, k, WIDTH, TILE)
    if top_p is not None:
        p = tl.load(top_p + row)
        if p < 1:
            totals = tl.zeros((TILE,), tl.int64)
            for start in range(0, WIDTH, TILE):
                x, exists = _load(logits, start, WIDTH, TILE)
                totals += _weights(x, exists & (x >= floor), top, scale)
            needed = tl.ceil(tl.sum(totals).to(tl.float64) * p.to(tl.float64)).to(tl.int64)
            floor = _select(logits, out, floor, top, scale, needed, WIDTH, TILE)

    tl.debug_barrier()  # `out` has served as scratch.
    for start in range(0, WIDTH, TILE):
        column = start + tl.arange(0, TILE)
        x = tl.load(logits + column, column < WIDTH)
        tl.store(out + column, tl.where(x < floor, -float("inf"), x), column < WIDTH)


@triton.jit
def _select(logits, scratch, low, top, scale, needed, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """The highest logit from which the row's weights, or with no `scale` its tokens, add up to `needed`.

    `low` and `high` are logits that enclose it. Once few lie between them, those are gathered into `scratch`.
    """
    high, source, count = top, logits, tl.full((), WIDTH, tl.int32)
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        upper_totals, tallies = tl.zeros((TILE,), tl.int64), tl.zeros((TILE,), tl.int64)
        least_upper, most_lower = tl.full((TILE,), high, tl.float32), tl.full((TILE,), low, tl.float32)
        for start in range(0, count, TILE):
            x, exists = _load(source, start, count, TILE)
            is_upper, is_lower = exists & (x >= pivot) & (x <= high), exists & (x >= low) & (x < pivot)
            upper_totals += _weights(x, is_upper, top, scale)
            tallies += tl.where(is_upper, 1 << 32, is_lower.to(tl.int64))  # Both counts in one sum.
            least_upper = tl.minimum(least_upper, tl.where(is_upper, x, high))
            most_lower = tl.maximum(most_lower, tl.where(is_lower, x, low))
        upper, tally = tl.sum(upper_totals), tl.sum(tallies)
        if upper >= needed:
            low, left = tl.min(least_upper), (tally >> 32).to(tl.int32)
        else:
            high, left, needed = tl.max(most_lower), tally.to(tl.int32), needed - upper
        if count > TILE and left <= count // SHRINKAGE:
            _gather(source, count, low, high, scratch, TILE)
            source, count = scratch, left
    return low


@triton.jit
def _gather(source, count, low, high, scratch, TILE: tl.constexpr):
    kept = tl.zeros((), tl.int32)
    for start in range(0, count, TILE):
        x, exists = _load(source, start, count, TILE)
        is_kept = exists & (x >= low) & (x <= high)
        places = kept + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        kept += tl.sum(is_kept.to(tl.int32))
        tl.debug_barrier()  # `source` can be `scratch`.
        tl.store(scratch + places, x, is_kept)
    tl.debug_barrier()


@triton.jit
def _load(source, start, count, TILE: tl.constexpr):
    """With -inf and NaN made finite, so that the bisection ends."""
    column = start + tl.arange(0, TILE)
    x = tl.load(source + column, column < count, other=NO_LOGIT)
    return tl.where(x > NO_LOGIT, x, NO_LOGIT), column < count


@triton.jit
def _weights(x, chosen, top, scale):
    if scale is None:
        weights = chosen.to(tl.int64)
    else:
        weights = tl.where(chosen, tl.exp2((x - top) * scale) * WEIGHT_UNITS, 0.0).to(tl.int64)
    return weights
