"""Which row each row of a packed batch follows, for the layers that carry a state from token to token."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mpt_kernels.attention import AttentionPlan

CHUNK = 64
NONE = -1


class Segments(NamedTuple):
    """Runs of rows without a fork, ordered by their depth in the tree. Each is cut into chunks of its own."""

    first_chunk: np.ndarray
    stop_chunk: np.ndarray
    source: np.ndarray
    """The state that it starts from: a segment's final one, the i-th that is read at `len(source) + i`, or `NONE`."""
    first_child: np.ndarray
    stop_child: np.ndarray


class RecurrentPlan:
    """The structure of one packed batch, built on the host once and shared by every layer and both passes.

    Its rows are the queries of `attention`, and each follows the last earlier row that it sees. `width` is that of the
    convolution. `attention.derive(RecurrentPlan, width)` builds a plan without slots only once.

    In prefill, `reads` maps a row that follows no other to the slot whose state it continues, and `writes` maps any row
    to the slot that gets the state after it. All slots are read before any is written.
    """

    def __init__(
        self,
        attention: AttentionPlan,
        width: int,
        *,
        reads: Mapping[int, int] | None = None,
        writes: Mapping[int, int] | None = None,
    ) -> None:
        if width < 2:
            raise ValueError(f"The convolution's width must be at least 2, not {width}.")
        self.width = width
        self.device = attention.device
        self.num_rows = attention.num_queries
        read_rows, read_slots = _rows_and_slots(reads or {}, self.num_rows, "reads")
        write_rows, write_slots = _rows_and_slots(writes or {}, self.num_rows, "writes")
        if len(set(write_slots)) != len(write_slots):
            raise ValueError("writes names a slot twice.")
        self.slots_needed = int(max([NONE, *read_slots, *write_slots])) + 1
        """The smallest size of a pool that has all the slots."""
        self.read_slots = attention.upload(read_slots)
        self.write_slots = attention.upload(write_slots)

        end = attention.end[attention.first_query :].astype(np.int64) - attention.first_query
        # A state exists only where a segment ends, so a row whose state is written ends one.
        starts = np.union1d(np.flatnonzero(np.diff(end, prepend=NONE)), write_rows + 1)
        starts = starts[starts < self.num_rows]
        previous = _previous_rows(end, starts)
        _check_reads(attention, previous, read_rows)

        taps = _taps(previous, read_rows, width)
        self.taps = attention.upload(taps.astype(np.int32))
        """`[rows, width]`: the inputs of each row's convolution, oldest first. The windows read come after the rows."""
        self.written_taps = attention.upload(taps[write_rows, 1:])
        readers, reader_starts = _readers(taps)
        self.readers = attention.upload(readers)
        """The flat indices of `taps`, grouped by the row that they name."""
        self.reader_starts = attention.upload(reader_starts)

        # Padding rows see only themselves. Adjacent ones share a segment, since each would otherwise fill a chunk.
        is_alone = (previous == NONE) & (end == np.arange(self.num_rows) + 1)
        is_alone[read_rows] = False
        is_alone[write_rows] = False
        is_joined = is_alone & np.concatenate(([False], is_alone[:-1]))
        self.restarts = attention.upload(is_joined) if is_joined.any() else None
        """The rows that must forget the state of the row before them in their segment."""
        starts = starts[~is_joined[starts]]

        lengths = np.diff(starts, append=self.num_rows)
        chunks = -(-lengths // CHUNK)
        self.num_chunks = int(chunks.sum())
        first_chunks = chunks.cumsum() - chunks
        places = np.arange(self.num_rows) + np.repeat(first_chunks * CHUNK - starts, lengths)
        self.places = attention.upload(places)
        """Where each row lies among the `num_chunks * CHUNK` places of the chunks."""
        occupants = np.full(self.num_chunks * CHUNK, self.num_rows)
        occupants[places] = np.arange(self.num_rows)
        self.occupants = attention.upload(occupants)
        """The row in each place, or `num_rows` in an empty one."""

        parents = starts.searchsorted(previous[starts], "right") - 1
        order, self.depth_sizes = _order_by_depth(parents)
        """The number of segments at each depth."""
        ranks = order.argsort()
        sources = np.where(parents == NONE, NONE, ranks[parents])[order]
        # Siblings are adjacent and in the order of their parents, so the sources are sorted at this point.
        child_bounds = sources.searchsorted(np.arange(len(order) + 1))
        sources[ranks[starts.searchsorted(read_rows)]] = len(order) + np.arange(len(read_rows))
        stop_chunks = first_chunks + chunks
        self.segments = Segments(first_chunks[order], stop_chunks[order], sources, child_bounds[:-1], child_bounds[1:])
        self.device_segments = attention.upload(np.stack(self.segments, 1).astype(np.int32))
        self.written_segments = attention.upload(ranks[starts.searchsorted(write_rows, "right") - 1])

    def check(self, rows: Tensor, pool: Tensor | None, has_gradient: bool) -> None:
        """Raises unless an op can take these rows and this pool of slots."""
        if len(rows) != self.num_rows or rows.device != self.device:
            raise ValueError(
                f"The plan is for {self.num_rows} rows on {self.device}, not {len(rows)} on {rows.device}."
            )
        slots = 0 if pool is None else len(pool)
        if slots < self.slots_needed:
            raise ValueError(f"The plan needs a pool of {self.slots_needed} slots, but got {slots}.")
        if self.slots_needed and has_gradient:
            raise ValueError("A pass that reads or writes slots is forward only: it has no gradient.")


def _rows_and_slots(slots: Mapping[int, int], num_rows: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    for row, slot in slots.items():
        if not 0 <= row < num_rows or slot < 0:
            raise ValueError(f"{name} must map rows in [0, {num_rows}) to slots from 0 on, not {row} to {slot}.")
    return np.array(list(slots), np.int64), np.array(list(slots.values()), np.int64)


def _previous_rows(end: np.ndarray, starts: np.ndarray) -> np.ndarray:
    previous = np.arange(len(end)) - 1
    # This holds the last row of each segment on the path from the root.
    path: list[int] = []
    for start in starts[1:].tolist():
        path.append(start - 1)
        while path and end[path[-1]] <= start:
            path.pop()
        previous[start] = path[-1] if path else NONE
    return previous


def _check_reads(attention: AttentionPlan, previous: np.ndarray, read_rows: np.ndarray) -> None:
    roots = np.flatnonzero(previous == NONE)
    if (inner := np.setdiff1d(read_rows, roots)).size:
        raise ValueError(f"Row {inner[0]} follows another row, so it cannot start from a slot.")
    cached_end = int(attention.end[: attention.first_query].max(initial=0)) - attention.first_query
    if (missing := np.setdiff1d(roots[roots < cached_end], read_rows)).size:
        raise ValueError(f"Row {missing[0]} continues cached tokens, so reads must name the slot of their state.")


def _taps(previous: np.ndarray, read_rows: np.ndarray, width: int) -> np.ndarray:
    rows = len(previous)
    windows = rows + np.arange(len(read_rows) * (width - 1)).reshape(-1, width - 1)
    # No row reaches past the start of a window. The last entry makes `NONE` follow `NONE`.
    previous = np.concatenate((previous, windows.ravel() - 1, [NONE]))
    previous[read_rows] = windows[:, -1]
    columns = [np.arange(rows)]
    for _ in range(width - 1):
        columns.append(previous[columns[-1]])
    return np.stack(columns[::-1], 1)


def _readers(taps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    flat = taps.ravel()
    order = flat.argsort(kind="stable")
    starts = flat[order].searchsorted(np.arange(len(taps) + 1))
    return order.astype(np.int32), starts.astype(np.int32)


def _order_by_depth(parents: np.ndarray) -> tuple[np.ndarray, list[int]]:
    depths = np.zeros(len(parents), np.int64)
    for segment in np.flatnonzero(parents != NONE):
        depths[segment] = depths[parents[segment]] + 1
    return depths.argsort(kind="stable"), np.bincount(depths).tolist()
