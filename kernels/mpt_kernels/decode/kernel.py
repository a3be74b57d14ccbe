"""Decode attention in Triton: one launch attends to parts of each context, and a second merges them.

Every row brings the same number of programs for its prompt and for its own tokens, so the grid depends on shapes alone.
A tile's rows pool their prompt programs: each takes one part of the prompt, for all the tile's queries at once. How
many parts there are, and where they fall, is worked out on the device.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpt_kernels.decode.tables import SHORT_STACK, TALL_STACK, PageTables
from mpt_kernels.movable import Stored, launch_argument, tensor_of
from mpt_kernels.movable.kernel import locate
from mpt_kernels.operands import ceil_div, power_of_two, unit_stride
from mpt_kernels.overlap import await_previous, early_launch

# This gives a large GPU about two programs per multiprocessor.
TARGET_PROGRAMS = 256
# A prompt is cut into at most this many parts, and so are a row's own tokens.
MAX_PARTS = 32
MIN_PART_TOKENS = 128
# A shared prompt is cut into parts shorter than this, if its rows bring enough programs.
LONG_PART_TOKENS = tl.constexpr(1024)
MERGED_HEADS, MERGED_PARTS = 2, 8
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _dot(a, b, acc, WIDEN: tl.constexpr):
    if WIDEN:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="ieee")  # no TF32 for fp32; 16-bit inputs ignore this


# fmt: off
@triton.jit
def _attend_block(
    Q, K, V, Slopes, OwnLens, Partial, LogSums, pages, q_row_stride, q_head_stride, scale, window,
    first_row, first_query, queries, kv_head, part, max_parts, start, end, own_start,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, WIDEN: tl.constexpr,
):
    """Attend BLOCK_M of a tile's stacked queries to the tokens of `pages` from `start` to `end`."""
    stacked = first_query + tl.arange(0, BLOCK_M)
    live = stacked < queries
    row = first_row + stacked // GROUP
    head = kv_head * GROUP + stacked % GROUP
    dim = tl.arange(0, BLOCK_D)[None, :]
    in_head = dim < HEAD_DIM
    q_start = row * q_row_stride + head.to(tl.int64) * q_head_stride
    q = tl.load(Q + q_start[:, None] + dim, live[:, None] & in_head, 0.0)
    position = own_start + tl.load(OwnLens + row, live, 1) - 1
    if Slopes is not None:
        slope = tl.load(Slopes + head) * LOG2_E

    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for block_start in range(start, end, BLOCK_N):
        token = block_start + tl.arange(0, BLOCK_N)
        present = token < end
        slot = tl.load(pages + token // PAGE_SIZE, present, 0).to(tl.int64) * PAGE_SIZE + token % PAGE_SIZE
        offsets = ((slot * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dim
        k = tl.load(K + offsets, present[:, None] & in_head, 0.0)
        v = tl.load(V + offsets, present[:, None] & in_head, 0.0)
        scores = _dot(q, tl.trans(k), None, WIDEN) * (scale * LOG2_E)
        distance = position[:, None] - token[None, :]
        visible = present[None, :]
        if Slopes is not None:
            scores -= slope[:, None] * distance
        if window is not None:
            visible = visible & (distance < window)
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # a window may have hidden every key so far
        weights = tl.exp2(scores - shift[:, None])
        decay = tl.exp2(peak - shift)
        total = total * decay + tl.sum(weights, 1)
        acc = _dot(weights.to(v.dtype), v, acc * decay[:, None], WIDEN)
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    index = (row * (KV_HEADS * GROUP) + head) * max_parts + part
    tl.store(LogSums + index, peak + tl.log2(total), live)
    tl.store(Partial + index[:, None] * HEAD_DIM + dim, acc * (1 / total)[:, None], live[:, None] & in_head)


@triton.jit
def _cut(length, most_parts, window, BLOCK_N: tl.constexpr, MIN_PART: tl.constexpr):
    """The first token that a window may leave visible, the tokens in a part, and the number of parts."""
    first = 0
    if window is not None:
        first = tl.maximum(length - window, 0)
    size = tl.maximum(tl.cdiv(length - first, most_parts * BLOCK_N) * BLOCK_N, MIN_PART)
    return first, size, tl.cdiv(length - first, size)


@triton.jit(do_not_specialize=[
    "PromptPages", "PromptLens", "OwnPages", "OwnLens", "TileRows", "Slopes",
    "prompt_stride", "own_stride", "max_parts", "target", "window",
])
def attend_parts(
    Q, K, V, Slopes, PromptPages, PromptLens, OwnPages, OwnLens, TileRows, Partial, LogSums, PartCounts,
    q_row_stride, q_head_stride, prompt_stride, own_stride, max_parts, target, scale, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    FEW: tl.constexpr, MANY: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_TILE: tl.constexpr,
    MIN_PART: tl.constexpr, WIDEN: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    K, V = locate(K, Q.dtype.element_ty), locate(V, Q.dtype.element_ty)
    # Neighbouring programs read neighbouring heads of the same tokens.
    row = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    prompt_len, own_len = tl.load(PromptLens + row), tl.load(OwnLens + row)

    rows_back = tl.arange(0, BLOCK_TILE)
    tile_heights = tl.load(TileRows + row - rows_back, rows_back <= row, 0)
    covers = tile_heights > rows_back  # true for the first row of this row's tile alone
    place, height = tl.sum(tl.where(covers, rows_back, 0)), tl.sum(tl.where(covers, tile_heights, 0))
    # No more parts than fill the GPU: each one writes a result for every query of the tile.
    wanted = tl.maximum(tl.cdiv(height * target, tl.num_programs(0)), tl.cdiv(prompt_len, LONG_PART_TOKENS))
    pooled = tl.maximum(tl.minimum(wanted, tl.minimum(height * splits, max_parts - splits)), 1)
    first, size, prompt_parts = _cut(prompt_len, pooled, window, BLOCK_N, MIN_PART)

    first_query = tl.program_id(2) // 2 * MANY
    if tl.program_id(2) % 2 == 0:
        row -= place
        split += place * splits
        pages, length, queries = PromptPages + row * prompt_stride, prompt_len, height * GROUP
        part, own_start = split, prompt_len
    else:
        first, size, own_parts = _cut(own_len, splits, window, BLOCK_N, MIN_PART)
        tl.store(PartCounts + row, prompt_parts + own_parts, kv_head + split + first_query == 0)
        pages, length, queries = OwnPages + row * own_stride, own_len, tl.full([], GROUP, tl.int32)
        part, own_start = prompt_parts + split, tl.full([], 0, tl.int32)
    start = first + split * size
    end = tl.minimum(start + size, length)
    if start >= end or first_query >= queries:
        return

    # A lone row would leave most of a tall block idle, and its arithmetic would hold up the loads.
    if queries - first_query > FEW:
        _attend_block(
            Q, K, V, Slopes, OwnLens, Partial, LogSums, pages, q_row_stride, q_head_stride, scale, window,
            row, first_query, queries, kv_head, part, max_parts, start, end, own_start,
            KV_HEADS, GROUP, HEAD_DIM, PAGE_SIZE, MANY, BLOCK_N, BLOCK_D, WIDEN,
        )
    else:
        _attend_block(
            Q, K, V, Slopes, OwnLens, Partial, LogSums, pages, q_row_stride, q_head_stride, scale, window,
            row, first_query, queries, kv_head, part, max_parts, start, end, own_start,
            KV_HEADS, GROUP, HEAD_DIM, PAGE_SIZE, FEW, BLOCK_N, BLOCK_D, WIDEN,
        )


@triton.jit(do_not_specialize=["max_parts"])
def merge_parts(
    Partial, LogSums, PartCounts, Sinks, Out, max_parts, QUERY_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_PARTS: tl.constexpr, EARLY: tl.constexpr,
):
    await_previous(EARLY)
    row = tl.program_id(0).to(tl.int64)
    # Heads past the last repeat it, and store the same values again.
    head = tl.minimum(tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), QUERY_HEADS - 1)
    query, dim = (row * QUERY_HEADS + head)[:, None, None], tl.arange(0, BLOCK_D)[None, None, :]
    parts = tl.load(PartCounts + row)

    peak = tl.full([BLOCK_HEADS, 1, 1], -1e30, tl.float32)  # finite, since a window can hide all of a part
    total = tl.zeros([BLOCK_HEADS, 1, 1], tl.float32)
    if Sinks is not None:  # A sink is one more part, whose result is zero.
        peak = tl.maximum(peak, tl.load(Sinks + head).to(tl.float32)[:, None, None] * LOG2_E)
        total += 1.0
    acc = tl.zeros([BLOCK_HEADS, 1, BLOCK_D], tl.float32)
    for first in range(0, parts, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)[None, :, None]
        index = query * max_parts + part
        log_sums = tl.load(LogSums + index, part < parts, float("-inf"))
        results = tl.load(Partial + index * HEAD_DIM + dim, (part < parts) & (dim < HEAD_DIM), 0.0)
        new_peak = tl.maximum(peak, tl.max(log_sums, 1, keep_dims=True))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(log_sums - new_peak)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        acc = acc * decay + tl.sum(weights * results, 1, keep_dims=True)
        peak = new_peak
    tl.store(Out + query * HEAD_DIM + dim, acc / total, dim < HEAD_DIM)
# fmt: on


# This maps (bytes per element, largest padded head size) to (queries per block, keys per block, warps, stages).
# All of them fit 99 KB of shared memory. The 16-bit tiles for heads up to 128 were timed on an H100. The stages are
# divided between the page lookup and the loads after it.
TILES = {
    (2, 64): (TALL_STACK, 64, 4, 3),
    (2, 128): (TALL_STACK, 32, 4, 3),
    (2, 256): (32, 16, 4, 7),
    (4, 64): (32, 32, 4, 5),
    (4, 128): (16, 16, 4, 5),
    (4, 256): (16, 16, 4, 3),
}
# This replaces an entry with a tall stack when the short stack holds all the queries that share a prompt.
SHORT_TILE = (SHORT_STACK, 64, 2, 3)


def attend(
    q: Tensor,
    k_cache: Stored,
    v_cache: Stored,
    tables: PageTables,
    scale: float,
    alibi_slopes: Tensor | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    rows, query_heads, head_dim = q.shape
    _, page_size, kv_heads, _ = tensor_of(k_cache).shape
    block_d = max(16, power_of_two(head_dim))
    if (tile := TILES.get((q.element_size(), max(64, block_d)))) is None:
        raise ValueError(
            f"The decode kernel takes 16 or 32 bits and head sizes up to 256, not {q.dtype} and {head_dim}."
        )
    is_short = tile[0] == TALL_STACK and tables.rows_per_tile * query_heads <= SHORT_STACK * kv_heads
    many, block_n, warps, stages = SHORT_TILE if is_short else tile
    q, prompt_pages, own_pages = unit_stride(q), unit_stride(tables.prompt_pages), unit_stride(tables.own_pages)

    prompt_room, own_room = (
        min(max(1, pages.shape[1] * page_size // MIN_PART_TOKENS), MAX_PARTS) for pages in (prompt_pages, own_pages)
    )
    splits = min(ceil_div(TARGET_PROGRAMS, rows * kv_heads), max(prompt_room, own_room))
    max_parts = min(splits * tables.rows_per_tile, prompt_room) + splits
    partial = q.new_empty(rows, query_heads, max_parts, head_dim, dtype=torch.float32)
    log_sums = q.new_empty(rows, query_heads, max_parts, dtype=torch.float32)
    part_counts = q.new_empty(rows, dtype=torch.int32)
    out = q.new_empty(q.shape)
    query_blocks = ceil_div(min(rows, tables.rows_per_tile) * query_heads // kv_heads, many)
    with torch.cuda.device_of(q):
        attend_parts[rows * kv_heads, splits, 2 * query_blocks](
            q, launch_argument(k_cache), launch_argument(v_cache),
            None if alibi_slopes is None else alibi_slopes.contiguous(),
            prompt_pages, tables.prompt_lens.contiguous(), own_pages, tables.own_lens.contiguous(),
            tables.tile_rows.contiguous(), partial, log_sums, part_counts,
            q.stride(0), q.stride(1), prompt_pages.stride(0), own_pages.stride(0), max_parts, TARGET_PROGRAMS,
            float(scale), window,
            KV_HEADS=kv_heads, GROUP=query_heads // kv_heads, HEAD_DIM=head_dim, PAGE_SIZE=page_size,
            FEW=16, MANY=many, BLOCK_N=block_n, BLOCK_D=block_d,
            BLOCK_TILE=power_of_two(tables.rows_per_tile), MIN_PART=MIN_PART_TOKENS,
            WIDEN=q.dtype == torch.bfloat16 and triton.knobs.runtime.interpret,  # Its bf16 dot is silently wrong.
            num_warps=warps, num_stages=stages, **early_launch(q),
        )  # fmt: skip
        merge_parts[rows, ceil_div(query_heads, MERGED_HEADS)](
            partial, log_sums, part_counts, None if sinks is None else sinks.contiguous(), out, max_parts,
            query_heads, head_dim, block_d, MERGED_HEADS, MERGED_PARTS, num_warps=1, **early_launch(q),
        )  # fmt: skip
    return out
