"""The causal convolution in Triton. Both passes gather rows through the plan's tables, so neither needs atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpt_kernels.movable import Stored, launch_argument
from mpt_kernels.movable.kernel import locate
from mpt_kernels.operands import ceil_div, unit_stride
from mpt_kernels.overlap import await_previous, early_launch
from mpt_kernels.recurrence import RecurrentPlan

BLOCK_ROWS, BLOCK = 32, 64
STEP_BLOCK = 512


# The row stride is a constant, so that loads are vectorised also when it is no multiple of 16.
@triton.jit
def _load_tap(X, Taps, row, tap, column, rows, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    source = tl.load(Taps + row * WIDTH + tap, row < rows, -1).to(tl.int64)
    return tl.load(X + source * STRIDE + column, (source >= 0) & (column < CHANNELS), 0.0).to(tl.float32)


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def conv_rows(
    X, Weight, Taps, Grad, Out, DWeight, rows,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    """Given `Grad`, it writes the gradient of the SiLU's input, and this block's share of the weight's gradient."""
    row_block = tl.program_id(0).to(tl.int64)
    row = row_block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < CHANNELS)
    total = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
    for tap in tl.static_range(WIDTH):
        weight = tl.load(Weight + tap * CHANNELS + column, column < CHANNELS, 0.0).to(tl.float32)
        total += weight * _load_tap(X, Taps, row, tap, column, rows, STRIDE, CHANNELS, WIDTH)
    sigmoid = tl.sigmoid(total)
    out = total * sigmoid
    if Grad is not None:
        out = tl.load(Grad + row * CHANNELS + column, mask, 0.0).to(tl.float32) * (sigmoid + out * (1 - sigmoid))
    tl.store(Out + row * CHANNELS + column, out, mask)
    if DWeight is not None:
        for tap in tl.static_range(WIDTH):
            x = _load_tap(X, Taps, row, tap, column, rows, STRIDE, CHANNELS, WIDTH)
            share = tl.sum(out * x, 0, keep_dims=True)
            tl.store(DWeight + (row_block * WIDTH + tap) * CHANNELS + column, share, column < CHANNELS)


@triton.jit(do_not_specialize=["rows"])
def conv_input_gradient(
    DTotal, Weight, Readers, ReaderStarts, DX, rows,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    """A row has up to `WIDTH` readers, except just before a fork, where every branch reads it."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    first = tl.load(ReaderStarts + row, row < rows, 0)
    count = tl.load(ReaderStarts + row + 1, row < rows, 0) - first
    dx = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
    for index in range(tl.max(count)):
        reader = tl.load(Readers + first + index, index < count, 0).to(tl.int64)
        mask = (index < count) & (column < CHANNELS)
        weight = tl.load(Weight + reader % WIDTH * CHANNELS + column, mask, 0.0).to(tl.float32)
        dx += weight * tl.load(DTotal + reader // WIDTH * CHANNELS + column, mask, 0.0).to(tl.float32)
    tl.store(DX + row * CHANNELS + column, dx, (row < rows) & (column < CHANNELS))


@triton.jit
def conv_step(
    X, Weight, Windows, Slots, Sources, Out,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    Windows = locate(Windows, X.dtype.element_ty)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(Slots + row).to(tl.int64)
    mask = column < tl.where(slot >= 0, CHANNELS, 0)
    Window = Windows + slot * (WIDTH - 1) * CHANNELS + column
    Source = Window
    if Sources is not None:
        Source = Windows + tl.load(Sources + row).to(tl.int64) * (WIDTH - 1) * CHANNELS + column
    newer = tl.load(X + row * STRIDE + column, mask, 0.0)
    total = newer.to(tl.float32) * tl.load(Weight + column * WIDTH + WIDTH - 1, mask, 0.0).to(tl.float32)
    for tap in tl.static_range(WIDTH - 2, -1, -1):
        older = tl.load(Source + tap * CHANNELS, mask, 0.0)
        total += older.to(tl.float32) * tl.load(Weight + column * WIDTH + tap, mask, 0.0).to(tl.float32)
        # The compiler may give an element's load and its store to different threads.
        tl.debug_barrier()
        tl.store(Window + tap * CHANNELS, newer, mask)
        newer = older
    tl.store(Out + row * CHANNELS + column, total * tl.sigmoid(total), column < CHANNELS)
# fmt: on


def convolve(x: Tensor, weight: Tensor, plan: RecurrentPlan) -> Tensor:
    return _Convolution.apply(x, weight, plan)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, plan: RecurrentPlan) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.plan = plan
        return _launch_rows(x, weight.T.contiguous(), plan, None, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        plan = ctx.plan
        for_x, for_weight, _ = ctx.needs_input_grad
        by_tap = weight.T.contiguous()
        grid = _grid(plan, x)
        shares = x.new_empty(grid[0], *by_tap.shape, dtype=torch.float32) if for_weight else None
        d_total = _launch_rows(x, by_tap, plan, grad.contiguous(), shares)
        dx = None
        if for_x:
            dx = torch.empty_like(d_total)
            with torch.cuda.device_of(x):
                conv_input_gradient[grid](
                    d_total, by_tap, plan.readers, plan.reader_starts, dx, plan.num_rows,
                    *weight.shape, BLOCK_ROWS, BLOCK,
                )  # fmt: skip
        return dx, None if shares is None else shares.sum(0).T, None


def _grid(plan: RecurrentPlan, x: Tensor) -> tuple[int, int]:
    return ceil_div(plan.num_rows, BLOCK_ROWS), ceil_div(x.shape[1], BLOCK)


def _launch_rows(x: Tensor, by_tap: Tensor, plan: RecurrentPlan, grad: Tensor | None, shares: Tensor | None) -> Tensor:
    x = unit_stride(x)
    out = x.new_empty(plan.num_rows, x.shape[1])
    with torch.cuda.device_of(x):
        conv_rows[_grid(plan, x)](
            x, by_tap, plan.taps, grad, out, shares, plan.num_rows,
            x.stride(0), x.shape[1], plan.width, BLOCK_ROWS, BLOCK,
        )  # fmt: skip
    return out


def step(x: Tensor, weight: Tensor, windows: Stored, slots: Tensor, sources: Tensor | None) -> Tensor:
    x = unit_stride(x)
    out = x.new_empty(x.shape)
    with torch.cuda.device_of(x):
        conv_step[len(x), ceil_div(x.shape[1], STEP_BLOCK)](
            x, weight.contiguous(), launch_argument(windows), slots.contiguous(),
            None if sources is None else sources.contiguous(), out,
            x.stride(0), *weight.shape, STEP_BLOCK, **early_launch(x),
        )  # fmt: skip
    return out
