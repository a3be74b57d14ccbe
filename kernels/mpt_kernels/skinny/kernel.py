"""The skinny matmul in Triton. A program multiplies one tile of rows and columns over one slice of the inputs.

With one slice, that program also finishes the tile. With more, each stores its fp32 sums, and a second launch adds them
in order. So no program waits for another, nothing is kept between calls, and the result repeats bit for bit.

The norm's division and LoRA's second factor are both linear. So the division can follow the product, and each slice
can add its own term of LoRA.
"""

import triton
import triton.language as tl

from mpt_kernels.overlap import await_previous

# Each program asks for at most this many lines of the weight ahead. All that run at once then fit in an H100's L2.
PREFETCHED_LINES = tl.constexpr(512)
LINE_BITS = tl.constexpr(1024)
SQUARED_AT_ONCE = tl.constexpr(8192)


# fmt: off
@triton.jit
def _place_columns(WIDTHS: tl.constexpr, GROUPS: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's rows of the weight, which of them exist, and their LoRA group if there is no gate."""
    lane = tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * BLOCK_N
    group = GROUPS[0]
    if GATED:
        # Gate and up alternate, which puts both operands of the activation in one thread.
        feature = (start + lane) // 2
        column = feature + lane % 2 * WIDTHS[0]
        is_column = feature < WIDTHS[0]
    else:
        # Each projection starts a new tile, so that a tile needs only one group of LoRA's first factor.
        stop = WIDTHS[0]
        for index in tl.static_range(1, len(WIDTHS)):
            is_later = start >= stop
            start = tl.where(is_later, start - (BLOCK_N - WIDTHS[index - 1] % BLOCK_N) % BLOCK_N, start)
            stop = tl.where(is_later, stop + WIDTHS[index], stop)
            group = tl.where(is_later, GROUPS[index], group)
        column = start + lane
        is_column = column < stop
    return column, is_column, group


@triton.jit
def _prefetch(Weight, column, first, stop, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr):
    """Asks L2 for the start of this program's weights. It reads no value, so the kernel before may still be running."""
    line = tl.arange(0, PREFETCHED_LINES // BLOCK_N)
    inner = tl.minimum(first + line * (LINE_BITS // Weight.dtype.element_ty.primitive_bitwidth), stop - 1)
    lines = Weight + tl.minimum(column, N - 1).to(tl.int64)[:, None] * K + inner[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def _sum_squares(X, Residual, Total, Squares, row, rows, first, stop, K: tl.constexpr, BLOCK_M: tl.constexpr):
    """Each row's sum of squares of `x + residual` over a slice. The first tile of columns stores what must be kept.

    This is a pass of its own because Triton does not swizzle a tile in shared memory that has a use beside the dot,
    and the tensor cores' reads of it would then conflict.
    """
    is_kept = row < tl.where(tl.program_id(1) == 0, rows, 0)
    squares = tl.zeros([BLOCK_M], tl.float32)
    for start in range(first, stop, SQUARED_AT_ONCE // BLOCK_M):
        inner = start + tl.arange(0, SQUARED_AT_ONCE // BLOCK_M)[None, :]
        offsets = row[:, None] * K + inner
        is_input = (row < rows)[:, None] & (inner < stop)
        x = tl.load(X + offsets, is_input, 0.0)
        if Residual is not None:
            x += tl.load(Residual + offsets, is_input, 0.0)
            tl.store(Total + offsets, x, is_input & is_kept[:, None])
        wide = x.to(tl.float32)
        squares += tl.sum(wide * wide, 1)
    if Squares is not None:
        tl.store(Squares + tl.program_id(2) * rows + row, squares, is_kept)
    return squares


@triton.jit
def _finish(
    sums, squares, Bias, Out, row, rows, column, is_column, eps,
    N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    """Applies the norm's division, the bias and the gate to a tile's complete sums, and stores the result."""
    is_row = (row < rows)[:, None]
    if squares is not None:
        sums *= tl.rsqrt(squares / K + eps)[:, None]
    if Bias is not None:
        sums += tl.load(Bias + column, is_column, 0.0).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, BLOCK_M, BLOCK_N // 2, 2))
        feature = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        tl.store(Out + row[:, None] * (N // 2) + feature, gate * tl.sigmoid(gate) * up, is_row & (feature < N // 2))
    else:
        tl.store(Out + row[:, None] * N + column[None, :], sums, is_row & is_column[None, :])


@triton.jit
def _slice_sums(Sums, index, row, rows, BLOCK_N: tl.constexpr):
    """Where one slice's sums for this program's tile are kept."""
    tile = (index * rows + row) * tl.num_programs(1) + tl.program_id(1)
    return Sums + tile.to(tl.int64)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit(do_not_specialize=["rows"])
def multiply_slices(
    X, Residual, Gain, Weight, LoraA, LoraB, Total, Sums, Squares, Bias, Out, rows, eps, scale,
    N: tl.constexpr, K: tl.constexpr, WIDTHS: tl.constexpr, GROUPS: tl.constexpr, GATED: tl.constexpr,
    ZERO_CENTERED: tl.constexpr, RANK: tl.constexpr, SLICE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_LOW: tl.constexpr, EARLY: tl.constexpr,
):
    """Row tiles vary fastest in the grid, so that those which share weights run together and meet them in L2."""
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_row = row < rows
    column, is_column, group = _place_columns(WIDTHS, GROUPS, GATED, BLOCK_N)
    first = tl.program_id(2) * SLICE
    stop = tl.minimum(first + SLICE, K)
    if EARLY:
        _prefetch(Weight, column, first, stop, N, K, BLOCK_N)
    await_previous(EARLY)

    squares = None
    if Gain is not None:
        squares = _sum_squares(X, Residual, Total, Squares, row, rows, first, stop, K, BLOCK_M)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if LoraA is not None:
        low = tl.zeros([BLOCK_M, BLOCK_LOW], tl.float32)
        place = tl.arange(0, BLOCK_LOW)
        if GATED:
            side = place // (BLOCK_LOW // 2)
            group = tl.where(side == 0, GROUPS[0], GROUPS[1])
            place %= BLOCK_LOW // 2
        low_row = group * RANK + place
        # A projection without an adapter has a negative group.
        is_low = (place < RANK) & (low_row >= 0)

    for start in range(first, stop, BLOCK_K):
        inner = tl.multiple_of(start, BLOCK_K) + tl.arange(0, BLOCK_K)
        is_inner = tl.full([BLOCK_K], True, tl.int1) if K % BLOCK_K == 0 else inner < K
        offsets = row[:, None] * K + inner[None, :]
        is_input = is_row[:, None] & is_inner[None, :]
        x = tl.load(X + offsets, is_input, 0.0)
        if Residual is not None:
            x += tl.load(Residual + offsets, is_input, 0.0)
        if Gain is not None:
            # Either form rounds once, as it would after arithmetic in fp32.
            gain = tl.load(Gain + inner[None, :], is_inner[None, :], 0.0)
            x = tl.fma(x, gain.broadcast_to(x.shape), x) if ZERO_CENTERED else x * gain
        weights = Weight + column.to(tl.int64)[None, :] * K + inner[:, None]
        sums = tl.dot(x, tl.load(weights, is_inner[:, None] & is_column[None, :], 0.0), sums, input_precision="ieee")
        if LoraA is not None:
            down = tl.load(LoraA + low_row[None, :] * K + inner[:, None], is_inner[:, None] & is_low[None, :], 0.0)
            low = tl.dot(x, down, low, input_precision="ieee")

    if LoraA is not None:
        is_factor = is_low[:, None] & is_column[None, :]
        if GATED:
            is_factor &= side[:, None] == tl.arange(0, BLOCK_N)[None, :] % 2
        up = tl.load(LoraB + column[None, :] * RANK + place[:, None], is_factor, 0.0)
        sums += scale * tl.dot(low.to(up.dtype), up, input_precision="ieee")
    if Sums is None:
        _finish(sums, squares, Bias, Out, row, rows, column, is_column, eps, N, K, GATED, BLOCK_M, BLOCK_N)
    else:
        tl.store(_slice_sums(Sums, tl.program_id(2), row, rows, BLOCK_N), sums, is_row[:, None])


@triton.jit(do_not_specialize=["rows"])
def add_slices(
    Sums, Squares, Bias, Out, rows, eps,
    N: tl.constexpr, K: tl.constexpr, WIDTHS: tl.constexpr, GROUPS: tl.constexpr, GATED: tl.constexpr,
    SLICES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_row = row < rows
    column, is_column, _ = _place_columns(WIDTHS, GROUPS, GATED, BLOCK_N)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    squares = None if Squares is None else tl.zeros([BLOCK_M], tl.float32)
    for index in tl.static_range(SLICES):
        sums += tl.load(_slice_sums(Sums, index, row, rows, BLOCK_N), is_row[:, None], 0.0)
        if Squares is not None:
            squares += tl.load(Squares + index * rows + row, is_row, 1.0)
    _finish(sums, squares, Bias, Out, row, rows, column, is_column, eps, N, K, GATED, BLOCK_M, BLOCK_N)
# fmt: on
