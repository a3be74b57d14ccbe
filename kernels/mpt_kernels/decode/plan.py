"""The twin's plan for a decode step: tiles of like size in padded buckets, with gather indices and masks.

Queries are ordered by tile, then KV head, then row. Without a copy, they can then be viewed as one matrix for each tile
and KV head, against the shared prompt, or as one for each row, against its private tokens.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpt_kernels.decode.tables import PageTables

# Costs are counted in cache elements read.
BUCKET_OVERHEAD = 1 << 17  # what a bucket's torch calls cost: less padding than this is not worth another bucket
BUCKET_LIMIT = 1 << 20  # bounds the gathered copy, which then also stays in the CPU's cache
LENGTH_STEP = 8  # oneDNN generates code for each new shape
MAX_BAG_QUERIES = 4  # up to here, summing values in the cache for each query beats copying them out for a matmul


class Tile(NamedTuple):
    rows: int
    private_len: int  # of its longest row
    shared_len: int
    first_row: int


@dataclass
class Span:
    """Equally long lists of keys, each of which is read by `queries` stacked query heads."""

    lists: int
    queries: int
    length: int
    slots: Tensor  # [lists * length], into a cache viewed as [-1, head_dim]
    bags: Tensor | None  # `slots` repeated for each query, where values are summed in place


@dataclass
class Bucket:
    scores_shape: tuple[int, ...]  # [tiles, kv_heads, rows, group, keys]
    queries: Tensor  # [tiles * kv_heads * rows * group], into q viewed as [-1, head_dim]
    spans: list[Span]  # the private tokens, then the shared prompts if there are any
    distance: Tensor  # [tiles, 1, rows, 1, keys]
    mask: Tensor  # [tiles, 1, rows, 1, keys]: 0 or -inf


class Plan:
    def __init__(self, tables: PageTables, query_heads: int, cache_shape: torch.Size, window: int | None) -> None:
        _, self.page_size, self.kv_heads, head_dim = cache_shape
        self.query_heads, self.window, self.device = query_heads, window, tables.own_lens.device
        self.pages = torch.cat((tables.prompt_pages, tables.own_pages), 1).numpy(force=True)
        self.own_start = tables.prompt_pages.shape[1] * self.page_size
        self.prompt_lens, own_lens = tables.prompt_lens.numpy(force=True), tables.own_lens.numpy(force=True)
        own_room = tables.own_pages.shape[1] * self.page_size
        if self.prompt_lens.max() > self.own_start or own_lens.min() < 1 or own_lens.max() > own_room:
            raise ValueError("Lengths must fit their page tables, and own_lens must be at least 1.")
        self.lens = self.prompt_lens + own_lens

        token_cost = self.kv_heads * head_dim
        tiles = self._tiles(tables.tile_rows.tolist(), token_cost)
        self.buckets = [self._bucket(members) for members in _partition(tiles, token_cost)]
        # Where each query's result is among the buckets' results. Padding repeats rows, and any copy will do.
        queries = torch.cat([bucket.queries for bucket in self.buckets]).numpy(force=True)
        order = np.empty(len(self.lens) * query_heads, dtype=np.int64)
        order[queries] = np.arange(len(queries))
        self.order = self._tensor(order)

    def _tiles(self, tile_rows: list[int], token_cost: int) -> list[Tile]:
        """Prompts count as their rows' private tokens, unless sharing saves more than its extra calls cost."""
        prompt_lens, lens = self.prompt_lens.tolist(), self.lens.tolist()
        spans = [(first, rows) for first, rows in enumerate(tile_rows) if rows]
        if [first + rows for first, rows in spans] != [first for first, _ in spans[1:]] + [len(lens)] or spans[0][0]:
            raise ValueError("tile_rows must cover each row once: build it with group_tiles.")
        share = sum((rows - 1) * prompt_lens[first] for first, rows in spans) * token_cost > BUCKET_OVERHEAD
        tiles = []
        for first, rows in spans:
            if share and rows > 1 and (shared := prompt_lens[first]):
                tiles.append(Tile(rows, max(lens[first : first + rows]) - shared, shared, first))
            else:
                tiles += [Tile(1, lens[row], 0, row) for row in range(first, first + rows)]
        return tiles

    def _bucket(self, tiles: list[Tile]) -> Bucket:
        # Arrays here broadcast as [tiles, kv_heads, rows, keys].
        counts, private_lens, shared_lens, first_rows = np.array(tiles).T[:, :, None, None, None]
        height, group = int(counts.max()), self.query_heads // self.kv_heads
        rows = first_rows + np.minimum(np.arange(height)[:, None], counts - 1)
        last = self.lens[rows] - 1

        positions = shared_lens + _padded_range(private_lens.max())
        distance = last - positions
        spans = [self._span(rows, np.minimum(positions, last), group)]
        if shared_lens.any():
            positions = _padded_range(shared_lens.max())
            spans.append(self._span(first_rows, np.minimum(positions, shared_lens - 1), height * group))
            distance = np.concatenate((distance, np.where(positions < shared_lens, last - positions, -1)), -1)
        visible = distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)
        mask = np.where(visible, np.float32(0), np.float32(-np.inf))
        queries = rows * self.query_heads + np.arange(self.query_heads).reshape(self.kv_heads, 1, group)
        return Bucket(
            (len(tiles), self.kv_heads, height, group, -1),
            self._tensor(queries.ravel()),
            spans,
            self._tensor(distance[..., None, :]),
            self._tensor(mask[..., None, :]),
        )

    def _span(self, rows: np.ndarray, positions: np.ndarray, queries: int) -> Span:
        prompt_lens = self.prompt_lens[rows]
        columns = np.where(positions < prompt_lens, positions, positions + (self.own_start - prompt_lens))
        page, offset = columns // self.page_size, columns & (self.page_size - 1)
        tokens = self.pages[rows, page].astype(np.int64) * self.page_size + offset
        slots = (tokens * self.kv_heads + np.arange(self.kv_heads)[:, None, None]).reshape(-1, positions.shape[-1])
        bags = None
        if queries <= MAX_BAG_QUERIES:
            bags = self._tensor(slots if queries == 1 else slots.repeat(queries, 0))
        return Span(len(slots), queries, slots.shape[1], self._tensor(slots.ravel()), bags)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _padded_range(length: int) -> np.ndarray:
    return np.arange(length + -length % LENGTH_STEP)


def _partition(tiles: list[Tile], token_cost: int) -> list[list[Tile]]:
    """Going from large tiles to small, fill a bucket until it holds too much padding or is full."""
    buckets: list[list[Tile]] = []
    height = private_len = shared_len = useful = 0
    for tile in sorted(tiles, reverse=True):
        tokens = tile.rows * tile.private_len + tile.shared_len
        private_len, shared_len = max(private_len, tile.private_len), max(shared_len, tile.shared_len)
        useful += tokens
        if buckets and (tile.rows == 1) == (height == 1):
            padded = (len(buckets[-1]) + 1) * (height * private_len + shared_len)
            if (padded - useful) * token_cost <= BUCKET_OVERHEAD and padded * token_cost <= BUCKET_LIMIT:
                buckets[-1].append(tile)
                continue
        buckets.append([tile])
        height, private_len, shared_len, useful = tile.rows, tile.private_len, tile.shared_len, tokens
    return buckets
