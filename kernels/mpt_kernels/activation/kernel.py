"""SwiGLU and bias + GELU in Triton. Given an incoming gradient, each kernel runs its backward pass."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpt_kernels.activation import reference
from mpt_kernels.operands import ceil_div, unit_stride
from mpt_kernels.overlap import await_previous, early_launch

BLOCK = 1024
# One program sums this many tokens for the bias gradient. torch then adds up the programs' sums.
BIAS_GRAD_ROWS = 16
LINEAR, CUBIC = tl.constexpr(reference.LINEAR), tl.constexpr(reference.CUBIC)
SQRT_HALF, NORMAL_PEAK = tl.constexpr(math.sqrt(0.5)), tl.constexpr(1 / math.sqrt(2 * math.pi))


@triton.jit
def swiglu_rows(
    GateUp, Grad, Out, gate_up_stride, grad_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    await_previous(EARLY)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < WIDTH
    gate = tl.load(GateUp + row * gate_up_stride + column, mask, 0.0).to(tl.float32)
    up = tl.load(GateUp + row * gate_up_stride + WIDTH + column, mask, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    if Grad is None:
        tl.store(Out + row * WIDTH + column, silu * up, mask)
    else:
        grad = tl.load(Grad + row * grad_stride + column, mask, 0.0).to(tl.float32)
        tl.store(Out + row * 2 * WIDTH + column, grad * up * (sigmoid + silu * (1 - sigmoid)), mask)
        tl.store(Out + row * 2 * WIDTH + WIDTH + column, grad * silu, mask)


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def bias_gelu_rows(
    X, Bias, Grad, Out, DBias, x_stride, grad_stride, rows,
    TANH: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    row_block = tl.program_id(0).to(tl.int64)
    row = row_block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = tl.load(X + row * x_stride + column, mask, 0.0).to(tl.float32)
    if Bias is not None:
        x += tl.load(Bias + column, column < WIDTH, 0.0).to(tl.float32)
    if TANH:
        gate = tl.sigmoid(x * (LINEAR + CUBIC * x * x))
        gate_slope = gate * (1 - gate) * (LINEAR + 3 * CUBIC * x * x)
    else:
        gate = 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
        gate_slope = tl.exp(-0.5 * x * x) * NORMAL_PEAK
    if Grad is None:
        out = x * gate
    else:
        out = tl.load(Grad + row * grad_stride + column, mask, 0.0).to(tl.float32) * (gate + x * gate_slope)
    tl.store(Out + row * WIDTH + column, out, mask)
    if DBias is not None:
        tl.store(DBias + row_block * WIDTH + column, tl.sum(out, 0, keep_dims=True), column < WIDTH)
# fmt: on


def _launch_swiglu(gate_up: Tensor, grad: Tensor | None) -> Tensor:
    gate_up = unit_stride(gate_up)
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width if grad is None else 2 * width)
    grad_stride = 0 if grad is None else grad.stride(0)
    with torch.cuda.device_of(out):
        swiglu_rows[rows, ceil_div(width, BLOCK)](
            gate_up, grad, out, gate_up.stride(0), grad_stride, width, BLOCK, **early_launch(out)
        )
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    return _launch_swiglu(gate_up, None)


def swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    return _launch_swiglu(gate_up, unit_stride(grad))


def _launch_gelu(
    x: Tensor, bias: Tensor | None, tanh: bool, grad: Tensor | None, for_bias: bool
) -> tuple[Tensor, Tensor | None]:
    x = unit_stride(x)
    rows, width = x.shape
    block_rows, block = (BIAS_GRAD_ROWS, BLOCK // 8) if for_bias else (1, BLOCK)
    row_blocks = ceil_div(rows, block_rows)
    out = x.new_empty(x.shape)
    shares = x.new_empty(row_blocks, width, dtype=torch.float32) if for_bias else None
    with torch.cuda.device_of(out):
        bias_gelu_rows[row_blocks, ceil_div(width, block)](
            x, None if bias is None else bias.contiguous(), grad, out, shares,
            x.stride(0), 0 if grad is None else grad.stride(0), rows, tanh, width, block_rows, block,
            **early_launch(out),
        )  # fmt: skip
    return out, None if shares is None else shares.sum(0)


def bias_gelu(x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    return _launch_gelu(x, bias, tanh, None, for_bias=False)[0]


def bias_gelu_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, tanh: bool, for_bias: bool
) -> tuple[Tensor, Tensor | None]:
    return _launch_gelu(x, bias, tanh, unit_stride(grad), for_bias)
