"""The delta rule's state pass and decode step in Triton. A program holds some columns of one head's state in fp32.

Some Triton releases miscompile a dot whose operand is the transposed result of another dot, on Hopper. So only tiles
that come straight from memory are transposed here.
"""

import triton
import triton.language as tl

from mpt_kernels import recurrence
from mpt_kernels.delta import gates
from mpt_kernels.movable.kernel import locate
from mpt_kernels.overlap import await_previous

CHUNK, NORM_EPS = tl.constexpr(recurrence.CHUNK), tl.constexpr(gates.NORM_EPS)
FIELDS = tl.constexpr(len(recurrence.Segments._fields))


@triton.jit
def _tile(index, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The offsets and the mask of a tile of one of many contiguous matrices. A negative index masks all of it."""
    mask = (row[:, None] < tl.where(index >= 0, ROWS, 0)) & (column[None, :] < COLUMNS)
    return index * (ROWS * COLUMNS) + (row[:, None] * COLUMNS + column[None, :]), mask


@triton.jit
def _load(Matrices, index, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    offsets, mask = _tile(index, row, column, ROWS, COLUMNS)
    return tl.load(Matrices + offsets, mask, 0.0)


@triton.jit
def _store(Matrices, index, row, column, tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    offsets, mask = _tile(index, row, column, ROWS, COLUMNS)
    tl.store(Matrices + offsets, tile, mask)


@triton.jit
def _dot(loaded, computed):
    return tl.dot(loaded, computed.to(loaded.dtype), input_precision="ieee")


# The number of heads is not specialised, so that the check at start-up runs the very code that trains.
# fmt: off
@triton.jit(do_not_specialize=["first_segment", "heads"])
def delta_states_forward(
    Keys, W, U, Decay, States, Corrections, Finals, Segments, first_segment, heads,
    K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):
    segment = first_segment + tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    row, key = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    value = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    Segment = Segments + segment * FIELDS
    first_chunk, stop_chunk, source = tl.load(Segment), tl.load(Segment + 1), tl.load(Segment + 2)
    state = _load(Finals, source * heads + head, key, value, K, V)
    for chunk in range(first_chunk, stop_chunk):
        index = chunk * heads + head
        _store(States, index, key, value, state, K, V)
        u = _load(U, index, row, value, CHUNK, V).to(tl.float32)
        correction = u - _dot(_load(W, index, row, key, CHUNK, K), state)
        _store(Corrections, index, row, value, correction, CHUNK, V)
        keys = _load(Keys, index, row, key, CHUNK, K)
        state = state * tl.load(Decay + index) + _dot(tl.trans(keys), correction)
    _store(Finals, segment * heads + head, key, value, state, K, V)


@triton.jit(do_not_specialize=["first_segment", "heads"])
def delta_states_backward(
    Keys, W, Decay, States, DStates, DCorrections, DU, DEnds, DDecay, DStarts, Segments, first_segment, heads,
    K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):
    """`DEnds` gets the gradient of the state after each chunk, and `DStarts` that of the state before each segment."""
    segment = first_segment + tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    row, key = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    value = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    Segment = Segments + segment * FIELDS
    first_chunk, stop_chunk = tl.load(Segment), tl.load(Segment + 1)
    first_child, stop_child = tl.load(Segment + 3), tl.load(Segment + 4)
    d_state = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    for child in range(first_child, stop_child):
        d_state += _load(DStarts, child * heads + head, key, value, K, V)
    for done in range(stop_chunk - first_chunk):
        index = (stop_chunk - 1 - done) * heads + head
        _store(DEnds, index, key, value, d_state, K, V)
        d_decay = tl.sum(d_state * _load(States, index, key, value, K, V).to(tl.float32))
        tl.store(DDecay + index * tl.num_programs(2) + tl.program_id(2), d_decay)
        du = _load(DCorrections, index, row, value, CHUNK, V).to(tl.float32)
        du += _dot(_load(Keys, index, row, key, CHUNK, K), d_state)
        _store(DU, index, row, value, du, CHUNK, V)
        d_state = d_state * tl.load(Decay + index) + _load(DStates, index, key, value, K, V).to(tl.float32)
        d_state -= _dot(tl.trans(_load(W, index, row, key, CHUNK, K)), du)
    _store(DStarts, segment * heads + head, key, value, d_state, K, V)


@triton.jit
def _load_unit(X, strides, row, head, key, K: tl.constexpr):
    x = tl.load(X + row * strides[0] + head * strides[1] + key, key < K, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + NORM_EPS)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    # Adding 1 would round a small term away, so that one takes the logarithm's series.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit
def delta_step(
    Q, q_strides, Keys, k_strides, Values, v_strides, Decay, decay_stride, Beta, beta_stride, ALog, DtBias,
    States, Slots, Sources, Out, scale, HEADS: tl.constexpr, GROUP: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    States = locate(States, tl.float32)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    key = tl.arange(0, BLOCK_K)
    value = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    slot = tl.load(Slots + row).to(tl.int64)
    source = slot
    if Sources is not None:
        source = tl.where(slot >= 0, tl.load(Sources + row).to(tl.int64), slot)
    state = _load(States, source * HEADS + head, key, value, K, V)
    q = _load_unit(Q, q_strides, row, head // GROUP, key, K) * scale
    k = _load_unit(Keys, k_strides, row, head // GROUP, key, K)
    v = tl.load(Values + row * v_strides[0] + head * v_strides[1] + value, value < V, 0.0).to(tl.float32)
    time = _softplus(tl.load(Decay + row * decay_stride + head).to(tl.float32) + tl.load(DtBias + head).to(tl.float32))
    beta = tl.sigmoid(tl.load(Beta + row * beta_stride + head).to(tl.float32))
    state *= tl.exp(-tl.exp(tl.load(ALog + head).to(tl.float32)) * time)
    correction = beta * (v - tl.sum(k[:, None] * state, 0))
    state += k[:, None] * correction[None, :]
    _store(States, slot * HEADS + head, key, value, state, K, V)
    out = tl.where(slot >= 0, tl.sum(q[:, None] * state, 0), 0.0)
    tl.store(Out + (row * HEADS + head) * V + value, out, value < V)
# fmt: on
