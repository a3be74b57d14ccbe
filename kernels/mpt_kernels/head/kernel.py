"""The passes over rows of logits, in Triton. `reference.py` defines what they compute."""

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


def divergence_sums(logits: Tensor, teacher: Tensor, terms: Tensor, real: int, scale: float, beta: float) -> Tensor:
    rows, width = logits.shape
    assert logits.stride() == teacher.stride()
    sums = logits.new_empty(rows, 3, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        _divergence_sums[(rows,)](
            logits, teacher, terms, sums, logits.stride(0), real, scale, width, _tile(width), beta, num_warps=8
        )
    return sums


def divergence_gradients(
    logits: Tensor,
    teacher: Tensor,
    terms: Tensor,
    to_mixture: Tensor,
    real: int,
    scale: float,
    beta: float,
    out: Tensor,
) -> None:
    rows, width = logits.shape
    assert logits.stride() == teacher.stride() == out.stride()
    tile = _tile(width)
    with torch.cuda.device_of(logits):
        _divergence_gradients[(rows * ceil_div(width, tile),)](
            logits, teacher, terms, to_mixture, out, logits.stride(0), real, scale, width, tile, beta, num_warps=8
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


@triton.jit
def _log_probabilities(logits, teacher, terms, row, column, real, scale, WIDTH: tl.constexpr, BETA: tl.constexpr):
    """log p, log q and log m of one tile. In padding all are the same, finite, and of probability 0."""
    x = tl.load(logits + column, column < WIDTH, other=0.0).to(tl.float32)
    y = tl.load(teacher + column, column < WIDTH, other=0.0).to(tl.float32)
    log_p = (x - tl.load(terms + row * 4)) * scale - tl.load(terms + row * 4 + 1)
    log_q = (y - tl.load(terms + row * 4 + 2)) * scale - tl.load(terms + row * 4 + 3)
    log_p = tl.where(column < real, log_p, NO_LOGIT)
    log_q = tl.where(column < real, log_q, NO_LOGIT)
    if BETA == 0:
        log_m = log_p
    elif BETA == 1:
        log_m = log_q
    else:
        top = tl.maximum(log_p, log_q)
        log_m = top + tl.log((1 - BETA) * tl.exp2((log_p - top) * LOG2_E) + BETA * tl.exp2((log_q - top) * LOG2_E))
    return log_p, log_q, log_m


@triton.jit(do_not_specialize=["real"])
def _divergence_sums(
    logits, teacher, terms, sums, stride, real, scale, WIDTH: tl.constexpr, TILE: tl.constexpr, BETA: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    reverse = tl.zeros((TILE,), tl.float32)
    student_to_mixture = tl.zeros((TILE,), tl.float32)
    teacher_to_mixture = tl.zeros((TILE,), tl.float32)
    for start in range(0, WIDTH, TILE):
        column = start + tl.arange(0, TILE)
        log_p, log_q, log_m = _log_probabilities(
            logits + row * stride, teacher + row * stride, terms, row, column, real, scale, WIDTH, BETA
        )
        p = tl.exp2(log_p * LOG2_E)
        reverse += p * (log_p - log_q)
        student_to_mixture += p * (log_p - log_m)
        if BETA < 1:
            teacher_to_mixture += tl.exp2(log_q * LOG2_E) * (log_q - log_m)
    tl.store(sums + row * 3, tl.sum(reverse))
    tl.store(sums + row * 3 + 1, tl.sum(student_to_mixture))
    tl.store(sums + row * 3 + 2, tl.sum(teacher_to_mixture))


@triton.jit(do_not_specialize=["real"])
def _divergence_gradients(
    logits,
    teacher,
    terms,
    to_mixture,
    out,
    stride,
    real,
    scale,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BETA: tl.constexpr,
):
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    log_p, log_q, log_m = _log_probabilities(
        logits + row * stride, teacher + row * stride, terms, row, column, real, scale, WIDTH, BETA
    )
    p = tl.exp2(log_p * LOG2_E)
    if BETA == 0:
        gradient = p - tl.exp2(log_q * LOG2_E)
    else:
        gradient = p * (log_p - log_m - tl.load(to_mixture + row))
        if BETA < 1:
            gradient *= 1 - BETA
    tl.store(out + row * stride + column, (gradient * scale).to(out.dtype.element_ty), column < WIDTH)
