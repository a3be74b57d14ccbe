"""The event loop and the worker processes on which a run's reward functions score groups during generation."""

import weakref
from collections.abc import Sequence

from mpt.config.reward import RewardConfig
from mpt.rewards.call import RewardCall
from mpt.rewards.event_loop import EventLoop
from mpt.rewards.function import Place, RewardFunction
from mpt.rewards.pending import Pending
from mpt.rewards.workers.messages import Setup
from mpt.rewards.workers.pool import WorkerPool


class BackgroundCalls:
    """Both end with `close`, or else when this object is collected or Python exits."""

    def __init__(self, config: RewardConfig, functions: Sequence[RewardFunction], workers: int) -> None:
        """`workers` is this rank's share of `reward.workers`. They start at once, and nothing waits for them here."""
        self.loop = EventLoop(config)
        self._has_workers = config.workers > 0
        self._in_workers = [function for function in functions if self.place(function) is Place.WORKER]
        self._pool: WorkerPool | None = None
        if self._in_workers:
            # Ranks without workers do this too, so that all refuse a function that cannot be sent.
            setup = Setup.of(self._in_workers)
            self._pool = WorkerPool(setup, workers, config) if workers else None
        self.close = weakref.finalize(self, _close, self.loop, self._pool)

    def place(self, function: RewardFunction) -> Place:
        return function.place(self._has_workers)

    def wait_for_workers(self) -> str | None:
        """Returns why a worker could not load the functions, if one could not."""
        problem = self._pool.wait_until_ready() if self._pool else None
        if problem:
            self.close()
        return problem

    def submit(self, function: RewardFunction, call: RewardCall) -> Pending:
        if function.is_async:
            return self.loop.submit(function.target, call)
        assert self._pool
        return self._pool.submit(self._in_workers.index(function), call)


def _close(loop: EventLoop, pool: WorkerPool | None) -> None:
    loop.close()
    if pool:
        pool.close()
