"""The loop that every rank runs. Other threads reach the engine only through its inbox."""

import contextlib
import queue
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from mpt.errors import UsageError
from mpt.generation.engine import Engine
from mpt.generation.scheduler import Generation
from mpt.generation.server.reloading import Reloader
from mpt.generation.server.request import Job
from mpt.generation.server.scoring import Score, score_tokens

# An idle first rank reports to the others this often, far within any collective's time-out.
HEARTBEAT_SECONDS = 0.25


class Progress(NamedTuple):
    """A choice has reached `count` tokens. So many items of its lists are safe to read from any thread."""

    ticket: int
    choice: int
    generation: Generation
    count: int  # type: ignore[assignment]
    finish_reason: str | None


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.replica = engine, engine.model.layout.replica
        self.report: Callable[[list[Progress]], object] = lambda _: None
        self._inbox: queue.SimpleQueue[tuple[str, tuple[Any, ...], Future]] = queue.SimpleQueue()
        self._jobs: dict[int, list[Generation]] = {}
        self._owners: dict[Generation, tuple[int, int, bool]] = {}
        self._dropped: list[Generation] = []
        self._reloader = Reloader(engine)
        self._is_stopping = False
        self._take_stock()

    def send(self, method: Callable[..., Any], *arguments: Any) -> Future:
        """Has every rank call one of the methods below, between two steps. Safe in a signal handler."""
        self._inbox.put((method.__name__, arguments, future := Future[Any]()))
        return future

    def run(self) -> None:
        while not self._is_stopping:
            own = self._collect()
            orders = chain.from_iterable(self.replica.gather_objects([order[:2] for order in own]))
            # The first rank's orders come first, and only its futures are awaited.
            for (name, arguments), future in zip_longest(orders, [order[2] for order in own], fillvalue=None):  # type: ignore[misc]
                self._obey(name, arguments, future or Future())
            # Cancelling walks the whole queue, so one call serves all the clients that have left.
            self.engine.cancel(self._dropped)
            self._dropped.clear()
            owned = [(row, *self._owners[row]) for row in self.engine.step()]
            self._take_stock()
            news = [
                Progress(ticket, choice, row, len(row.tokens), row.finish_reason)
                for row, ticket, choice, streams in owned
                if streams or row.finish_reason
            ]
            if news:
                self.report(news)

    def add(self, ticket: int, job: Job) -> None:
        assert job.sampling
        options = job.sampling, job.seed, job.sample_index, job.generated, job.session
        self._jobs[ticket] = [each for prompt in job.prompts for each in self.engine.add(prompt, *options)]
        self._owners |= {each: (ticket, choice, job.is_incremental) for choice, each in enumerate(self._jobs[ticket])}

    def drop(self, ticket: int) -> None:
        for generation in self._jobs.pop(ticket, []):
            self._dropped.append(generation)
            del self._owners[generation]

    def score(self, ids: np.ndarray, start: int, top: int, temperature: float) -> list[Score]:
        return score_tokens(self.engine.model, ids, start, top, temperature)

    def reload(self, weights_dir: str, path: str, version: int) -> None:
        self._reloader.reload(weights_dir, path, version)
        self.replica.barrier()
        self._take_stock()

    def stop(self) -> None:
        self._is_stopping = True

    def _collect(self) -> list[tuple[str, tuple[Any, ...], Future]]:
        orders = []
        with contextlib.suppress(queue.Empty):
            orders.append(self._inbox.get(self.engine.is_idle and self.replica.is_first, HEARTBEAT_SECONDS))
            # A forward pass ends the round, so that decoding goes on between those of a long request.
            while orders[-1][0] != self.score.__name__:
                orders.append(self._inbox.get_nowait())
        return [order for order in orders if order[2].set_running_or_notify_cancel()]

    def _obey(self, name: str, arguments: tuple[Any, ...], future: Future) -> None:
        try:
            future.set_result(getattr(self, name)(*arguments))
        except UsageError as error:
            future.set_exception(error)

    def _take_stock(self) -> None:
        engine, cache = self.engine, self.engine.cache
        self.health: dict[str, Any] = {
            "weight_version": engine.version,
            "weight_run": self._reloader.run,
            "running": len(engine.scheduler.running),
            "waiting": len(engine.scheduler.waiting),
            "sessions": len(engine.scheduler.parked),
            "cache_pages": cache.limit,
            "free_pages": cache.limit - cache.capacity + len(cache.free),
            "vocab_size": engine.model.config.vocab_size,
            "max_positions": engine.model.config.max_positions,
        }
