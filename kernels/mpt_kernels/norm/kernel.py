"""Residual + norm in Triton. A program holds whole rows, several of them when they are short."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpt_kernels.operands import ceil_div, power_of_two, unit_stride
from mpt_kernels.overlap import await_previous, early_launch

MAX_SIZE = 32768
# Each backward program sums its own rows' share of the parameter gradients, in a fixed order.
BACKWARD_PROGRAMS = 1024


@triton.jit
def _load_rows(X, strides, row, column, mask, HEADS: tl.constexpr):
    return tl.load(X + row // HEADS * strides[0] + row % HEADS * strides[1] + column, mask, 0.0).to(tl.float32)


@triton.jit
def _standardise(x, mask, eps, SIZE: tl.constexpr, RMS: tl.constexpr):
    if not RMS:
        x = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / SIZE, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    return x * scale, scale


@triton.jit
def _load_gain(Weight, mask, ZERO_CENTERED: tl.constexpr):
    gain = tl.load(Weight, mask, 0.0).to(tl.float32)
    if ZERO_CENTERED:
        gain += 1.0
    return gain


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    X, x_strides, Residual, residual_strides, Weight, Bias, Normed, Total, rows, eps,
    RMS: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < SIZE)
    x = _load_rows(X, x_strides, row, column, mask, HEADS)
    if Residual is not None:
        total = (x + _load_rows(Residual, residual_strides, row, column, mask, HEADS)).to(Total.dtype.element_ty)
        tl.store(Total + row * SIZE + column, total, mask)
        x = total.to(tl.float32)
    normed, _ = _standardise(x, mask, eps, SIZE, RMS)
    normed *= _load_gain(Weight + column, column < SIZE, ZERO_CENTERED)
    if Bias is not None:
        normed += tl.load(Bias + column, column < SIZE, 0.0).to(tl.float32)
    tl.store(Normed + row * SIZE + column, normed, mask)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    DNormed, d_normed_strides, DTotal, d_total_strides, Total, total_strides, Weight, DX, DWeight, DBias, rows, eps,
    RMS: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    weight = _load_gain(Weight + column, column < SIZE, ZERO_CENTERED)
    d_weight = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
    d_bias = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
    for first in range(program * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS):
        row = first + tl.arange(0, BLOCK_ROWS).to(tl.int64)[:, None]
        mask = (row < rows) & (column < SIZE)
        total = _load_rows(Total, total_strides, row, column, mask, HEADS)
        grad = _load_rows(DNormed, d_normed_strides, row, column, mask, HEADS)
        unit, scale = _standardise(total, mask, eps, SIZE, RMS)
        unit = tl.where(mask, unit, 0.0)  # with eps 0, rows past the end are 0 / 0
        d_weight += grad * unit
        d_bias += grad
        grad *= weight
        dx = grad - unit * (tl.sum(grad * unit, 1, keep_dims=True) / SIZE)
        if not RMS:
            dx -= tl.sum(grad, 1, keep_dims=True) / SIZE
        dx *= scale
        if DTotal is not None:
            dx += _load_rows(DTotal, d_total_strides, row, column, mask, HEADS)
        tl.store(DX + row * SIZE + column, dx, mask)
    if DWeight is not None:
        tl.store(DWeight + program * SIZE + column, tl.sum(d_weight, 0, keep_dims=True), column < SIZE)
    if DBias is not None:
        tl.store(DBias + program * SIZE + column, tl.sum(d_bias, 0, keep_dims=True), column < SIZE)
# fmt: on


def _strided(x: Tensor | None) -> tuple[Tensor | None, tuple[int, int] | None]:
    if x is None:
        return None, None
    x = unit_stride(x)
    return x, (x.stride(0), x.stride(-2))


def _tiling(x: Tensor) -> tuple[int, int, dict[str, int]]:
    """The number of rows, the number of blocks, and the launch options."""
    heads = x.shape[1] if x.dim() == 3 else 1
    size = x.shape[-1]
    if size > MAX_SIZE:
        raise ValueError(f"The norm kernel takes rows of up to {MAX_SIZE} elements, not {size}.")
    block = power_of_two(size)
    block_rows = max(1, 1024 // block)
    warps = min(max(block // 256, 4), 16)
    rows = x.shape[0] * heads
    options = {"HEADS": heads, "SIZE": size, "BLOCK_ROWS": block_rows, "BLOCK": block, "num_warps": warps}
    return rows, ceil_div(rows, block_rows), options


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    rows, blocks, options = _tiling(x)
    normed = x.new_empty(x.shape)
    total = None if residual is None else x.new_empty(x.shape)
    parameters = weight.contiguous(), None if bias is None else bias.contiguous()
    with torch.cuda.device_of(x):
        inputs = *_strided(x), *_strided(residual), *parameters
        norm_forward[(blocks,)](*inputs, normed, total, rows, eps, rms, zero_centered, **options, **early_launch(x))
    return normed, x if total is None else total


def backward(
    d_normed: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    weight: Tensor,
    eps: float,
    rms: bool,
    zero_centered: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    rows, blocks, options = _tiling(total)
    programs = min(blocks, BACKWARD_PROGRAMS)
    dx = total.new_empty(total.shape)
    shares = [
        total.new_empty(programs, len(weight), dtype=torch.float32) if wanted else None
        for wanted in (for_weight, for_bias)
    ]
    inputs = *_strided(d_normed), *_strided(d_total), *_strided(total), weight.contiguous()
    with torch.cuda.device_of(total):
        norm_backward[(programs,)](*inputs, dx, *shares, rows, eps, rms, zero_centered, **options)
    return dx, *(None if share is None else share.sum(0) for share in shares)
