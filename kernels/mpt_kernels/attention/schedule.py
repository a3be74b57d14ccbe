"""Which tiles each Triton program visits, worked out on the host."""

from dataclasses import dataclass

import numpy as np
import torch

from mpt_kernels.attention.plan import AttentionPlan


@dataclass(frozen=True)
class Schedule:
    """A program owns one tile, of queries or of keys, and walks over runs of consecutive tiles of the other kind.

    In a full run, every query sees every key. The other runs are edge runs, and only they need a mask. A tile that is
    masked entirely is in no run.
    """

    programs: torch.Tensor
    """`[tiles, 4]`, busiest first: the tile's first row, its first full run, its first edge run, and its runs' end."""
    runs: torch.Tensor
    """`[runs, 2]`: the first row and the end row."""
    longest: int
    """The number of tiles that the busiest program visits."""
    total: int
    """The number of tiles that all programs visit together."""


def schedule_by_query(plan: AttentionPlan, block_q: int, block_k: int, window: int | None) -> Schedule:
    query_tile, key_tile, edge = _tile_pairs(plan, block_q, block_k, window)
    return _gather_runs(plan, query_tile, key_tile, edge, block_q, block_k)


def schedule_by_key(plan: AttentionPlan, block_q: int, block_k: int, window: int | None) -> Schedule:
    query_tile, key_tile, edge = _tile_pairs(plan, block_q, block_k, window)
    return _gather_runs(plan, key_tile, query_tile, edge, block_k, block_q)


def _tile_pairs(
    plan: AttentionPlan, block_q: int, block_k: int, window: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of a query tile and a key tile that are not masked entirely, and whether each pair needs a mask.

    A pair with an incomplete last tile always needs one.
    """
    key_start = np.arange(0, plan.num_keys, block_k)
    # The indices below count rows of q. Queries from a key tile's start up to its furthest `end` may see some of its
    # keys. Queries after the tile and before its nearest `end` see all of them.
    start = key_start - plan.first_query
    nearest_end, furthest_end = _tile_range(plan.end - plan.first_query, block_k)
    first = np.maximum(start, 0) // block_q
    counts = np.maximum(-(-furthest_end // block_q) - first, 0)
    key_tile = np.repeat(np.arange(len(key_start)), counts)
    query_tile = np.arange(len(key_tile)) - (np.cumsum(counts) - counts - first)[key_tile]
    row = query_tile * block_q
    edge = (row < (start + block_k)[key_tile]) | (row + block_q > nearest_end[key_tile])
    if window is None:
        return query_tile, key_tile, edge
    query_low, query_high = _tile_range(plan.positions[plan.first_query :], block_q)
    key_low, key_high = _tile_range(plan.positions, block_k)
    edge |= query_high[query_tile] - key_low[key_tile] >= window
    near = query_low[query_tile] - key_high[key_tile] < window
    return query_tile[near], key_tile[near], edge[near]


def _tile_range(values: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    starts = np.arange(0, len(values), block)
    return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)


def _gather_runs(
    plan: AttentionPlan, owner: np.ndarray, visited: np.ndarray, edge: np.ndarray, owner_block: int, visited_block: int
) -> Schedule:
    """Groups the pairs by the tile that owns them, and merges consecutive visited tiles into runs."""
    work = np.bincount(owner)  # This covers every tile, since each token sees itself.
    # List 2t holds tile t's full runs and list 2t + 1 its edge runs. numpy sorts narrow integers in linear time.
    lists = (2 * owner + edge).astype(np.min_scalar_type(2 * len(work)))
    order = np.argsort(lists, kind="stable")
    lists, visited = lists[order], visited[order]
    breaks = (np.diff(lists) != 0) | (np.diff(visited) != 1)
    opens = np.append(True, breaks)
    closes = np.append(breaks, True)
    runs = np.stack([visited[opens], visited[closes] + 1], axis=1) * visited_block
    tiles = np.argsort(-work, kind="stable")
    bounds = np.searchsorted(lists[opens], 2 * tiles[:, None] + np.arange(3))
    programs = np.column_stack([tiles * owner_block, bounds])
    return Schedule(
        plan.upload(programs.astype(np.int32)), plan.upload(runs.astype(np.int32)), int(work.max()), len(owner)
    )
