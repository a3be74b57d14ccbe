"""Triton kernels for attention: the forward pass, the query gradient, and the key and value gradients.

Every element of a result is written by one program, in a fixed order, so all passes repeat bit for bit. The price is
that both backward kernels compute the scores. Softmax is in base 2. `slopes`, `window` and `sinks` are None when
unused. Arguments that follow the batch are not specialised, so that new lengths reuse the compiled kernels.

A "head" here is one head of a [rows, heads, D] tensor: (address of its first row, row stride, number of rows).
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _address(
    head: tl.tuple, start: tl.tensor, ROWS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, EDGE: tl.constexpr
) -> tl.tuple:
    """Pointers to a tile, and which of them exist. Only an edge tile can run past the last row."""
    base, row_stride, num_rows = head
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    exists = tl.full((ROWS, BLOCK_D), True, tl.int1)
    if D < BLOCK_D:
        exists &= columns < D
    if EDGE:
        exists &= rows < num_rows - start
    return base + tl.cast(start, tl.int64) * row_stride + (rows * row_stride + columns), exists


@triton.jit
def _load(
    head: tl.tuple, start: tl.tensor, ROWS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    pointers, exists = _address(head, start, ROWS, D, BLOCK_D, EDGE)
    return tl.load(pointers, exists, other=0.0)


@triton.jit
def _store(head: tl.tuple, start: tl.tensor, tile: tl.tensor, D: tl.constexpr) -> None:
    pointers, exists = _address(head, start, tile.shape[0], D, tile.shape[1], True)
    tl.store(pointers, tile, exists)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _bias_and_mask(
    products: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    layout: tl.tuple,
    slope: tl.tensor,
    window: tl.tensor,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """Apply ALiBi and the mask to unscaled scores. `queries` and `keys` are token indices that broadcast to them."""
    end, positions, num_keys = layout
    if slope is not None or (EDGE and window is not None):
        query_position = tl.load(positions + queries, queries < num_keys, other=0)
        key_position = tl.load(positions + keys, keys < num_keys, other=0)
    if slope is not None:
        # Converted before they broadcast, which is far fewer conversions, and exact up to 2 ** 24.
        products -= slope * (query_position.to(tl.float32) - key_position.to(tl.float32))
    if EDGE:
        visible = (keys <= queries) & (queries < tl.load(end + keys, keys < num_keys, other=0))
        if window is not None:
            visible &= query_position - window < key_position
        products = tl.where(visible, products, float("-inf"))
    return products


@triton.jit
def _run(runs: tl.tensor, index: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    return tl.multiple_of(tl.load(runs + 2 * index), BLOCK), tl.load(runs + 2 * index + 1)


@triton.jit(do_not_specialize=["window", "num_keys", "first_query"])
def attention_forward(
    q: tl.tensor, q_row: tl.tensor, q_head: tl.tensor,
    k: tl.tensor, k_row: tl.tensor, k_head: tl.tensor,
    v: tl.tensor, v_row: tl.tensor, v_head: tl.tensor,
    out: tl.tensor, lse: tl.tensor, lse_head: tl.tensor, sinks: tl.tensor,
    programs: tl.tensor, runs: tl.tensor, end: tl.tensor, positions: tl.tensor, slopes: tl.tensor,
    window: tl.tensor, scale: tl.tensor, num_keys: tl.tensor, first_query: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    program = programs + 4 * (tl.program_id(0) // HEADS)
    start = tl.multiple_of(tl.load(program), BLOCK_Q)
    rows = start + tl.arange(0, BLOCK_Q)
    num_queries = num_keys - first_query
    key_head = (k + head // GROUP * k_head, k_row, num_keys)
    value_head = (v + head // GROUP * v_head, v_row, num_keys)
    layout = (end, positions, num_keys)
    slope = None if slopes is None else tl.load(slopes + head) / scale
    queries = _load((q + head * q_head, q_row, num_queries), start, BLOCK_Q, D, BLOCK_D, True)

    peak = tl.full((BLOCK_Q,), -1e30, tl.float32)  # Finite, so that a row which sees nothing in a tile makes no NaN.
    mass = tl.zeros((BLOCK_Q,), tl.float32)
    if sinks is not None:  # A sink is each row's first key. The backward kernels see it only through `lse`.
        peak = tl.maximum(peak, tl.load(sinks + head).to(tl.float32) * LOG2_E)
        mass += 1.0
    total = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for EDGE in tl.static_range(2):
        for run in range(tl.load(program + 1 + EDGE), tl.load(program + 2 + EDGE)):
            run_start, run_stop = _run(runs, run, BLOCK_K)
            for key_start in range(run_start, run_stop, BLOCK_K):
                columns = key_start + tl.arange(0, BLOCK_K)
                scores = _dot(queries, tl.trans(_load(key_head, key_start, BLOCK_K, D, BLOCK_D, EDGE)))
                scores = _bias_and_mask(
                    scores, first_query + rows[:, None], columns[None, :], layout, slope, window, EDGE
                )
                new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
                weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
                decay = tl.exp2(peak - new_peak)
                peak = new_peak
                mass = mass * decay + tl.sum(weights, 1)
                total = _dot(weights, _load(value_head, key_start, BLOCK_K, D, BLOCK_D, EDGE), total * decay[:, None])

    mass = tl.where(rows < num_queries, mass, 1.0)
    _store((out + head * D, HEADS * D, num_queries), start, total * (1 / mass)[:, None], D)
    tl.store(lse + head * lse_head + rows, peak + tl.log2(mass), rows < num_queries)


@triton.jit(do_not_specialize=["window", "num_keys"])
def attention_backward_queries(
    q: tl.tensor, q_row: tl.tensor, q_head: tl.tensor,
    k: tl.tensor, k_row: tl.tensor, k_head: tl.tensor,
    v: tl.tensor, v_row: tl.tensor, v_head: tl.tensor,
    out: tl.tensor, grad_out: tl.tensor, grad_q: tl.tensor, delta: tl.tensor, lse: tl.tensor, lse_head: tl.tensor,
    programs: tl.tensor, runs: tl.tensor, end: tl.tensor, positions: tl.tensor, slopes: tl.tensor,
    window: tl.tensor, scale: tl.tensor, num_keys: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `delta`, each row's out . grad_out, for the kernel that follows."""
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    program = programs + 4 * (tl.program_id(0) // HEADS)
    start = tl.multiple_of(tl.load(program), BLOCK_Q)
    rows = start + tl.arange(0, BLOCK_Q)
    key_head = (k + head // GROUP * k_head, k_row, num_keys)
    value_head = (v + head // GROUP * v_head, v_row, num_keys)
    layout = (end, positions, num_keys)
    slope = None if slopes is None else tl.load(slopes + head) / scale
    queries = _load((q + head * q_head, q_row, num_keys), start, BLOCK_Q, D, BLOCK_D, True)
    grad = _load((grad_out + head * D, HEADS * D, num_keys), start, BLOCK_Q, D, BLOCK_D, True)
    outputs = _load((out + head * D, HEADS * D, num_keys), start, BLOCK_Q, D, BLOCK_D, True)
    row_delta = tl.sum(outputs.to(tl.float32) * grad.to(tl.float32), 1)
    tl.store(delta + head * lse_head + rows, row_delta)
    row_lse = tl.load(lse + head * lse_head + rows)

    total = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for EDGE in tl.static_range(2):
        for run in range(tl.load(program + 1 + EDGE), tl.load(program + 2 + EDGE)):
            run_start, run_stop = _run(runs, run, BLOCK_K)
            for key_start in range(run_start, run_stop, BLOCK_K):
                columns = key_start + tl.arange(0, BLOCK_K)
                keys = _load(key_head, key_start, BLOCK_K, D, BLOCK_D, EDGE)
                scores = _dot(queries, tl.trans(keys))
                scores = _bias_and_mask(scores, rows[:, None], columns[None, :], layout, slope, window, EDGE)
                weights = tl.exp2(scores * (scale * LOG2_E) - row_lse[:, None])
                grad_weights = _dot(grad, tl.trans(_load(value_head, key_start, BLOCK_K, D, BLOCK_D, EDGE)))
                total = _dot(weights * (grad_weights - row_delta[:, None]), keys, total)

    _store((grad_q + head * D, HEADS * D, num_keys), start, total * scale, D)


@triton.jit(do_not_specialize=["window", "num_keys", "heads_per_program"])
def attention_backward_keys(
    q: tl.tensor, q_row: tl.tensor, q_head: tl.tensor,
    k: tl.tensor, k_row: tl.tensor, k_head: tl.tensor,
    v: tl.tensor, v_row: tl.tensor, v_head: tl.tensor,
    grad_out: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, delta: tl.tensor, lse: tl.tensor, lse_head: tl.tensor,
    programs: tl.tensor, runs: tl.tensor, end: tl.tensor, positions: tl.tensor, slopes: tl.tensor,
    window: tl.tensor, scale: tl.tensor, num_keys: tl.tensor, heads_per_program: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Sums over `heads_per_program` query heads: `grad_k` and `grad_v` are [Tk, HEADS / heads_per_program, D].

    Scores are [keys, queries] here, which keeps them in registers as the left operand of the next matmul.
    """
    parts = HEADS // heads_per_program
    part = tl.program_id(0) % parts
    program = programs + 4 * (tl.program_id(0) // parts)
    start = tl.multiple_of(tl.load(program), BLOCK_K)
    columns = start + tl.arange(0, BLOCK_K)
    first_head = part * heads_per_program
    kv_head = (first_head // GROUP).to(tl.int64)
    layout = (end, positions, num_keys)
    keys = _load((k + kv_head * k_head, k_row, num_keys), start, BLOCK_K, D, BLOCK_D, True)
    values = _load((v + kv_head * v_head, v_row, num_keys), start, BLOCK_K, D, BLOCK_D, True)

    key_total = tl.zeros((BLOCK_K, BLOCK_D), tl.float32)
    value_total = tl.zeros((BLOCK_K, BLOCK_D), tl.float32)
    for EDGE in tl.static_range(2):
        first_run = tl.load(program + 1 + EDGE)
        for step in range((tl.load(program + 2 + EDGE) - first_run) * heads_per_program):
            head = (first_head + step % heads_per_program).to(tl.int64)
            slope = None if slopes is None else tl.load(slopes + head) / scale
            run_start, run_stop = _run(runs, first_run + step // heads_per_program, BLOCK_Q)
            for row_start in range(run_start, run_stop, BLOCK_Q):
                rows = row_start + tl.arange(0, BLOCK_Q)
                queries = _load((q + head * q_head, q_row, num_keys), row_start, BLOCK_Q, D, BLOCK_D, EDGE)
                grad = _load((grad_out + head * D, HEADS * D, num_keys), row_start, BLOCK_Q, D, BLOCK_D, EDGE)
                scores = _dot(keys, tl.trans(queries))
                scores = _bias_and_mask(scores, rows[None, :], columns[:, None], layout, slope, window, EDGE)
                weights = tl.exp2(scores * (scale * LOG2_E) - tl.load(lse + head * lse_head + rows)[None, :])
                value_total = _dot(weights, grad, value_total)
                grad_weights = _dot(values, tl.trans(grad)) - tl.load(delta + head * lse_head + rows)[None, :]
                key_total = _dot(weights * grad_weights, queries, key_total)

    _store((grad_k + part * D, parts * D, num_keys), start, key_total * scale, D)
    _store((grad_v + part * D, parts * D, num_keys), start, value_total, D)
