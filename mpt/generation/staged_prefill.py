"""Prefill for a model with recurrent or windowed layers.

Such a layer cannot continue from just any token that a pass has computed, so these reads never fork. A read that
continues another comes in a later stage, and the copies that fork a sequence lie between the stages.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import NamedTuple

import numpy as np

from mpt.generation.cache import PAGE_SIZE, SCRATCH_PAGE, KVCache, page_table, pages_for, slots_of
from mpt.generation.pools import Pool
from mpt.generation.prefill import most_paged_rows, most_paged_tokens, paged_tables, pass_size, run_passes
from mpt.models.batch import TokenBatch, upload
from mpt_kernels.attention import AttentionPlan
from mpt_kernels.decode import PageTables
from mpt_kernels.recurrence import RecurrentPlan

BEFORE_THIS_STEP = -1
# However short a piece is, a recurrent layer gives it a whole chunk and several copies of its state.
MOST_RECURRENT_PIECES = 128


class Placement:
    """Where a sequence's keys and values lie in one pool. A read leaves alone the pages that are filled already."""

    def __init__(self, pages: list[int], is_written: np.ndarray) -> None:
        self.pages = pages
        self.is_written = is_written
        self.slots = slots_of(pages, len(pages) * PAGE_SIZE)

    def written_slots(self, start: int, stop: int) -> np.ndarray:
        is_written = self.is_written[np.arange(start, stop) // PAGE_SIZE]
        return np.where(is_written, self.slots[start:stop], SCRATCH_PAGE * PAGE_SIZE)


class Read(NamedTuple):
    """Prefill computes a sequence's tokens from `start` to `stop`, and advances the state in `slot` over them."""

    ids: np.ndarray
    start: int
    stop: int
    full: Placement
    windowed: Placement | None
    """The pages that no window will hold are the scratch page here."""
    slot: int | None

    @property
    def has_all_pages(self) -> bool:
        return not self.windowed or SCRATCH_PAGE not in self.windowed.pages[self.start // PAGE_SIZE :]


@dataclass
class Stage:
    copies: dict[Pool, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """The source of each entry that is copied before the reads."""
    reads: list[Read] = field(default_factory=list)


class StagedUnread:
    """What the sequences that were just admitted lack in the cache."""

    def __init__(self) -> None:
        self.stages: dict[int, Stage] = defaultdict(Stage)
        self.ring_pages: list[int] = []
        """Window pages that carry a long read's last tokens from one pass to the next."""
        self._page_stages: dict[int, int] = {}
        self._slot_stages: dict[int, int] = {}

    @property
    def tokens(self) -> int:
        return sum(read.stop - read.start for stage in self.stages.values() for read in stage.reads)

    def stage_of_pages(self, pages: list[int]) -> int:
        """The last stage that writes to any of these pages."""
        return max(map(self._page_stages.get, pages, repeat(BEFORE_THIS_STEP)), default=BEFORE_THIS_STEP)

    def stage_of_slot(self, slot: int) -> int:
        return self._slot_stages.get(slot, BEFORE_THIS_STEP)

    def add_copy(self, pool: Pool, target: int, source: int, after: int) -> None:
        """A source from before this step is copied first of all, since it is intact then even if it was evicted."""
        self.stages[after + 1].copies[pool][target] = source

    def add_read(self, read: Read, written_pages: list[int], after: int) -> int:
        """Plans a read that needs what stage `after` writes. Returns the read's stage."""
        # The first stage is one run of passes in the order of admission, so its reads can use each other's pages.
        stage = 0 if not read.start and after <= 0 else max(after, 0) + 1
        if read.start < read.stop:
            self.stages[stage].reads.append(read)
        self._page_stages.update(dict.fromkeys(written_pages, stage))
        if read.slot is not None:
            self._slot_stages[read.slot] = stage
        return stage

    def prefill(self, cache: KVCache, max_tokens: int) -> None:
        stages = [self.stages[number] for number in sorted(self.stages)]
        (count,) = cache.model.ep.largest([len(stages)])
        for stage in stages + [Stage()] * (count - len(stages)):
            for pool, sources in stage.copies.items():
                pool.copy(sources)
            size = pass_size(cache, sum(read.stop - read.start for read in stage.reads), max_tokens)
            run_passes(cache, list(self._passes(cache, stage.reads, size)), _filler_pass)

    def _passes(self, cache: KVCache, reads: list[Read], size: int) -> Iterator[TokenBatch]:
        yield from self._packed_passes(cache, [read for read in reads if not read.start], size)
        short = []
        for read in reads:
            if not read.start:
                continue
            if read.stop - read.start <= most_paged_tokens(cache) and read.has_all_pages:
                short.append(read)
            else:
                yield from self._packed_passes(cache, [read], size)
        if short:
            rows = most_paged_rows(size, max(read.stop for read in short))
            yield from (_paged_pass(cache, pieces) for pieces, _ in _cut(cache, short, rows))

    def _packed_passes(self, cache: KVCache, reads: list[Read], size: int) -> Iterator[TokenBatch]:
        """For reads with no cached context, or for one read with one."""
        ring = slots_of(self.ring_pages, len(self.ring_pages) * PAGE_SIZE)
        for pieces, is_cut in _cut(cache, reads, size):
            last = pieces[-1]
            if is_cut and last.windowed and cache.window:
                # The ring holds two windows: the one that this pass reads, and the one that it leaves for the next.
                slots = last.windowed.slots[max(last.start, last.stop - cache.window.window + 1) : last.stop]
                homeless = np.flatnonzero(slots // PAGE_SIZE == SCRATCH_PAGE)
                slots[homeless] = ring[: len(homeless)]
                ring = np.roll(ring, -len(homeless))
            yield _packed_pass(cache, pieces)


def _cut(cache: KVCache, reads: list[Read], size: int) -> Iterator[tuple[list[Read], bool]]:
    """The pieces of each pass of up to `size` tokens, and whether its last read goes on in the next."""
    most_pieces = MOST_RECURRENT_PIECES if cache.states else size
    pieces: list[Read] = []
    room = size
    for read in reads:
        start = read.start
        while start < read.stop:
            stop = min(read.stop, start + room)
            pieces.append(read._replace(start=start, stop=stop))
            room -= stop - start
            start = stop
            if not room or len(pieces) == most_pieces:
                yield pieces, stop < read.stop
                pieces = []
                room = size
    if pieces:
        yield pieces, False


def _packed_pass(cache: KVCache, pieces: list[Read]) -> TokenBatch:
    """Only the first piece can have a context."""
    device, first = cache.device, pieces[0]
    lengths = [piece.stop for piece in pieces]
    positions = np.concatenate([np.arange(length) for length in lengths])
    plan = AttentionPlan(np.repeat(np.cumsum(lengths), lengths), positions, device, first_query=first.start)
    batch = _batch(cache, pieces, plan)
    if first.start:
        batch = replace(batch, earlier_slots=upload(first.full.slots[: first.start], device))
    if not first.windowed:
        return batch
    earlier_slots = upload(first.windowed.slots[: first.start], device) if first.start else None
    slots = upload(_written_slots(pieces, _windowed(pieces)), device)
    return cache.with_window(batch, plan, slots, earlier_slots)


def _paged_pass(cache: KVCache, pieces: list[Read]) -> TokenBatch:
    positions = _positions(pieces)
    owners = np.repeat(np.arange(len(pieces)), [piece.stop - piece.start for piece in pieces])
    width = pages_for(max(piece.stop for piece in pieces))

    def tables(placements: list[Placement]) -> PageTables:
        table = page_table([each.pages[:width] for each in placements], (len(pieces), width))
        return paged_tables(cache, positions, owners, table)

    batch = _batch(cache, pieces, tables([piece.full for piece in pieces]))
    if windowed := _windowed(pieces):
        return cache.with_window(batch, tables(windowed), upload(_written_slots(pieces, windowed), cache.device))
    return batch


def _filler_pass(cache: KVCache) -> TokenBatch:
    nowhere = Placement([SCRATCH_PAGE], np.zeros(1, bool))
    return _packed_pass(cache, [Read(np.zeros(1, np.int64), 0, 1, nowhere, nowhere if cache.window else None, None)])


def _batch(cache: KVCache, pieces: list[Read], visibility: AttentionPlan | PageTables) -> TokenBatch:
    device = cache.device
    ids = np.concatenate([piece.ids[piece.start : piece.stop] for piece in pieces])
    slots = upload(_written_slots(pieces, [piece.full for piece in pieces]), device)
    return TokenBatch(
        upload(ids, device),
        upload(_positions(pieces), device),
        visibility,
        cache=cache.layers,
        slots=slots,
        read_rows=upload(ids[:0], device),
        routing=cache.recorder(slots),
        recurrent_plans=_recurrent_plans(cache, pieces),
    )


def _recurrent_plans(cache: KVCache, pieces: list[Read]) -> dict[int, RecurrentPlan]:
    if not cache.conv_widths:
        return {}
    lengths = [piece.stop - piece.start for piece in pieces]
    reads, writes = {}, {}
    for piece, length, stop in zip(pieces, lengths, np.cumsum(lengths).tolist(), strict=True):
        if piece.slot is not None:
            writes[stop - 1] = piece.slot
            if piece.start:
                reads[stop - length] = piece.slot
    rows = AttentionPlan.from_lengths(lengths, cache.device)
    return {width: RecurrentPlan(rows, width, reads=reads, writes=writes) for width in cache.conv_widths}


def _positions(pieces: list[Read]) -> np.ndarray:
    return np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])


def _windowed(pieces: list[Read]) -> list[Placement]:
    return [piece.windowed for piece in pieces if piece.windowed]


def _written_slots(pieces: list[Read], placements: list[Placement]) -> np.ndarray:
    pairs = zip(pieces, placements, strict=True)
    return np.concatenate([placement.written_slots(piece.start, piece.stop) for piece, placement in pairs])
