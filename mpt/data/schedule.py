"""Decides which DP rank computes each sample of a batch, and in which micro-batch.

The schedule depends only on the samples' lengths, so every rank computes the same one. It has two steps. Samples are
assigned to ranks by FLOPs, which decide the time. Each rank's samples are then cut into micro-batches by rows, which
decide the memory.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import compress, pairwise
from typing import TypeVar

import numpy as np

from mpt.data.sample import Sample
from mpt.data.tree import branches, shared_rows

# The search for an assignment ends when the slowest rank is within this factor of a perfect split.
CLOSE_ENOUGH = 1.01
# Each attempt cuts groups into pieces of at most this share of a rank's work. The last one keeps no group together.
PIECE_SHARES = (1, 1 / 4, 1 / 16, 0)
# This bounds the time spent on improving an attempt.
MOST_SWAPS = 64

Count = TypeVar("Count", int, np.ndarray)


@dataclass(frozen=True)
class Lengths:
    """All that the schedule knows about a sequence of samples. Each array has an entry per sample."""

    groups: np.ndarray
    shared: np.ndarray
    """The rows of the prompts' common prefix, which neighbours of one group compute once."""
    own: np.ndarray
    scored: np.ndarray
    """How many of the sample's own rows reach the head."""
    is_bound: np.ndarray
    pairs: np.ndarray
    """The number of keys that the sample's own rows see, all together."""

    @staticmethod
    def of(samples: Sequence[Sample]) -> "Lengths":
        """A sample that trains no token has no rows of its own."""
        table = [
            (each.group, len(each.prompt_ids) - 1, len(each.loss_mask), np.count_nonzero(each.loss_mask), each.is_bound)
            for each in samples
        ]
        groups, shared, own, scored, is_bound = np.array(table, np.int64).reshape(-1, 5).T
        pairs = _pairs(own, shared)
        # That is right for groups of chains that hold the same prompt and train something. The others are corrected.
        is_plain = (scored > 0) & (shared >= 0) & np.array([each.parents is None for each in samples], bool)
        has_new_prompt = np.array([a.prompt_ids is not b.prompt_ids for a, b in pairwise(samples)], bool)
        opens_group = _opens_run(groups)
        is_plain[1:] &= opens_group[1:] | ~has_new_prompt
        edges = np.append(np.flatnonzero(opens_group), len(samples))
        for number in set((edges.searchsorted(np.flatnonzero(~is_plain), "right") - 1).tolist()):
            members = slice(edges[number], edges[number + 1])
            shared[members], own[members], pairs[members] = _sizes_in_group(samples[members])
        return Lengths(groups, shared, own, scored, is_bound, pairs)

    @staticmethod
    def of_chains(groups: np.ndarray, shared: np.ndarray, own: np.ndarray, is_bound: np.ndarray) -> "Lengths":
        """Samples that have no branches and are wholly scored."""
        return Lengths(groups, shared, own, own, is_bound, _pairs(own, shared))

    @staticmethod
    def uniform(groups: int, group_size: int, shared: int, own: int, is_bound: bool = False) -> "Lengths":
        """Samples that are all alike and wholly scored. With `is_bound`, each group stays in one micro-batch."""
        group, place = np.divmod(np.arange(groups * group_size), group_size)
        return Lengths.of_chains(group, np.full_like(group, shared), np.full_like(group, own), (place > 0) & is_bound)

    @staticmethod
    def joined(parts: Sequence["Lengths"]) -> "Lengths":
        return Lengths(*np.concatenate([part._columns() for part in parts], axis=1))

    def __getitem__(self, index: np.ndarray | slice) -> "Lengths":
        return Lengths(*(column[index] for column in self._columns()))

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def total(self) -> int:
        """The rows that these samples take when they are packed together."""
        return _Costs.in_rows(self).total()

    def rounded_up(self, multiple: int) -> "Lengths":
        """With the shared rows and each sample's own rows padded to this multiple."""
        return replace(self, shared=self.shared + -self.shared % multiple, own=self.own + -self.own % multiple)

    def _columns(self) -> list[np.ndarray]:
        return [getattr(self, each.name) for each in fields(self)]


@dataclass(frozen=True)
class Batch:
    """The samples of a supervised step. A rank reads only those that the schedule gives it."""

    lengths: Lengths
    read: Callable[[int], Sample]

    def __iter__(self) -> Iterator[Sample]:
        return map(self.read, range(len(self.lengths)))


@dataclass(frozen=True)
class Flops:
    """What a model's forward pass costs. Only the ratios matter."""

    per_row: float
    per_scored_row: float
    per_pair: float
    """Attention's cost for a query and a key that it sees."""


@dataclass(frozen=True)
class Limits:
    """What a rank's micro-batches must keep to."""

    rows: int
    """The most rows in one. A longer sample, or a longer set of bound samples, is alone in its micro-batch."""
    least_count: int = 1
    count_multiple: int = 1

    def count(self, needed: int) -> int:
        """The smallest allowed number of micro-batches that is at least `needed`."""
        count = max(needed, self.least_count)
        return count + -count % self.count_multiple


@dataclass(frozen=True)
class Schedule:
    lengths: Lengths
    flops: Flops
    limits: Limits
    shares: list[np.ndarray]
    """The indices of each rank's samples, in rising order."""
    count: int
    """The number of micro-batches on every rank."""

    @staticmethod
    def plan(lengths: Lengths, ranks: int, flops: Flops, limits: Limits) -> "Schedule":
        owners = _assign_ranks(lengths, ranks, flops, limits.rows)
        order = np.argsort(owners, kind="stable")
        shares = np.split(order, np.bincount(owners, minlength=ranks).cumsum()[:-1])
        by_rank = lengths[order]
        starts = _Costs.in_rows(by_rank).cut(limits.rows, within=owners[order])[:-1]
        needed = np.bincount(owners[order][starts], minlength=ranks).max()
        return Schedule(lengths, flops, limits, shares, limits.count(int(needed)))

    def microbatches(self, rank: int) -> list[np.ndarray]:
        """The indices of the samples in each of a rank's micro-batches. Some can be empty.

        The dearest comes first, unless there is no other rank or stage to wait for.
        """
        share = self.shares[rank]
        lengths = self.lengths[share]
        edges = _Costs.in_rows(lengths).cut_evenly(self.count, self.limits.rows)
        microbatches = [share[start:stop] for start, stop in pairwise(edges)]
        if len(self.shares) == 1 and self.limits.least_count == 1:
            return microbatches
        # Ranks and stages wait least for each other when neighbouring micro-batches have similar costs.
        costs = _Costs.in_flops(lengths, self.flops).totals(_labels(edges), self.count)
        return [microbatches[index] for index in np.argsort(-costs, kind="stable")]


def count_microbatches(lengths: Lengths, limits: Limits) -> int:
    """The fewest micro-batches into which one rank can cut these samples."""
    return limits.count(len(_Costs.in_rows(lengths).cut(limits.rows)) - 1)


def cut_microbatches(lengths: Lengths, rows: int, count: int) -> list[slice]:
    """Cuts the samples into `count` consecutive runs of even size. That many runs of `rows` rows must hold them."""
    return [slice(*run) for run in pairwise(_Costs.in_rows(lengths).cut_evenly(count, rows))]


@dataclass(frozen=True)
class _Costs:
    """What the samples cost, in whole numbers so that all ranks agree on every comparison."""

    groups: np.ndarray
    shared: np.ndarray
    own: np.ndarray
    is_bound: np.ndarray

    @staticmethod
    def in_rows(lengths: Lengths) -> "_Costs":
        return _Costs(lengths.groups, lengths.shared, lengths.own, lengths.is_bound)

    @staticmethod
    def in_flops(lengths: Lengths, flops: Flops, groups: np.ndarray | None = None) -> "_Costs":
        """The unit is the FLOPs of one row without attention. `groups` replaces the samples' own."""
        shared = lengths.shared + _pairs(lengths.shared, 0) * flops.per_pair / flops.per_row
        own = lengths.own + (lengths.pairs * flops.per_pair + lengths.scored * flops.per_scored_row) / flops.per_row
        groups = lengths.groups if groups is None else groups
        return _Costs(groups, shared.round().astype(np.int64), own.round().astype(np.int64), lengths.is_bound)

    def __len__(self) -> int:
        return len(self.own)

    def total(self) -> int:
        return int(self.own.sum() + self.shared[_opens_run(self.groups)].sum())

    def totals(self, labels: np.ndarray, least_count: int = 0) -> np.ndarray:
        """The cost of the samples with each label, if they are packed together."""
        order = np.argsort(labels, kind="stable")
        pays_for_prompt = _opens_run(labels[order]) | _opens_run(self.groups[order])
        costs = self.own[order] + self.shared[order] * pays_for_prompt
        return np.bincount(labels[order], costs, minlength=least_count).astype(np.int64)

    def cut(self, capacity: int, within: np.ndarray | None = None) -> list[int]:
        """The edges of the fewest consecutive runs that cost at most `capacity` each.

        A group that is cut pays for its prompt again. Bound samples are never cut, and what is over the capacity is
        alone in its run. A run also ends wherever the label in `within` changes.
        """
        return self._cutter(within)(capacity)

    def cut_evenly(self, count: int, capacity: int) -> list[int]:
        """The edges of `count` consecutive runs, the dearest of which costs as little as it can."""
        if count == 1:
            return [0, len(self)]
        cut = self._cutter(None)
        low, high = min(capacity, self.total() // count), capacity
        while low < high:
            middle = (low + high) // 2
            if len(cut(middle)) - 1 <= count:
                high = middle
            else:
                low = middle + 1
        edges = cut(high)
        return edges + [len(self)] * (count + 1 - len(edges))

    def _cutter(self, within: np.ndarray | None) -> Callable[[int], list[int]]:
        """Prepares `cut` for any capacity. It works on units: a sample with those that are bound to it."""
        unit_edges = np.append(np.flatnonzero(self.is_bound == 0), len(self))
        firsts, lasts = unit_edges[:-1], unit_edges[1:] - 1
        running = np.cumsum(self.own + self.shared * _opens_run(self.groups))
        # A run from unit i to unit j costs ends[j] - bases[i].
        ends = running[lasts]
        bases = (running - self.own - self.shared)[firsts]
        earliest_stops = np.arange(len(firsts)) + 1
        latest_stops = np.full(len(firsts), len(firsts))
        if within is not None:
            sections = _opens_run(within[firsts]).cumsum()
            latest_stops = sections.searchsorted(sections, "right")

        def cut(capacity: int) -> list[int]:
            fitting_stops = ends.searchsorted(bases + capacity, "right")
            stops = np.minimum(np.maximum(fitting_stops, earliest_stops), latest_stops).tolist()
            edges = [0]
            while edges[-1] < len(stops):
                edges.append(stops[edges[-1]])
            return unit_edges[edges].tolist()

        return cut


def _assign_ranks(lengths: Lengths, ranks: int, flops: Flops, rows: int) -> np.ndarray:
    """Each sample's rank, chosen so that the slowest rank has few FLOPs, repeated prompts included."""
    if ranks == 1 or not len(lengths):
        return np.zeros(len(lengths), np.int64)
    # A group that overflows a micro-batch computes its prompt again anyway, so its parts count as separate groups.
    parts = _labels(_Costs.in_rows(lengths).cut(rows, within=lengths.groups))
    costs = _Costs.in_flops(lengths, flops, groups=parts)
    mean = costs.total() / ranks

    # Consecutive shares repeat the fewest prompts, and are the best for samples of equal length.
    best = _labels(costs.cut_evenly(ranks, costs.total()))
    slowest = costs.totals(best).max()
    for share in PIECE_SHARES:
        if slowest <= CLOSE_ENOUGH * mean:
            break
        pieces = _labels(costs.cut(int(share * mean), within=parts))
        piece_costs = costs.totals(pieces)
        owners = _swap_pieces(piece_costs, _longest_first(piece_costs, ranks), ranks)[pieces]
        if (cost := costs.totals(owners).max()) < slowest:
            best, slowest = owners, cost
    return best


def _longest_first(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Each piece's rank. From the dearest piece down, each goes to the rank that has the least work so far."""
    order = np.argsort(-costs, kind="stable")
    loads = [(0, rank) for rank in range(ranks)]
    owners = np.empty(len(costs), np.int64)
    for piece, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        owners[piece] = rank
    return owners


def _swap_pieces(costs: np.ndarray, owners: np.ndarray, ranks: int) -> np.ndarray:
    """Improves an assignment of few pieces per rank: the slowest rank swaps one for a cheaper one while that helps."""
    owners = owners.copy()
    loads = np.bincount(owners, costs, minlength=ranks).astype(np.int64)
    for _ in range(MOST_SWAPS):
        slowest = loads.argmax()
        if loads[slowest] * ranks <= CLOSE_ENOUGH * loads.sum():
            break
        own = np.flatnonzero(owners == slowest)
        cheaper = np.flatnonzero(costs < costs[own].max())
        # Both tables have a row for each of the rank's own pieces, and a column for each cheaper piece.
        moved = costs[own, None] - costs[cheaper]
        peaks = np.maximum(loads[slowest] - moved, loads[owners[cheaper]] + moved)
        if not (peaks < loads[slowest]).any():
            break
        row, column = np.unravel_index(peaks.argmin(), peaks.shape)
        partner = owners[cheaper[column]]
        owners[own[row]], owners[cheaper[column]] = partner, slowest
        loads[slowest] -= moved[row, column]
        loads[partner] += moved[row, column]
    return owners


def _sizes_in_group(members: Sequence[Sample]) -> tuple[int, list[int], list[int]]:
    """The shared rows, and each sample's own rows and pairs."""
    is_trained = [np.count_nonzero(sample.loss_mask) > 0 for sample in members]
    shared = shared_rows(list(compress(members, is_trained)))
    rows, pairs = [], []
    for sample, trains in zip(members, is_trained, strict=True):
        own = branches(sample, shared) if trains else []
        rows.append(sum(each.stop - each.start for each in own))
        pairs.append(sum(_pairs(each.stop - each.start, each.depth) for each in own))
    return shared, rows, pairs


def _pairs(rows: Count, depth: Count | int) -> Count:
    """The keys seen by a chain of rows that follows `depth` others."""
    return rows * depth + rows * (rows + 1) // 2


def _labels(edges: list[int]) -> np.ndarray:
    """The number of the run that each sample is in."""
    return np.repeat(np.arange(len(edges) - 1), np.diff(edges))


def _opens_run(labels: np.ndarray) -> np.ndarray:
    """Whether each label differs from the one before it."""
    opens = np.ones(len(labels), bool)
    opens[1:] = labels[1:] != labels[:-1]
    return opens
