"""The stream of ranks that only generate. They have nothing else to do, so they go on sampling whenever they wait."""

from collections.abc import Callable

import torch

from mpt.data.sample import Sample
from mpt.parallel.axis import Axis, wait_for
from mpt.rollout.backlog import Batch
from mpt.rollout.local_channel import LocalChannel
from mpt.rollout.runner import EpisodeRunner, GroupListener
from mpt.rollout.stream import RolloutStream


class AheadStream(RolloutStream):
    """For `max_staleness` above 0. In each step, `take` is followed by `run_ahead`, on the same weights and cache.

    All of it runs on the main thread, so no collective of the engine can cross one of the step.
    """

    def take(self, step: int, on_group: GroupListener | None = None) -> list[Sample]:
        self._channel.stays_in_engine = True
        samples = super().take(step, on_group)
        if self.layout.dp.size > 1:
            self._generate_until_all_come(self.layout.dp, on_group, lambda: False)
        return samples

    def run_ahead(
        self, ranks: Axis, on_group: GroupListener | None, is_stopping: Callable[[], bool], ends_step: bool
    ) -> None:
        """Samples the later batches until the other `ranks` have called `arrive`.

        With `ends_step`, the weights may change next, and the samples are then ready for a checkpoint.
        """
        self._channel.stays_in_engine = not ends_step
        self._generate_until_all_come(ranks, on_group, is_stopping)

    @property
    def _channel(self) -> LocalChannel:
        assert self._runner_ahead and isinstance(self._runner_ahead.channel, LocalChannel)
        return self._runner_ahead.channel

    def _next_batch(self, runner: EpisodeRunner, step: int, on_group: GroupListener | None) -> Batch:
        # A batch that is ready leaves at once. The engine's next step, which reads all samples anew, can come later.
        batch = self._quota.take_ready(self._backlog, step)
        return super()._next_batch(runner, step, on_group) if batch is None else batch

    def _work_clock(self) -> None:
        """How far this stream has come depends on timing in any case."""

    def _generate_until_all_come(
        self, ranks: Axis, on_group: GroupListener | None, is_stopping: Callable[[], bool]
    ) -> None:
        runner = self._runner_ahead
        assert runner
        meeting = arrive(ranks)

        def work() -> None:
            while not (runner.is_idle or meeting.is_completed() or is_stopping()):
                runner.advance()
                # A stop signal also kills the processes of tools. An episode that is not collected starts again.
                if not is_stopping():
                    self._collect_finished(runner, on_group)

        tool_seconds = runner.tool_seconds
        runner.channel.drive(work)
        # The step was waiting for other ranks meanwhile, and not for these tools.
        runner.tool_seconds = tool_seconds
        wait_for(meeting)


def arrive(ranks: Axis) -> torch.distributed.Work:
    """A barrier on the host that does not block. The caller must wait for it before its next use of `ranks`."""
    return ranks.start_sum_(torch.zeros(1))
