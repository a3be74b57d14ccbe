"""Lets neighbouring replicas agree while they generate, at points that no timing can change.

A replica posts a report at each meeting, and reads all reports at the next one. So it waits only for a neighbour that
is a whole interval behind. Intervals are measured in estimated work, so a replica with a small batch is not held to the
steps of one with a large batch.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from mpt.generation.engine import Engine
from mpt.generation.pass_cost import PassEstimator
from mpt.generation.scheduler import Generation
from mpt.parallel.axis import Axis, wait_for

Reports = list[list[int]]
"""Each neighbour's numbers."""

LEAST_INTERVAL = 4
# An interval is this share of the rollout so far. So a long rollout has few meetings, and a short one is not held up.
INTERVAL_SHARE = 1 / 64


class WorkClock:
    """Counts an engine's work, in units of a decode pass with one short sequence.

    The engines of an EP group must come to each meeting in the same step, or they would wait for each other in
    different collectives. So they count only their passes, which they make together.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._cost = None if engine.lockstep.has_peers else PassEstimator(engine.cache)
        self._passes = engine.decode_passes
        self._prefill_tokens = engine.prefill_tokens

    def of_pass(self, rows: Sequence[Generation]) -> float:
        burst = self._engine.burst
        return self._cost.of(rows, burst).plain / self._cost.least(burst) if self._cost and rows else 1.0

    def of_prefill(self, tokens: int) -> float:
        return tokens * self._cost.per_prefill_token / self._cost.least(self._engine.burst) if self._cost else 0.0

    def of_next_burst(self) -> float:
        return self._engine.burst * self.of_pass(self._engine.scheduler.running)

    def take(self) -> float:
        """The work since the last call."""
        engine = self._engine
        passes = engine.decode_passes - self._passes
        tokens = engine.prefill_tokens - self._prefill_tokens
        self._passes = engine.decode_passes
        self._prefill_tokens = engine.prefill_tokens
        return passes * self.of_pass(engine.scheduler.running) + self.of_prefill(tokens)


class Meetings:
    """For one rollout. Ask `is_due` after each step of the engine, and if so `collect`, and then `post` or stop."""

    def __init__(self, neighbours: Axis, clock: WorkClock | None) -> None:
        """Where timing decides the result anyway, there is no clock. A meeting is then due when the reports are in."""
        self._neighbours = neighbours
        self._clock = clock
        self._pending: tuple[torch.Tensor, dist.Work] | None = None
        self.interval = 0.0
        self._elapsed = 0.0
        self._work_left = 0.0
        self._longest_own_step = 0.0
        self._longest_reported_step = 0

    def is_due(self) -> bool:
        if self._clock is None:
            return self._pending is None or self._pending[1].is_completed()
        work = self._clock.take()
        if self._pending is None:
            # All neighbours read their first prompts at the same time, so that step keeps nobody waiting.
            return True
        self._longest_own_step = max(self._longest_own_step, work)
        # An idle replica has nothing to do before the next meeting.
        self._work_left = self._work_left - work if work else 0.0
        return self._work_left <= 0

    def collect(self) -> Reports:
        """The reports of the meeting before. At the first there are none."""
        if self._pending is None:
            return []
        table, work = self._pending
        self._pending = None
        wait_for(work)
        self._longest_reported_step = int(table[:, 0].max())
        return table[:, 1:].tolist()

    def post(self, report: Sequence[int]) -> None:
        """All neighbours give equally many numbers."""
        step = math.ceil(max(self._longest_own_step, self._clock.of_next_burst())) if self._clock else 0
        self._longest_own_step = 0.0
        self._pending = self._neighbours.start_gather(torch.tensor([[step, *report]], dtype=torch.int64))
        # No step may span a whole interval, or the neighbours would wait for its end. Long prompts make long steps.
        self.interval = max(LEAST_INTERVAL, 2 * max(step, self._longest_reported_step), INTERVAL_SHARE * self._elapsed)
        self._elapsed += self.interval
        self._work_left += self.interval
