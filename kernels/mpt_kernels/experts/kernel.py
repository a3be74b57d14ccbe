"""The Triton kernels of the grouped ops. `Ids`, `Offsets` and `Rows` are the fields of `Pairs`.

Every element of a result is written by one program, in a fixed order, so both passes repeat bit for bit. Grids depend
on shapes alone, and a program that finds no rows returns before it reads any weight.

Every operand of a dot comes straight from memory. Some Triton versions miscompile a dot on Hopper if its operand is the
transposed result of another.
"""

import triton
import triton.language as tl

from mpt_kernels.overlap import await_previous

# Programs that run together take this many row tiles through the same columns, so that they share weights in L2.
TILE_GROUP = tl.constexpr(8)


# fmt: off
@triton.jit(do_not_specialize=["Indices", "count", "first_expert", "capacity"])
def sort_few_pairs(
    Indices, Ids, Offsets, Rows, count, first_expert, capacity, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    """Each program reads all the indices and places one expert's pairs. One more marks those of other ranks."""
    await_previous(EARLY)
    expert = tl.program_id(0)
    experts = tl.num_programs(0) - 1
    first_row = 0
    for start in range(0, count, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        local = tl.load(Indices + pair, pair < count, 0).to(tl.int32) - first_expert
        first_row += tl.sum(((pair < count) & (local >= 0) & (local < expert)).to(tl.int32))
    tl.store(Offsets + expert, tl.minimum(first_row, capacity))

    for start in range(0, count, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        local = tl.load(Indices + pair, pair < count, 0).to(tl.int32) - first_expert
        is_local = (local >= 0) & (local < experts)
        is_mine = (pair < count) & (tl.where(is_local, local, experts) == expert)
        row = first_row + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(Rows + pair, tl.where(is_local, row, -1), is_mine)
        tl.store(Ids + row, pair, is_mine & is_local & (row < capacity))
        first_row += tl.sum(is_mine.to(tl.int32))


@triton.jit
def _place_tile(COLUMN_TILES: tl.constexpr):
    """This program's row tile and column tile."""
    program, row_tiles = tl.program_id(0), tl.num_programs(0) // COLUMN_TILES
    return tl.swizzle2d(program // COLUMN_TILES, program % COLUMN_TILES, row_tiles, COLUMN_TILES, TILE_GROUP)


@triton.jit
def _find_tile(Offsets, tile, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """A row tile's expert, its first row, and the end of the expert's rows. A tile past the last one has no rows."""
    expert = tl.arange(0, BLOCK_EXPERTS)
    starts = tl.load(Offsets + expert, expert < EXPERTS, 0)
    stops = tl.load(Offsets + expert + 1, expert < EXPERTS, 0)
    tiles = (stops - starts + BLOCK_M - 1) // BLOCK_M
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    is_owner = (within >= 0) & (within < tiles)
    start = tl.sum(tl.where(is_owner, starts + within * BLOCK_M, 0))
    return tl.sum(tl.where(is_owner, expert, 0)).to(tl.int64), start, tl.sum(tl.where(is_owner, stops, 0))


@triton.jit
def _add_product(
    total, Inputs, source, Matrix, column, is_column,
    N: tl.constexpr, K: tl.constexpr, BACKWARD: tl.constexpr, BLOCK_K: tl.constexpr,
):
    """Adds rows `source` of `Inputs` times some columns of one matrix, which is `[K, N]` if BACKWARD, else `[N, K]`."""
    inner = tl.arange(0, BLOCK_K)
    inputs = Inputs + source[:, None] * K + inner[None, :]
    if BACKWARD:
        matrix = Matrix + inner[:, None] * N + column[None, :]
    else:
        matrix = Matrix + inner[:, None] + column[None, :].to(tl.int64) * K
    for start in range(0, K, BLOCK_K):
        is_inner = _below(inner, K - start, K % BLOCK_K == 0)
        left = tl.load(inputs, is_inner[None, :], 0.0)
        right = tl.load(matrix, is_inner[:, None] & is_column[None, :], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        inputs += BLOCK_K
        matrix += BLOCK_K * N if BACKWARD else BLOCK_K
    return total


@triton.jit
def _below(index, limit, ALWAYS: tl.constexpr):
    """`index < limit`. Where the sizes prove it, the mask is a constant, which the compiler removes."""
    return tl.full(index.shape, True, tl.int1) if ALWAYS else index < limit


@triton.jit
def _gate_terms(gate, up, ALPHA: tl.constexpr, LIMIT: tl.constexpr):
    """Three terms whose product is the activation. LIMIT is None for SwiGLU."""
    if LIMIT is not None:
        # Unlike a minimum, `where` keeps a NaN.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    return gate, tl.sigmoid(ALPHA * gate), up


@triton.jit
def project_rows(
    Ids, Offsets, Inputs, Matrices, Low, LowMatrices, Bias, Out, Hidden, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr, RANK: tl.constexpr,
    BY_TOKEN: tl.constexpr, BACKWARD: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_RANK: tl.constexpr, EARLY: tl.constexpr,
):
    """Writes a tile of one expert's product to `Out`, and its activation to `Hidden`. Either may be None."""
    await_previous(EARLY)
    row_tile, column_tile = _place_tile((N + BLOCK_N - 1) // BLOCK_N)
    expert, start, stop = _find_tile(Offsets, row_tile, EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if start >= stop:
        return
    row = start + tl.arange(0, BLOCK_M)
    is_row = row < stop
    # Rows past the expert's end repeat its last one, so the loop needs no mask for them.
    row = tl.minimum(row, stop - 1).to(tl.int64)
    source = (tl.load(Ids + row) // TOP_K).to(tl.int64) if BY_TOKEN else row
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    is_column = _below(column, N, N % BLOCK_N == 0)
    if Hidden is not None:
        # Gate and up columns alternate in the tile, so one thread holds both halves of a feature.
        column = column // 2 + column % 2 * (N // 2)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    total = _add_product(total, Inputs, source, Matrices + expert * N * K, column, is_column, N, K, BACKWARD, BLOCK_K)
    if Low is not None:
        low_matrix = LowMatrices + expert * N * RANK
        total = _add_product(total, Low, row, low_matrix, column, is_column, N, RANK, BACKWARD, BLOCK_RANK)
    if Bias is not None:
        total += tl.load(Bias + expert * N + column, is_column, 0.0).to(tl.float32)[None, :]
    if scale is not None:
        total *= scale
    # The activation reads rounded values, as its backward pass does.
    result = total.to(Inputs.dtype.element_ty)

    if Hidden is None:
        tl.store(Out + row[:, None] * N + column[None, :], result, is_row[:, None] & is_column[None, :])
    else:
        gate, up = result.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
        feature = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        exists = is_row[:, None] & _below(feature, N // 2, N % BLOCK_N == 0)
        if Out is not None:
            tl.store(Out + row[:, None] * N + feature, gate, exists)
            tl.store(Out + row[:, None] * N + N // 2 + feature, up, exists)
        clamped, sigmoid, factor = _gate_terms(gate.to(tl.float32), up.to(tl.float32), ALPHA, LIMIT)
        tl.store(Hidden + row[:, None] * (N // 2) + feature, clamped * sigmoid * factor, exists)


@triton.jit(do_not_specialize=["capacity"])
def combine_rows(
    Rows, Outputs, Weights, Out, capacity,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = (token * TOP_K + slot).broadcast_to(1)
        row = tl.load(Rows + pair).to(tl.int64)
        values = tl.load(Outputs + row * WIDTH + column, (row >= 0) & (row < capacity) & (column < WIDTH), 0.0)
        weight = 1.0 if Weights is None else tl.load(Weights + pair, row >= 0, 0.0)
        # A pair that found no row must not vanish quietly.
        total += values.to(tl.float32) * tl.where(row < capacity, weight, float("nan"))
    tl.store(Out + token * WIDTH + column, total, column < WIDTH)


@triton.jit
def activation_gradients(
    Ids, Offsets, DHidden, GateUp, Weights, Grad, DownBias, DGateUp, Weighted, DWeights,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, GRAD_WIDTH: tl.constexpr,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
):
    expert, start, stop = _find_tile(Offsets, tl.program_id(0), EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if start >= stop:
        return
    row = (start + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    is_row = row < stop
    pair = tl.load(Ids + row, is_row, 0).to(tl.int64)
    weight = tl.load(Weights + pair, is_row, 0.0)
    d_weight = tl.zeros((BLOCK_M, BLOCK), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        exists = is_row & (column < WIDTH)
        gate = tl.load(GateUp + row * 2 * WIDTH + column, exists, 0.0).to(tl.float32)
        up = tl.load(GateUp + row * 2 * WIDTH + WIDTH + column, exists, 0.0).to(tl.float32)
        d_hidden = tl.load(DHidden + row * WIDTH + column, exists, 0.0).to(tl.float32)
        clamped, sigmoid, factor = _gate_terms(gate, up, ALPHA, LIMIT)
        hidden = clamped * sigmoid * factor
        d_weight += d_hidden * hidden
        d_hidden *= weight
        d_gate = d_hidden * factor * sigmoid * (1 + ALPHA * clamped * (1 - sigmoid))
        d_up = d_hidden * clamped * sigmoid
        if LIMIT is not None:
            d_gate = tl.where(gate > LIMIT, 0.0, d_gate)
            d_up = tl.where(tl.abs(up) > LIMIT, 0.0, d_up)
        tl.store(DGateUp + row * 2 * WIDTH + column, d_gate, exists)
        tl.store(DGateUp + row * 2 * WIDTH + WIDTH + column, d_up, exists)
        tl.store(Weighted + row * WIDTH + column, hidden * weight, exists)
    if DownBias is not None:
        for first in range(0, GRAD_WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            grad = tl.load(Grad + pair // TOP_K * GRAD_WIDTH + column, is_row & (column < GRAD_WIDTH), 0.0)
            bias = tl.load(DownBias + expert * GRAD_WIDTH + column, column < GRAD_WIDTH, 0.0)
            d_weight += grad.to(tl.float32) * bias.to(tl.float32)
    tl.store(DWeights + pair, tl.sum(d_weight, 1, keep_dims=True), is_row)


@triton.jit
def _load_rows(
    Values, Ids, row, stop, column, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr,
    BY_TOKEN: tl.constexpr,
):
    """`row` and `column` broadcast to the tile, either way round. Rows from `stop` on are zero."""
    source = tl.load(Ids + row, row < stop, 0) // TOP_K if BY_TOKEN else row
    is_column = _below(column, WIDTH, WIDTH % BLOCK == 0)
    return tl.load(Values + source.to(tl.int64) * WIDTH + column, (row < stop) & is_column, 0.0)


@triton.jit
def _add_tile(Total, m, first_n, tile, M: tl.constexpr, N: tl.constexpr):
    n = first_n + tl.arange(0, tile.shape[1])[None, :]
    pointers, exists = Total + m.to(tl.int64) * N + n, (m < M) & (n < N)
    tl.store(pointers, tl.load(pointers, exists) + tile, exists)


@triton.jit
def sum_outer_products(
    Ids, Offsets, Left, Right, Total,
    TOP_K: tl.constexpr, M: tl.constexpr, N: tl.constexpr, LEFT_BY_TOKEN: tl.constexpr, RIGHT_BY_TOKEN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):
    """Adds to one tile of one expert's `[M, N]` part of `Total`, with a sum over all of that expert's rows."""
    expert = tl.program_id(1).to(tl.int64)
    start = tl.load(Offsets + expert)
    stop = tl.load(Offsets + expert + 1)
    if start >= stop:
        return
    tile_m, tile_n = _place_tile((N + BLOCK_N - 1) // BLOCK_N)
    m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, stop, BLOCK_K):
        row = first + tl.arange(0, BLOCK_K)
        left = _load_rows(Left, Ids, row[None, :], stop, m, M, BLOCK_M, TOP_K, LEFT_BY_TOKEN)
        right = _load_rows(Right, Ids, row[:, None], stop, n, N, BLOCK_N, TOP_K, RIGHT_BY_TOKEN)
        total = tl.dot(left, right, total, input_precision="ieee")
    # The old values of a whole tile would not fit in the registers beside the new ones.
    first_half, second_half = total.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
    _add_tile(Total + expert * M * N, m, tile_n * BLOCK_N, first_half, M, N)
    _add_tile(Total + expert * M * N, m, tile_n * BLOCK_N + BLOCK_N // 2, second_half, M, N)


@triton.jit
def sum_rows(
    Ids, Offsets, Values, Weights, Total,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
):
    expert = tl.program_id(1).to(tl.int64)
    stop = tl.load(Offsets + expert + 1)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK_M, BLOCK), tl.float32)
    for first in range(tl.load(Offsets + expert), stop, BLOCK_M):
        row = first + tl.arange(0, BLOCK_M)[:, None]
        values = _load_rows(Values, Ids, row, stop, column[None, :], WIDTH, BLOCK, TOP_K, Weights is not None)
        values = values.to(tl.float32)
        if Weights is not None:
            values *= tl.load(Weights + tl.load(Ids + row, row < stop, 0), row < stop, 0.0)
        total += values
    pointers = Total + expert * WIDTH + column
    tl.store(pointers, tl.load(pointers, column < WIDTH) + tl.sum(total, 0), column < WIDTH)
# fmt: on
