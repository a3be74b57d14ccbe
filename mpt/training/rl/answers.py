"""Keeps answers from each prompt's last visit, from which the engine drafts on the next."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from mpt.checkpoint.reading import Checkpoint
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Shard
from mpt.training.rl.curriculum import Curriculum
from mpt.training.rl.scoring import ScoredBatch

FILES = "prompts.answers"
ANSWERS_PER_PROMPT = 2
MOST_TOKENS_PER_ANSWER = 8192
# These bound one replica's part.
MOST_TOKENS = 1 << 22
MOST_PROMPTS = 1 << 14

Answers = list[np.ndarray]


@dataclass
class _Contents:
    position: int
    """The position in the data order after the last step that they include."""
    by_row: dict[int, Answers] = field(default_factory=dict)
    tokens: int = 0

    def put(self, row: int, answers: Answers) -> None:
        """When they are full, the old rows stay. In epochs, the row that was used longest ago is needed soonest."""
        self.tokens -= sum(map(len, self.by_row.pop(row, ())))
        tokens = sum(map(len, answers))
        if answers and self.tokens + tokens <= MOST_TOKENS and len(self.by_row) < MOST_PROMPTS:
            self.by_row[row] = answers
            self.tokens += tokens


class AnswerStore:
    """The rows are partitioned over the replicas, and all ranks of a replica hold the same ones.

    Drafts change the rounding, so the store is part of a checkpoint. A step changes a copy of the contents.
    """

    def __init__(self, curriculum: Curriculum, layout: Layout) -> None:
        self._curriculum = curriculum
        self._layout = layout
        self._tensor = f"replica_{layout.dp.rank}_of_{layout.dp.size}"
        self._contents = self._before_last_step = _Contents(0)

    def fetch(self, groups: Sequence[int]) -> dict[int, Answers]:
        """The earlier answers of those of these rising groups that have any. All replicas call this together."""
        dp = self._layout.dp
        rows = self._curriculum.rows(groups)
        wanted = defaultdict(list)
        for row in rows:
            if self._curriculum.history[row].visits:
                wanted[row % dp.size].append(row)
        if not any(dp.largest([len(wanted)])):
            return {}
        asked = dp.exchange([wanted.get(rank) for rank in range(dp.size)])
        held = self._contents.by_row
        replies = dp.exchange([{row: held[row] for row in own if row in held} if own else None for own in asked])
        found = {row: answers for reply in replies if reply for row, answers in reply.items()}
        return {group: found[row] for group, row in zip(groups, rows, strict=True) if row in found}

    def observe(self, batches: Iterable[ScoredBatch], position: int) -> None:
        """Every rank calls this once in a step, with all that its replica has scored."""
        dp = self._layout.dp
        own = {group: answers for batch in batches for group, answers in _best_answers(batch)}
        groups = sorted(own)
        outgoing = defaultdict(list)
        for group, row in zip(groups, self._curriculum.rows(groups), strict=True):
            outgoing[row % dp.size].append((group, row, own[group]))
        shares = dp.exchange([outgoing.get(rank) for rank in range(dp.size)])
        visits = [visit for share in shares for visit in share or ()]
        before = self._before_last_step = self._contents
        self._contents = _Contents(position, dict(before.by_row), before.tokens)
        for _, row, answers in sorted(visits, key=lambda visit: visit[0]):
            self._contents.put(row, answers)

    def restore(self, position: int, is_resume: bool) -> None:
        """Goes back to before a step that has failed. Any other position starts empty, until `load`."""
        known = (each for each in (self._contents, self._before_last_step) if is_resume and each.position == position)
        self._contents = self._before_last_step = next(known, _Contents(position))

    def tensors(self) -> Callable[[], dict[str, list[Shard]]]:
        """A function that gives this rank's part of a checkpoint. Each answer is its row, its length and its tokens."""
        by_row = self._contents.by_row
        if not (by_row and self._layout.replica.is_first):
            return dict

        def shards() -> dict[str, list[Shard]]:
            parts = [part for row, answers in by_row.items() for each in answers for part in ([row, len(each)], each)]
            joined = torch.from_numpy(np.concatenate(parts, dtype=np.int32))
            return {FILES: [Shard(self._tensor, tuple(joined.shape), (0,), joined)]}

        return shards

    def load(self, checkpoint: Checkpoint) -> None:
        """After `restore`. With another number of replicas the rounding changes anyway, and the store starts empty."""
        self._contents = self._before_last_step = _Contents(self._contents.position)
        stored = checkpoint.tensors(FILES)
        if self._tensor not in stored.shapes:
            return
        joined = stored.whole(self._tensor, torch.int32).numpy()
        by_row = defaultdict(list)
        start = 0
        while start < len(joined):
            row, length = joined[start : start + 2].tolist()
            by_row[row].append(joined[start + 2 : start + 2 + length].copy())
            start += 2 + length
        for row, answers in by_row.items():
            self._contents.put(row, answers)


def _best_answers(batch: ScoredBatch) -> Iterator[tuple[int, Answers]]:
    """The update makes the answers with the highest rewards likelier."""
    rewards = [-np.inf if reward is None else reward for reward in batch.scores.total]
    for group, places in batch.groups().items():
        best = sorted(places, key=rewards.__getitem__, reverse=True)[:ANSWERS_PER_PROMPT]
        yield group, [batch.samples[place].completion_ids[:MOST_TOKENS_PER_ANSWER].astype(np.int32) for place in best]
