"""Decides which finished groups a step trains on, so that none becomes too stale."""

from collections import Counter
from collections.abc import Sequence

from mpt.data.sample import Sample

Batch = dict[int, list[Sample]]
"""The samples of some groups, by rising id."""


class Backlog:
    """The groups that a replica has under way. A group's deadline is the last step that may train on it."""

    def __init__(self) -> None:
        self.deadlines: dict[int, int] = {}
        self.finished: Batch = {}
        # There are few distinct deadlines, so these counts let a step say no without looking at the groups.
        self._groups_by_deadline: Counter[int] = Counter()
        self._finished_by_deadline: Counter[int] = Counter()

    def add(self, group: int, deadline: int) -> None:
        self.deadlines[group] = deadline
        self._groups_by_deadline[deadline] += 1

    def finish(self, group: int, samples: list[Sample]) -> None:
        self.finished[group] = samples
        self._finished_by_deadline[self.deadlines[group]] += 1

    def counts(self, step: int, max_staleness: int) -> list[int]:
        """For each deadline from `step` on: the number of groups, and then that of the finished ones."""
        counts = [0] * 2 * (max_staleness + 1)
        for deadline, groups in self._groups_by_deadline.items():
            place = 2 * min(max(0, deadline - step), max_staleness)
            counts[place] += groups
            counts[place + 1] += self._finished_by_deadline[deadline]
        return counts

    def take(self, count: int) -> Batch:
        """Removes the most urgent finished groups."""
        by_urgency = sorted(self.finished, key=lambda group: (self.deadlines[group], group))
        chosen = sorted(by_urgency[:count])
        taken = Counter(self.deadlines.pop(group) for group in chosen)
        self._groups_by_deadline -= taken
        self._finished_by_deadline -= taken
        return {group: self.finished.pop(group) for group in chosen}


def deliveries(counts: Sequence[Sequence[int]], size: int) -> list[int] | None:
    """How many groups each backlog gives to a batch of `size`, from their `counts`.

    Returns None unless a batch is ready, and later steps of `size` groups can still meet the other groups' deadlines.
    """
    totals = [sum(column) for column in zip(*counts, strict=True)]
    taken: list[int] = []
    left_over = 0
    for steps_left, (groups, finished) in enumerate(zip(totals[::2], totals[1::2], strict=True)):
        taken.append(min(size - sum(taken), finished))
        left_over += groups - taken[-1]
        if left_over > steps_left * size:
            return None
    if sum(taken) < size:
        return None
    given = [0] * len(counts)
    for steps_left, count in enumerate(taken):
        # Among equally urgent groups, the backlogs take turns.
        turns = sorted((turn, backlog) for backlog, own in enumerate(counts) for turn in range(own[2 * steps_left + 1]))
        for _, backlog in turns[:count]:
            given[backlog] += 1
    return given
