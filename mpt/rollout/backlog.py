"""Decides which finished groups a step trains on, so that none becomes too stale."""

from collections import Counter

from mpt.data.sample import Sample


class Backlog:
    """The groups that a replica has under way. A group's deadline is the last step that may train on it."""

    def __init__(self) -> None:
        self.deadlines: dict[int, int] = {}
        self.finished: dict[int, list[Sample]] = {}
        # There are few distinct deadlines, so these counts let `take` say no without looking at the groups.
        self._groups_by_deadline: Counter[int] = Counter()
        self._finished_by_deadline: Counter[int] = Counter()

    def add(self, group: int, deadline: int) -> None:
        self.deadlines[group] = deadline
        self._groups_by_deadline[deadline] += 1

    def finish(self, group: int, samples: list[Sample]) -> None:
        self.finished[group] = samples
        self._finished_by_deadline[self.deadlines[group]] += 1

    def take(self, size: int, step: int) -> dict[int, list[Sample]] | None:
        """Removes the `size` most urgent finished groups. Returns None if the step must wait for more to finish."""
        if not self._can_take(size, step):
            return None
        by_urgency = sorted(self.finished, key=lambda group: (self.deadlines[group], group))
        chosen = sorted(by_urgency[:size])
        taken = Counter(self.deadlines.pop(group) for group in chosen)
        self._groups_by_deadline -= taken
        self._finished_by_deadline -= taken
        return {group: self.finished.pop(group) for group in chosen}

    def _can_take(self, size: int, step: int) -> bool:
        """Whether a batch is ready, and later steps of `size` groups can still meet the other groups' deadlines."""
        missing = size
        left_over = 0
        for deadline, groups in sorted(self._groups_by_deadline.items()):
            taken = min(missing, self._finished_by_deadline[deadline])
            missing -= taken
            left_over += groups - taken
            if left_over > max(0, deadline - step) * size:
                return False
        return missing == 0
