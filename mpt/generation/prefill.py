"""Reads text into the KV cache, in passes of a bounded size. Tokens that sequences share are computed once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from mpt.generation.cache import PAGE_SIZE, KVCache, page_table, pages_for, slots_of
from mpt.generation.prefix_tree import as_text
from mpt.models.batch import TokenBatch, upload
from mpt_kernels.attention import AttentionPlan
from mpt_kernels.decode import PageTables, group_tiles
from mpt_kernels.operands import ceil_div

# A packed pass can see only one cached context. Up to this many tokens after one are not worth a pass of their own,
# so they join those of other contexts as rows of decode attention. A pass costs a GPU far more tokens than a CPU.
MOST_PAGED_TOKENS = 512
MOST_PAGED_TOKENS_ON_CPU = 64
# Decode attention's scratch space grows with the rows of a pass, and its tables with the rows times their context.
MOST_PAGED_ROWS = 2048
MOST_PAGED_PAIRS = 1 << 24


class Read(NamedTuple):
    """Prefill computes a sequence's tokens from `start` on."""

    ids: np.ndarray
    pages: list[int]
    start: int
    computed: int
    """So many tokens were cached before this step. Another read of this step computes those from here to `start`."""


@dataclass
class Unread:
    """What the sequences that were just admitted lack in the cache."""

    reads: list[Read] = field(default_factory=list)
    copies_before: dict[int, int] = field(default_factory=dict)
    """The source of each page that is copied before the reads. Even a source that was evicted is still intact then."""
    copies_after: dict[int, int] = field(default_factory=dict)
    """The source of each page that is copied from what the reads compute."""
    _writers: dict[int, Read] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return sum(len(read.ids) - read.start for read in self.reads)

    def add(self, ids: np.ndarray, pages: list[int], matched_pages: int, extra_tokens: int, extra_page: int) -> int:
        """Plans a sequence whose first pages, and some tokens of `extra_page` after them, are in the prefix tree.

        Returns the number of tokens that need no computing on its account.
        """
        start = matched_pages * PAGE_SIZE
        if extra_tokens and (writer := self._writers.get(extra_page)):
            if start + extra_tokens == len(ids):
                self.copies_after[pages[matched_pages]] = extra_page
                return len(ids)
            # Computing less than a page twice is cheaper than waiting for a second pass.
            extra_tokens = max(0, min(extra_tokens, writer.computed - start))
        if extra_tokens:
            self.copies_before[pages[matched_pages]] = self.copies_before.get(extra_page, extra_page)
            start += extra_tokens
        if start < len(ids):
            writer = self._writers.get(pages[matched_pages - 1]) if matched_pages else None
            read = Read(ids, pages[: pages_for(len(ids))], start, writer.computed if writer else start)
            self.reads.append(read)
            self._writers.update(dict.fromkeys(read.pages[matched_pages:], read))
        return start

    def prefill(self, cache: KVCache, max_tokens: int) -> None:
        cache.copy(self.copies_before)
        size = pass_size(cache, self.tokens, max_tokens)
        run_passes(cache, list(_passes(cache, self.reads, size)), _filler_pass)
        cache.copy(self.copies_after)


def pass_size(cache: KVCache, tokens: int, max_tokens: int) -> int:
    """There is at least one pass per pipeline stage, so that all stages work at once."""
    return min(max_tokens, ceil_div(tokens, cache.model.layout.pp.size))


def most_paged_tokens(cache: KVCache) -> int:
    return MOST_PAGED_TOKENS_ON_CPU if cache.device.type == "cpu" else MOST_PAGED_TOKENS


def most_paged_rows(size: int, longest: int) -> int:
    return max(1, min(size, MOST_PAGED_ROWS, MOST_PAGED_PAIRS // longest))


def run_passes(cache: KVCache, passes: list[TokenBatch], filler: Callable[[KVCache], TokenBatch]) -> None:
    model = cache.model
    (count,) = model.ep.largest([len(passes)])
    passes = passes + [filler(cache) for _ in range(count - len(passes))]
    if passes:
        # Only the cache matters, so the last stage keeps no pass's result.
        model.run_batches(passes, lambda _, hidden: hidden.new_empty(0))


def _filler_pass(cache: KVCache) -> TokenBatch:
    """One row that nothing reads, with which a replica serves a pass of another in its EP group."""
    zero = np.zeros(1, np.int64)
    return _paged_pass(cache, ids=zero, positions=zero, owners=zero, table=page_table([], (1, 1)))


def _passes(cache: KVCache, reads: list[Read], size: int) -> Iterator[TokenBatch]:
    # Reads with the same first new page form a tree, and no tree depends on another.
    trees: dict[int, list[Read]] = {}
    for read in reads:
        trees.setdefault(read.pages[read.computed // PAGE_SIZE], []).append(read)
    without_context = []
    short: list[Read] = []
    for tree in trees.values():
        if not tree[0].computed:
            without_context.append(tree)
        elif sum(len(read.ids) - read.start for read in tree) <= most_paged_tokens(cache):
            short += tree
        else:
            yield from _packed_passes(cache, [tree], size)
    if without_context:
        yield from _packed_passes(cache, without_context, size)
    if short:
        yield from _paged_passes(cache, short, size)


def _lay_out(trees: list[list[Read]]) -> np.ndarray:
    """Packs the reads depth first, with one column per token.

    The rows are the token's id, its slot, its position and the end of its visibility.
    """
    reads = list(chain.from_iterable(sorted(tree, key=lambda read: as_text(read.ids)) for tree in trees))
    # Each read adds the tokens after those that it shares with the one before it.
    shared = [0, *map(_shared_tokens, reads, reads[1:]), 0]
    stops = np.cumsum([len(read.ids) - first for read, first in zip(reads, shared, strict=False)])
    runs = []
    ends = np.empty(0, np.int64)
    for index, read in reversed(list(enumerate(reads))):
        # A token that the next read shares stays visible for as long as it does there.
        inherited = ends[: shared[index + 1]]
        ends = np.concatenate((inherited, np.full(len(read.ids) - len(inherited), stops[index])))
        columns = np.stack((read.ids, slots_of(read.pages, len(read.ids)), np.arange(len(read.ids)), ends))
        runs.append(columns[:, shared[index] :])
    return np.concatenate(runs[::-1], axis=1)


def _shared_tokens(first: Read, second: Read) -> int:
    count = min(len(first.pages), len(second.pages))
    return PAGE_SIZE * int(np.count_nonzero(np.equal(first.pages[:count], second.pages[:count])))


def _packed_passes(cache: KVCache, trees: list[list[Read]], size: int) -> Iterator[TokenBatch]:
    """For trees with no cached context, or for one tree with one."""
    device = cache.model.layout.device
    ids, slots, positions, end = _lay_out(trees)
    for start in range(trees[0][0].computed, len(ids), size):
        stop = min(start + size, len(ids))
        # These tokens are in the cache already, and the pass can see them.
        earlier = np.flatnonzero(end[:start] > start)
        keys = np.concatenate((earlier, np.arange(start, stop)))
        ends = np.minimum(end[keys], stop) - start + len(earlier)
        new_slots = upload(slots[start:stop], device)
        yield TokenBatch(
            upload(ids[start:stop], device),
            upload(positions[start:stop], device),
            AttentionPlan(ends, positions[keys], device, first_query=len(earlier)),
            cache=cache.layers,
            slots=new_slots,
            earlier_slots=upload(slots[earlier], device) if len(earlier) else None,
            read_rows=upload(ids[:0], device),
            routing=cache.recorder(new_slots),
        )


def _paged_passes(cache: KVCache, reads: list[Read], size: int) -> Iterator[TokenBatch]:
    """Each token is a row of decode attention. Rows see each other, since a layer writes its keys before it attends."""
    longest = max(len(read.ids) for read in reads)
    size = most_paged_rows(size, longest)
    ids = np.concatenate([read.ids[read.start :] for read in reads])
    positions = np.concatenate([np.arange(read.start, len(read.ids)) for read in reads])
    owners = np.repeat(np.arange(len(reads)), [len(read.ids) - read.start for read in reads])
    table = page_table([read.pages for read in reads], (len(reads), pages_for(longest)))
    for start in range(0, len(ids), size):
        rows = slice(start, start + size)
        first, last = owners[rows][[0, -1]]
        yield _paged_pass(cache, ids[rows], positions[rows], owners[rows] - first, table[first : last + 1])


def _paged_pass(
    cache: KVCache, ids: np.ndarray, positions: np.ndarray, owners: np.ndarray, table: np.ndarray
) -> TokenBatch:
    device = cache.device
    slots = table[owners, positions // PAGE_SIZE].astype(np.int64) * PAGE_SIZE + positions % PAGE_SIZE
    new_slots = upload(slots, device)
    return TokenBatch(
        upload(ids, device),
        upload(positions, device),
        paged_tables(cache, positions, owners, table),
        cache=cache.layers,
        slots=new_slots,
        read_rows=upload(ids[:0], device),
        routing=cache.recorder(new_slots),
    )


def paged_tables(cache: KVCache, positions: np.ndarray, owners: np.ndarray, table: np.ndarray) -> PageTables:
    """`owners` names each token's row in the page table."""
    device = cache.model.layout.device
    tile_rows = group_tiles(owners, cache.rows_per_tile)
    # A tile's shared prompt is the whole pages before its first token.
    prompt_pages = np.repeat(positions // PAGE_SIZE, tile_rows)
    prompt_lens = prompt_pages * PAGE_SIZE
    own_columns = prompt_pages[:, None] + np.arange(pages_for(cache.rows_per_tile) + 1)
    own_pages = table[owners[:, None], np.minimum(own_columns, table.shape[1] - 1)]
    return PageTables(
        upload(table, device).index_select(0, upload(owners, device)),
        upload(prompt_lens.astype(np.int32), device),
        upload(own_pages, device),
        upload((positions + 1 - prompt_lens).astype(np.int32), device),
        upload(tile_rows, device),
        cache.rows_per_tile,
    )
