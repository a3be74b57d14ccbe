"""The two passes over rows of logits, in Triton. `reference.py` defines what they compute."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpt_kernels import vocabulary
from mpt_kernels.operands import ceil_div, power_of_two

LOG2_E = tl.constexpr(vocabulary.LOG2_E)
NO_LOGIT = tl.constexpr(vocabulary.NO_LOGIT)
TILE = 4096


def row_sums(logits: Tensor, real: int, scale: float, entropy: bool) -> Tensor:
    rows, width = logits.shape
    sums = logits.new_empty(rows, 3, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        _row_sums[(rows,)](logits, sums, logits.stride(0), real, scale, width, _tile(width), entropy, num_warps=8)
    return sums


def row_gradients(
    logits: Tensor, columns: Tensor, terms: Tensor, real: int, scale: float, entropy: bool, out: Tensor
) -> None:
    rows, width = logits.shape
    tile = _tile(width)
    with torch.cuda.device_of(logits):
        _row_gradients[(rows * ceil_div(width, tile),)](
            logits, columns, terms, out, logits.stride(0), out.stride(0), real, scale, width, tile, entropy, num_warps=8
        )


def _tile(width: int) -> int:
    return min(TILE, power_of_two(width))


@triton.jit(do_not_specialize=["real"])
def _row_sums(logits, sums, stride, real, scale, WIDTH: tl.constexpr, TILE: tl.constexpr, ENTROPY: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    top = tl.full((), NO_LOGIT, tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    moment = tl.zeros((TILE,), tl.float32)
    for start in range(0, WIDTH, TILE):
        column = start + tl.arange(0, TILE)
        # Masking the load by `real`, which can be odd, would forbid wide loads.
        x = tl.load(logits + row * stride + column, column < WIDTH, other=0.0).to(tl.float32)
        x = tl.where(column < real, x, -float("inf"))
        new_top = tl.maximum(top, tl.max(x))
        drop = (top - new_top) * scale
        decay = tl.exp2(drop * LOG2_E)
        z = (x - new_top) * scale
        exp = tl.exp2(z * LOG2_E)
        if ENTROPY:
            moment = moment * decay + mass * (drop * decay) + exp * tl.maximum(z, NO_LOGIT)
        mass = mass * decay + exp
        top = new_top
    tl.store(sums + row * 3, top)
    tl.store(sums + row * 3 + 1, tl.sum(mass))
    tl.store(sums + row * 3 + 2, tl.sum(moment))


@triton.jit(do_not_specialize=["real"])
def _row_gradients(
    logits,
    columns,
    terms,
    out,
    stride,
    out_stride,
    real,
    scale,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ENTROPY: tl.constexpr,
):
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * stride + column, column < WIDTH, other=0.0).to(tl.float32)
    z = (tl.where(column < real, x, -float("inf")) - tl.load(terms + row * 4)) * scale
    factor = tl.load(terms + row * 4 + 1)
    if ENTROPY:
        factor = factor + tl.load(terms + row * 4 + 2) * z
    gradient = tl.where(column < real, tl.exp2(z * LOG2_E) * factor, 0.0)
    gradient += tl.where(column == tl.load(columns + row), tl.load(terms + row * 4 + 3), 0.0)
    tl.store(out + row * out_stride + column, gradient.to(out.dtype.element_ty), column < WIDTH)
