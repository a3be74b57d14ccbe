"""In partial rollouts, neighbouring replicas deliver their shares of a batch together, whoever finishes first."""

import itertools
from collections.abc import Callable, Sequence

from mpt.config.rollout import RolloutConfig
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.rollout.backlog import Backlog, Batch, deliveries
from mpt.rollout.meetings import Meetings, WorkClock


class Quota:
    """The first ranks of those replicas make the same calls. Without `rollout.balance`, each is on its own."""

    def __init__(self, config: RolloutConfig, layout: Layout) -> None:
        self._max_staleness = config.max_staleness
        self._members = layout.neighbours if config.balance else Axis()
        dp = layout.dp
        first = dp.rank - self._members.rank
        last = first + self._members.size - 1
        start = Axis(dp.size, first).share(config.prompts_per_step).start
        stop = Axis(dp.size, last).share(config.prompts_per_step).stop
        self._places = slice(start, stop)
        self.size = stop - start
        """The groups that the members start, and deliver, for each batch."""

    @property
    def is_shared(self) -> bool:
        return self._members.size > 1

    def own_groups(self, batches: Sequence[Sequence[int]], backlog: Backlog) -> list[int]:
        """This replica's part of some new batches. Those that have delivered most start most."""
        members = self._members
        lengths = members.gather_objects(len(backlog.deadlines))
        own: list[int] = []
        for batch in batches:
            counts = [0] * members.size
            for _ in range(self.size):
                shortest = lengths.index(min(lengths))
                lengths[shortest] += 1
                counts[shortest] += 1
            own += itertools.islice(batch[self._places], sum(counts[: members.rank]), sum(counts[: members.rank + 1]))
        return own

    def take_ready(self, backlog: Backlog, step: int) -> Batch | None:
        """This replica's part of a batch, if one is ready. It waits for the other members' counts."""
        return self._take(backlog, self._members.gather_objects(backlog.counts(step, self._max_staleness)))

    def take(self, backlog: Backlog, step: int, advance: Callable[[], None], clock: WorkClock | None) -> Batch:
        """Calls `advance` until a batch is ready. Without a clock, that moment may depend on timing."""
        meetings = Meetings(self._members, clock)
        batch = None
        while batch is None:
            advance()
            if not self.is_shared:
                batch = self.take_ready(backlog, step)
            elif meetings.is_due():
                reports = meetings.collect()
                batch = self._take(backlog, reports) if reports else None
                if batch is None:
                    meetings.post(backlog.counts(step, self._max_staleness))
        return batch

    def _take(self, backlog: Backlog, counts: list[list[int]]) -> Batch | None:
        """Groups that have finished since the counts can only make the batch more urgent, so no deadline suffers."""
        given = deliveries(counts, self.size)
        return None if given is None else backlog.take(given[self._members.rank])
