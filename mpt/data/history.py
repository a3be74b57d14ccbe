"""What happened on each prompt's last visits. Only saving and loading take time that grows with the data set."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Visit(NamedTuple):
    """One group of samples."""

    row: int
    is_solved: bool
    lengths: Sequence[int]
    """The number of tokens in each of its completions."""


class PromptRecord(NamedTuple):
    """All zero for a prompt that has not been visited."""

    visits: int
    solved_streak: int
    """How many of its latest visits in a row were solved."""
    longest: int
    """The number of tokens in the longest completion of its last visit."""
    mean_length: int


class PromptHistory:
    """A table with a record for each row, and the last step's records beside it.

    Those enter the table only with the next step's. So the state after a step is the table with a copy of `recent`,
    also while the next step runs, and no step has to copy the table in case it fails.
    """

    def __init__(self, rows: int) -> None:
        self._table = np.zeros((rows, len(PromptRecord._fields)), np.int32)
        self.recent: dict[int, PromptRecord] = {}

    def __getitem__(self, row: int) -> PromptRecord:
        return self.recent.get(row) or PromptRecord(*self._table[row].tolist())

    def solved_streaks(self, rows: np.ndarray) -> np.ndarray:
        streaks = self._table[rows, PromptRecord._fields.index("solved_streak")]
        for place in np.flatnonzero(np.isin(rows, list(self.recent))).tolist():
            streaks[place] = self.recent[int(rows[place])].solved_streak
        return streaks

    def record_step(self, visits: Iterable[Visit]) -> None:
        _write(self._table, self.recent)
        self.recent = {}
        for row, is_solved, lengths in visits:
            before = self[row]
            streak = before.solved_streak + 1 if is_solved else 0
            mean_length = round(sum(lengths) / len(lengths))
            self.recent[row] = PromptRecord(before.visits + 1, streak, max(lengths), mean_length)

    def snapshot(self) -> Callable[[], np.ndarray]:
        """A function that gives each visited row's number and record as they are now. It lasts for one more step."""
        table, recent = self._table, dict(self.recent)

        def visited() -> np.ndarray:
            whole = table.copy()
            _write(whole, recent)
            rows = np.flatnonzero(whole[:, 0])
            return np.column_stack((rows, whole[rows]))

        return visited

    def load(self, visited: np.ndarray) -> None:
        """Takes up what a snapshot gave. The history must be new."""
        self._table[visited[:, 0]] = visited[:, 1:]


def _write(table: np.ndarray, records: dict[int, PromptRecord]) -> None:
    if records:
        table[list(records)] = list(records.values())
