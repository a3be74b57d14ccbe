"""Lays samples out as one run of tokens, with each prompt stored once, and cuts such runs into even shares.

A prompt's last token is repeated at the head of each of its samples. So every scored row predicts exactly one
token, and a completion of n tokens takes n rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from mpt.data.sample import Sample


@dataclass(frozen=True)
class Pack:
    """Key j is visible to query i exactly when `j <= i < end[j]`."""

    ids: np.ndarray
    positions: np.ndarray
    end: np.ndarray
    scored_rows: np.ndarray
    targets: np.ndarray
    """The token that each scored row predicts."""


def pack_samples(samples: Sequence[Sample], length: int) -> Pack:
    """`length` is at least `Extents.of(samples).total`. Rows past that see only themselves."""
    ids, positions = np.zeros(length, np.int64), np.zeros(length, np.int64)
    end, targets = np.arange(1, length + 1), np.full(length, -1)
    row = 0
    for _, run in groupby(samples, lambda sample: sample.group):
        members = list(run)
        prompt = members[0].prompt_ids
        shared = slice(row, row := row + len(prompt) - 1)
        ids[shared], positions[shared] = prompt[:-1], np.arange(len(prompt) - 1)
        for sample in members:
            completion = sample.completion_ids
            own = slice(row, row := row + len(completion))
            ids[own] = np.concatenate((sample.prompt_ids[-1:], completion))[:-1]
            positions[own], end[own] = np.arange(len(completion)) + len(prompt) - 1, row
            targets[own] = np.where(sample.loss_mask, completion, -1)
            # A completion token's own row comes one after the row that predicts it.
            if sample.position_resets is not None:
                starts = np.concatenate(([0], sample.position_resets + 1))
                positions[own] -= np.repeat(starts + (starts > 0) * (len(prompt) - 1), _run_lengths(starts, own))
            if sample.attention_resets is not None:
                lengths = _run_lengths(np.concatenate(([0], sample.attention_resets + 1)), own)
                end[own] = own.start + np.repeat(lengths.cumsum(), lengths)
        end[shared] = row
    scored_rows = np.flatnonzero(targets >= 0)
    return Pack(ids, positions, end, scored_rows, targets[scored_rows])


def _run_lengths(starts: np.ndarray, rows: slice) -> np.ndarray:
    return np.diff(starts, append=rows.stop - rows.start)


@dataclass(frozen=True)
class Extents:
    """What a sequence of samples costs in rows, without the samples themselves."""

    groups: np.ndarray
    shared: np.ndarray
    own: np.ndarray
    bound: np.ndarray

    @staticmethod
    def of(samples: Sequence[Sample]) -> "Extents":
        rows = [(each.group, len(each.prompt_ids) - 1, len(each.completion_ids), each.is_bound) for each in samples]
        return Extents(*np.array(rows, np.int64).reshape(-1, 4).T)

    @staticmethod
    def joined(parts: Sequence["Extents"]) -> "Extents":
        return Extents(*np.concatenate([(part.groups, part.shared, part.own, part.bound) for part in parts], axis=1))

    def __getitem__(self, index: np.ndarray | slice) -> "Extents":
        return Extents(self.groups[index], self.shared[index], self.own[index], self.bound[index])

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def total(self) -> int:
        return int(self._costs().sum())

    def split(self, parts: int = 1, budget: int | None = None) -> list[slice]:
        """At least `parts` consecutive runs, as few as fit `budget` rows each, and the largest as small as it can be.

        A group that is cut repeats its prompt. Bound samples are never cut. What is over the budget is alone in
        its run. Runs can be empty.
        """
        if self.bound.any():
            starts = np.flatnonzero(self.bound == 0)
            units, edges = replace(self[starts], own=np.add.reduceat(self.own, starts)), [*starts.tolist(), len(self)]
            return [slice(edges[run.start], edges[run.stop]) for run in units.split(parts, budget)]
        costs = self._costs()
        ends = np.cumsum(costs)
        # What a run that starts at a sample has to subtract from `ends` to get its own cost.
        bases = ends - self.own - self.shared

        def cuts(capacity: int) -> list[int]:
            found = [0]
            while (start := found[-1]) < len(self):
                found.append(max(start + 1, int(ends.searchsorted(bases[start] + capacity, "right"))))
            return found

        high = budget or int(costs.sum())
        parts = max(parts, len(cuts(high)) - 1)
        low = min(high, int(costs.sum()) // parts)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if len(cuts(middle)) - 1 <= parts else (middle + 1, high)
        found = cuts(high)
        return [slice(*run) for run in pairwise(found + [len(self)] * (parts + 1 - len(found)))]

    def _costs(self) -> np.ndarray:
        opens_group = np.diff(self.groups, prepend=self.groups[:1] - 1) != 0
        return self.own + self.shared * opens_group
