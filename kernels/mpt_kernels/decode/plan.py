"""The reference implementation's plan for a decode step.

Tiles of similar size go into one padded bucket, which has its own gather indices and mask.

Queries are ordered by tile, then KV head, then row. That order allows two views without a copy. One matrix per tile and
KV head attends to the shared prompt, and one matrix per row and KV head attends to the row's private tokens.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpt_kernels.decode.tables import PageTables

# A bucket's torch calls cost as much as reading this many elements of the KV cache. So a new bucket pays off only if it
# saves more padding than this.
BUCKET_OVERHEAD = 1 << 17
# A bucket gathers at most this many elements, so that the copy stays in the CPU's cache.
BUCKET_LIMIT = 1 << 20
# Lengths are padded to a multiple of this, because oneDNN generates code for each new shape.
LENGTH_STEP = 8
# With up to this many queries, `embedding_bag` sums values in the KV cache faster than a gather and a matmul do.
MAX_BAG_QUERIES = 4


class Tile(NamedTuple):
    """Adjacent rows that read one shared prompt together, or a single row."""

    rows: int
    private_len: int
    """The largest number of unshared tokens in any of the rows."""
    shared_len: int
    first_row: int


@dataclass
class KeyLists:
    """`count` equally long lists of keys, each of which is read by `queries` stacked query heads."""

    count: int
    queries: int
    length: int
    slots: Tensor
    """`[count * length]` indices into a KV cache that is viewed as `[-1, head_dim]`."""
    bags: Tensor | None
    """`slots` repeated for each query, if the values are summed with `embedding_bag`."""


@dataclass
class Bucket:
    """Tiles that are padded to one shape and computed together. `group` is the number of query heads per KV head."""

    scores_shape: tuple[int, ...]
    """`[tiles, kv_heads, rows, group, keys]`."""
    queries: Tensor
    """`[tiles * kv_heads * rows * group]` indices into q, which is viewed as `[-1, head_dim]`."""
    key_lists: list[KeyLists]
    """The private tokens, then the shared prompts if there are any."""
    distance: Tensor
    """`[tiles, 1, rows, 1, keys]`: how many positions each key lies before its query."""
    mask: Tensor
    """`[tiles, 1, rows, 1, keys]`: 0 for a visible key, and -inf for any other."""


class DecodePlan:
    def __init__(self, tables: PageTables, query_heads: int, cache_shape: torch.Size, window: int | None) -> None:
        _, self.page_size, self.kv_heads, head_dim = cache_shape
        self.query_heads = query_heads
        self.window = window
        self.device = tables.own_lens.device
        self.pages = torch.cat((tables.prompt_pages, tables.own_pages), 1).numpy(force=True)
        self.own_start = tables.prompt_pages.shape[1] * self.page_size
        self.prompt_lens = tables.prompt_lens.numpy(force=True)
        own_lens = tables.own_lens.numpy(force=True)
        own_room = tables.own_pages.shape[1] * self.page_size
        if self.prompt_lens.max() > self.own_start or own_lens.min() < 1 or own_lens.max() > own_room:
            raise ValueError("Lengths must fit their page tables, and own_lens must be at least 1.")
        self.lens = self.prompt_lens + own_lens

        token_cost = self.kv_heads * head_dim
        tiles = self._tiles(tables.tile_rows.tolist(), token_cost)
        self.buckets = [self._bucket(members) for members in _partition(tiles, token_cost)]
        # `order` finds each query's result among the buckets' results. Padding repeats rows, and any copy will do.
        queries = torch.cat([bucket.queries for bucket in self.buckets]).numpy(force=True)
        order = np.empty(len(self.lens) * query_heads, dtype=np.int64)
        order[queries] = np.arange(len(queries))
        self.order = self._tensor(order)

    def _tiles(self, tile_rows: list[int], token_cost: int) -> list[Tile]:
        """The step's tiles. Unless sharing prompts saves more than its extra calls cost, each row is its own tile."""
        prompt_lens, lens = self.prompt_lens.tolist(), self.lens.tolist()
        runs = [(first, rows) for first, rows in enumerate(tile_rows) if rows]
        starts = [first for first, _ in runs]
        ends = [first + rows for first, rows in runs]
        if [0, *ends] != [*starts, len(lens)]:
            raise ValueError("tile_rows must cover each row once: build it with group_tiles.")
        saved_tokens = sum((rows - 1) * prompt_lens[first] for first, rows in runs)
        sharing_pays = saved_tokens * token_cost > BUCKET_OVERHEAD
        tiles = []
        for first, rows in runs:
            if sharing_pays and rows > 1 and (shared_len := prompt_lens[first]):
                private_len = max(lens[first : first + rows]) - shared_len
                tiles.append(Tile(rows, private_len, shared_len, first))
            else:
                tiles += [Tile(1, lens[row], 0, row) for row in range(first, first + rows)]
        return tiles

    def _bucket(self, tiles: list[Tile]) -> Bucket:
        # Arrays here broadcast as [tiles, kv_heads, rows, keys].
        counts, private_lens, shared_lens, first_rows = np.array(tiles).T[:, :, None, None, None]
        height = int(counts.max())
        group = self.query_heads // self.kv_heads
        # A tile with fewer rows than the bucket's height repeats its last row.
        rows = first_rows + np.minimum(np.arange(height)[:, None], counts - 1)
        last = self.lens[rows] - 1

        positions = shared_lens + _padded_range(private_lens.max())
        distance = last - positions
        key_lists = [self._key_lists(rows, np.minimum(positions, last), group)]
        if shared_lens.any():
            positions = _padded_range(shared_lens.max())
            key_lists.append(self._key_lists(first_rows, np.minimum(positions, shared_lens - 1), height * group))
            distance = np.concatenate((distance, np.where(positions < shared_lens, last - positions, -1)), -1)
        visible = distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)
        mask = np.where(visible, np.float32(0), np.float32(-np.inf))
        queries = rows * self.query_heads + np.arange(self.query_heads).reshape(self.kv_heads, 1, group)
        return Bucket(
            (len(tiles), self.kv_heads, height, group, -1),
            self._tensor(queries.ravel()),
            key_lists,
            self._tensor(distance[..., None, :]),
            self._tensor(mask[..., None, :]),
        )

    def _key_lists(self, rows: np.ndarray, positions: np.ndarray, queries: int) -> KeyLists:
        prompt_lens = self.prompt_lens[rows]
        columns = np.where(positions < prompt_lens, positions, positions + (self.own_start - prompt_lens))
        page = columns // self.page_size
        offset = columns & (self.page_size - 1)
        tokens = self.pages[rows, page].astype(np.int64) * self.page_size + offset
        slots = (tokens * self.kv_heads + np.arange(self.kv_heads)[:, None, None]).reshape(-1, positions.shape[-1])
        bags = None
        if queries <= MAX_BAG_QUERIES:
            bags = self._tensor(slots if queries == 1 else slots.repeat(queries, 0))
        return KeyLists(len(slots), queries, slots.shape[1], self._tensor(slots.ravel()), bags)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _padded_range(length: int) -> np.ndarray:
    return np.arange(length + -length % LENGTH_STEP)


def _partition(tiles: list[Tile], token_cost: int) -> list[list[Tile]]:
    """Assigns tiles to buckets, largest first. A bucket is closed when it would hold too much padding or be too big."""
    buckets: list[list[Tile]] = []
    height = private_len = shared_len = useful = 0
    for tile in sorted(tiles, reverse=True):
        tokens = tile.rows * tile.private_len + tile.shared_len
        private_len = max(private_len, tile.private_len)
        shared_len = max(shared_len, tile.shared_len)
        useful += tokens
        # Single rows have no shared prompt, so they never join a bucket of taller tiles.
        if buckets and (tile.rows == 1) == (height == 1):
            padded = (len(buckets[-1]) + 1) * (height * private_len + shared_len)
            if (padded - useful) * token_cost <= BUCKET_OVERHEAD and padded * token_cost <= BUCKET_LIMIT:
                buckets[-1].append(tile)
                continue
        buckets.append([tile])
        height, private_len, shared_len, useful = tile.rows, tile.private_len, tile.shared_len, tokens
    return buckets
