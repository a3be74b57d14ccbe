"""The server's side of the engine. Other threads reach the engine only through its inbox."""

import contextlib
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from mpt.errors import UsageError
from mpt.generation.engine import Engine
from mpt.generation.leader import LeaderLoop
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


class Order(NamedTuple):
    """A call of one of the worker's methods."""

    method: str
    arguments: tuple[Any, ...]


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.replica = engine, engine.model.layout.replica
        self.report: Callable[[list[Progress]], object] = lambda _: None
        self._inbox: queue.SimpleQueue[tuple[Order, Future]] = queue.SimpleQueue()
        self._loop = LeaderLoop(engine, self.replica, self._carry_out)
        # The futures of this round's orders. Only the first rank has any.
        self._futures: list[Future] = []
        self._jobs: dict[int, list[Generation]] = {}
        self._owners: dict[Generation, tuple[int, int, bool]] = {}
        self._dropped: list[Generation] = []
        self._reloader = Reloader(engine)
        self._take_stock()

    def send(self, method: Callable[..., Any], *arguments: Any) -> Future:
        """On the first rank: has every rank call one of the methods below, between two steps."""
        future = Future[Any]()
        self._inbox.put((Order(method.__name__, arguments), future))
        return future

    def run(self) -> None:
        """Every rank calls this. It returns on all of them once any has called `stop`."""
        with self.engine.tracked_weights():
            if not self.replica.is_first:
                self._loop.follow()
                return
            while (grown := self._loop.step(self._collect_orders())) is not None:
                self._take_stock()
                self._report_progress(grown)

    def add(self, ticket: int, job: Job) -> None:
        assert job.sampling
        options = job.sampling, job.seed, job.sample_index, job.generated
        groups = [self.engine.add(prompt, *options, cache_salt=job.cache_salt) for prompt in job.prompts]
        self._jobs[ticket] = [generation for group in groups for generation in group]
        for generation in self._jobs[ticket]:
            generation.routes_from = job.routes_from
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
        """Safe on any rank, and in a signal handler."""
        self._loop.is_stopping = True

    def _collect_orders(self) -> list[Order]:
        received = []
        may_wait = self.engine.is_idle and not self._loop.is_stopping
        with contextlib.suppress(queue.Empty):
            received.append(self._inbox.get(may_wait, HEARTBEAT_SECONDS))
            # A forward pass ends the round, so that decoding goes on between those of a long request.
            while received[-1][0].method != self.score.__name__:
                received.append(self._inbox.get_nowait())
        wanted = [(order, future) for order, future in received if future.set_running_or_notify_cancel()]
        self._futures = [future for _, future in wanted]
        return [order for order, _ in wanted]

    def _carry_out(self, orders: list[Order]) -> None:
        for place, order in enumerate(orders):
            future = self._futures[place] if self.replica.is_first else Future()
            try:
                future.set_result(getattr(self, order.method)(*order.arguments))
            except UsageError as error:
                future.set_exception(error)
        # Cancelling walks the whole queue, so one call serves all the clients that have left.
        self.engine.cancel(self._dropped)
        self._dropped.clear()

    def _report_progress(self, grown: list[Generation]) -> None:
        news = []
        for generation in grown:
            ticket, choice, is_incremental = self._owners[generation]
            if is_incremental or generation.finish_reason:
                news.append(Progress(ticket, choice, generation, len(generation.tokens), generation.finish_reason))
        if news:
            self.report(news)

    def _take_stock(self) -> None:
        engine, cache = self.engine, self.engine.cache
        self.health: dict[str, Any] = {
            "weight_version": engine.version,
            "weight_run": self._reloader.run,
            "running": len(engine.scheduler.running),
            "waiting": len(engine.scheduler.waiting),
            "cached_tokens": engine.cached_tokens,
            "cache_pages": cache.limit,
            "free_pages": engine.free_pages,
            "vocab_size": engine.model.config.vocab_size,
            "max_positions": engine.model.config.max_positions,
        }
