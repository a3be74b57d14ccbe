"""Which prompts an RL run samples next: those of the data order, less the ones that are always solved."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mpt.algorithms.rounding import reaches
from mpt.checkpoint.reading import Checkpoint
from mpt.config.rl import RLConfig
from mpt.data.history import PromptHistory, PromptRecord, Visit
from mpt.data.order import RowOrder
from mpt.errors import require
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Shard
from mpt.reporting.metrics import Metrics
from mpt.training.length import DataProgress
from mpt.training.rl.scoring import ScoredBatch

FILES = "prompts.history"
_TENSOR = "visited"
_MOST_SCANNED_AT_ONCE = 1 << 20


class Curriculum:
    """It is the same on all ranks that generate.

    A solved prompt keeps its positions in the data order, and they are passed over. So a group's id is still a
    position, which alone decides its prompt and its seed.
    """

    def __init__(self, config: RLConfig, order: RowOrder, rows: int, layout: Layout) -> None:
        """`rows` counts the whole training set, also the sources that `order` leaves out."""
        self._config = config
        self._order = order
        self._rows = rows
        self._layout = layout
        self.history = PromptHistory(rows)
        self._solved = 0
        self._skipped = 0
        # The position after each of the latest batches. All but the first are still being sampled.
        self._batch_ends = deque([0], maxlen=config.rollout.max_staleness + 1)

    @property
    def progress(self) -> DataProgress:
        return DataProgress(len(self._order), self._config.rollout.prompts_per_step, self._batch_ends[0], self._solved)

    def next_groups(self, start: int, count: int) -> list[int]:
        """The first `count` positions from `start` on whose prompts are to be sampled."""
        require(not self.progress.is_exhausted, "Every prompt is solved, so data.skip_solved_after leaves none.")
        positions = self._unsolved_positions(start, count) if self._solved else itertools.count(start)
        groups = list(itertools.islice(positions, count))
        self._batch_ends.append(groups[-1] + 1)
        self._skipped += groups[-1] + 1 - start - count
        return groups

    def rows(self, groups: Sequence[int]) -> list[int]:
        """The row of each group's prompt. The groups must rise."""
        return self._order.rows(groups).tolist()

    def expected_tokens(self, groups: list[int]) -> list[int]:
        """The mean length of the answers on the last visit to each group's prompt, or 0. The groups must rise."""
        return [self.history[row].mean_length for row in self.rows(groups)]

    def observe(self, batches: Iterable[ScoredBatch]) -> None:
        """Every rank calls this once in a step, with all that its replica has sampled and scored."""
        own = {group: visit for batch in batches for group, visit in self._visits(batch)}
        by_group = {group: visit for share in self._layout.dp.gather_objects(own) for group, visit in share.items()}
        visits = [by_group[group] for group in sorted(by_group)]
        rows = np.unique(np.array([visit.row for visit in visits], np.int64))
        solved_before = int(self._are_solved(rows).sum())
        self.history.record_step(visits)
        self._solved += int(self._are_solved(rows).sum()) - solved_before

    def take_metrics(self) -> Metrics:
        metrics: Metrics = {"train/epoch": self.progress.position / len(self._order)}
        if self._config.data.skip_solved_after:
            metrics |= {"data/solved_share": self._solved / len(self._order), "data/skipped": self._skipped}
        self._skipped = 0
        return metrics

    def state(self) -> dict[str, Any]:
        recent = [[row, *record] for row, record in self.history.recent.items()]
        return {"batch_ends": list(self._batch_ends), "solved": self._solved, "recent": recent}

    def restore(self, state: Mapping[str, Any] | None, position: int, is_resume: bool) -> None:
        """A run that starts from another's checkpoint may have other data or rewards, so its history starts empty."""
        rollout = self._config.rollout
        self._skipped = 0
        self._batch_ends.clear()
        if state and is_resume:
            self._batch_ends.extend(state["batch_ends"])
            self._solved = state["solved"]
            self.history.recent = {row: PromptRecord(*record) for row, *record in state["recent"]}
            return
        ahead = rollout.max_staleness if is_resume else 0
        self._batch_ends.extend(position - batches * rollout.prompts_per_step for batches in range(ahead, -1, -1))
        self._solved = 0
        self.history = PromptHistory(self._rows)

    def tensors(self) -> Callable[[], dict[str, list[Shard]]]:
        """A function that gives this rank's part of a checkpoint of the present step."""
        if not self._layout.world.is_first:
            return dict
        visited = self.history.snapshot()

        def shards() -> dict[str, list[Shard]]:
            table = torch.from_numpy(visited())
            return {FILES: [Shard(_TENSOR, tuple(table.shape), (0, 0), table)]} if len(table) else {}

        return shards

    def load_history(self, checkpoint: Checkpoint) -> None:
        """On a resume, after `restore`."""
        recent = self.history.recent
        self.history = PromptHistory(self._rows)
        self.history.recent = recent
        stored = checkpoint.tensors(FILES)
        if _TENSOR in stored.shapes:
            self.history.load(stored.whole(_TENSOR, torch.int64).numpy())

    def _are_solved(self, rows: np.ndarray) -> np.ndarray:
        return self.history.solved_streaks(rows) >= (self._config.data.skip_solved_after or np.inf)

    def _unsolved_positions(self, start: int, count: int) -> Iterator[int]:
        while True:
            positions = np.arange(start, start + count)
            yield from positions[~self._are_solved(self._order.rows(positions))].tolist()
            start += count
            count = min(2 * count, _MOST_SCANNED_AT_ONCE)

    def _visits(self, batch: ScoredBatch) -> Iterator[tuple[int, Visit]]:
        """A sample with no reward, such as that of a failed episode, has not solved its prompt."""
        enough = self._config.data.solved_reward
        for group, places in batch.groups().items():
            rewards = [batch.scores.total[place] for place in places]
            is_solved = all(reward is not None and reaches(reward, enough) for reward in rewards)
            lengths = [len(batch.samples[place].completion_ids) for place in places]
            yield group, Visit(int(self._order.rows([group])[0]), is_solved, lengths)
