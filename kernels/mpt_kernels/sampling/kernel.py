"""One rank's draw, in Triton: a pass over the logits, then one program per row. `reference.py` defines the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpt_kernels import vocabulary
from mpt_kernels.operands import ceil_div, power_of_two
from mpt_kernels.sampling import noise, reference

BLOCK = tl.constexpr(reference.BLOCK)
BLOCKS_PER_PROGRAM = tl.constexpr(16)
LOG2_E = tl.constexpr(vocabulary.LOG2_E)
NO_LOGIT = tl.constexpr(vocabulary.NO_LOGIT)
INCREMENT = tl.constexpr(noise.INCREMENT)
FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)


def draw(logits: Tensor, seeds: Tensor, positions: Tensor, temperature: Tensor, shard: vocabulary.VocabShard) -> Tensor:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    seeds, positions, temperature = seeds.contiguous(), positions.contiguous(), temperature.contiguous()
    rows, blocks = len(logits), ceil_div(shard.width, reference.BLOCK)
    sums = logits.new_empty(rows, 3, blocks)
    out = logits.new_empty(5, rows, dtype=torch.float64)
    shared = (logits, logits.stride(0), temperature, sums, shard.real)
    lanes = power_of_two(blocks)
    with torch.cuda.device_of(logits):
        _block_sums[(rows, ceil_div(blocks, BLOCKS_PER_PROGRAM.value))](*shared, shard.width, blocks)
        _draw[(rows,)](*shared, seeds, positions, out, shard.first, shard.vocab_size, blocks, lanes, num_warps=8)
    return out


@triton.jit(do_not_specialize=["real"], do_not_specialize_on_alignment=["temperature"])
def _block_sums(logits, stride, temperature, sums, real, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)
    column = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    # Masking the load by `real`, which can be odd, would forbid wide loads.
    x = tl.load(logits + row * stride + column, column < WIDTH, other=0.0)
    x = tl.where(column < real, x, -float("inf"))
    top = tl.max(x, 1)
    scale = _inverse(tl.load(temperature + row)) * LOG2_E
    z = (x - tl.maximum(top, NO_LOGIT)[:, None]) * scale
    weights = tl.exp2(z)
    own_sums = sums + row * 3 * BLOCKS + block
    tl.store(own_sums, top, block < BLOCKS)
    tl.store(own_sums + BLOCKS, tl.sum(weights, 1), block < BLOCKS)
    tl.store(own_sums + 2 * BLOCKS, tl.sum(weights * tl.maximum(z, NO_LOGIT), 1), block < BLOCKS)


@triton.jit(
    do_not_specialize=["real", "first", "vocab_size"],
    do_not_specialize_on_alignment=["temperature", "seeds", "positions"],
)
def _draw(
    logits,
    stride,
    temperature,
    sums,
    real,
    seeds,
    positions,
    out,
    first,
    vocab_size,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    row_temperature = tl.load(temperature + row)
    greedy, scale = row_temperature <= 0, _inverse(row_temperature).to(tl.float64)
    key = _mix(_mix(tl.load(seeds + row) + INCREMENT) + tl.load(positions + row).to(tl.int64) * INCREMENT)

    blocks = tl.arange(0, LANES)
    own_sums = sums + row * 3 * BLOCKS + blocks
    tops = tl.load(own_sums, blocks < BLOCKS, other=-float("inf")).to(tl.float64)
    masses = tl.load(own_sums + BLOCKS, blocks < BLOCKS, other=0.0).to(tl.float64)
    moments = tl.load(own_sums + 2 * BLOCKS, blocks < BLOCKS, other=0.0)
    log_masses = tops * scale + tl.log(masses)
    peak = tl.max(log_masses)
    peak = tl.where(peak == -float("inf"), 0.0, peak)
    log_mass = peak + tl.log(tl.sum(tl.exp(log_masses - peak)))
    # fp32 is enough for a metric, and many GPUs are slow in fp64.
    top_logprobs = (tops * scale - log_mass).to(tl.float32)
    by_block = tl.exp(top_logprobs) * (masses.to(tl.float32) * top_logprobs + moments / LOG2_E)
    entropy = -tl.sum(tl.where(masses > 0, by_block, 0.0))
    scores = tl.where(greedy, tops, log_masses + _gumbel(key, 2 * (first // BLOCK + blocks)))
    score, block = _best(scores)

    lanes = tl.arange(0, BLOCK)
    columns = block * BLOCK + lanes
    log_weights = tl.load(logits + row * stride + columns, columns < real, other=-float("inf")).to(tl.float64) * scale
    _, winner = _best(tl.where(greedy, log_weights, log_weights + _gumbel(key, 2 * (first + columns) + 1)))
    token = tl.minimum(first + block * BLOCK + winner, vocab_size - 1)

    rows = tl.num_programs(0)
    tl.store(out + row, score)
    tl.store(out + rows + row, token.to(tl.float64))
    tl.store(out + 2 * rows + row, tl.sum(tl.where(lanes == winner, log_weights, 0.0)))
    tl.store(out + 3 * rows + row, log_mass)
    tl.store(out + 4 * rows + row, entropy.to(tl.float64))


@triton.jit
def _best(scores):
    # NaN has no order, so threads could disagree on the winner. Let it win, as it does in torch.
    return tl.max(tl.where(scores == scores, scores, float("inf")), 0, return_indices=True)


@triton.jit
def _inverse(temperature):
    return tl.div_rn(1.0, tl.where(temperature <= 0, 1.0, temperature))


@triton.jit
def _gumbel(key, counters):
    bits = _shift_right(_mix(key + (counters.to(tl.int64) + 1) * INCREMENT), 12)
    return -tl.log(-tl.log((bits.to(tl.float64) + 0.5) * 2.0**-52))


@triton.jit
def _mix(bits):
    bits = (bits ^ _shift_right(bits, 30)) * FIRST_MULTIPLIER
    bits = (bits ^ _shift_right(bits, 27)) * SECOND_MULTIPLIER
    return bits ^ _shift_right(bits, 31)


@triton.jit
def _shift_right(bits, COUNT: tl.constexpr):
    return (bits.to(tl.uint64) >> COUNT).to(tl.int64)
