"""Generates groups of samples in chunks, on either engine, while the weights may change."""

import asyncio
import functools
import inspect
import itertools
import json
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.data.sample import Sample
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError, require
from mpt.rollout.chunks import Chunk, ChunkedEngine, Piece
from mpt.rollout.episode import BudgetSpent, Episode, Progress
from mpt.rollout.interface import RolloutEngine
from mpt.seeds import derive_seed

EpisodeFunction = Callable[[Episode], Awaitable[dict[str, Any] | None]]


class PartialRequest(NamedTuple):
    """A plain tuple of the first three will do."""

    id: Hashable
    prompt: Sequence[int] | np.ndarray | Prompt
    sampling: SamplingConfig
    seed: int | None = None
    progress: Sequence[Progress] = ()
    """What each sample already has, from `PartialRolloutManager.progress`."""


class PartialReply(NamedTuple):
    id: Hashable
    samples: list[Sample]


class PartialRolloutManager:
    """Put requests on `request_queue`, and call `run_step` until their replies are on `reply_queue`.

    With `function`, each sample is an episode that this async function runs.
    """

    def __init__(
        self,
        engine: RolloutEngine,
        request_queue: Any = None,
        reply_queue: Any = None,
        new_tokens_per_chunk: int = 256,
        *,
        function: EpisodeFunction | None = None,
        tokenizer: Tokenizer | None = None,
        renderer: ChatRenderer | None = None,
        timeout: float = 600,
    ) -> None:
        if not isinstance(engine, ChunkedEngine):
            raise UsageError(
                f"Partial and multi-turn rollouts need the hybrid or the remote engine, not {engine.name}."
            )
        require(new_tokens_per_chunk >= 1, "new_tokens_per_chunk must be at least 1.")
        require(not function or inspect.iscoroutinefunction(function), "rollout.function must be an async function.")
        self.request_queue = SimpleQueue() if request_queue is None else request_queue
        self.reply_queue = SimpleQueue() if reply_queue is None else reply_queue
        self.channel, self.chunk_size = engine.channel(), new_tokens_per_chunk
        self.function, self.timeout = function, timeout
        self.renderer = renderer or (ChatRenderer(tokenizer) if tokenizer else None)
        self.drive = self.channel.drive
        self.chunk_requests = 0
        self._groups: dict[Hashable, tuple[Prompt, list[Episode], Future[Any]]] = {}
        self._serials = itertools.count()

    @property
    def is_idle(self) -> bool:
        return not self._groups and self.request_queue.empty()

    def run_step(self) -> None:
        """Starts the queued requests, lets the engine work, and queues a reply for each group that is whole."""
        requests = []
        while not self.request_queue.empty():
            requests.append(PartialRequest(*self.request_queue.get()))
        for request in requests:
            self._start(request)
        try:
            self.channel.advance()
            done = self.channel.background.call(self._finished_groups, self.timeout)
        except TimeoutError:
            raise self._overdue() from None
        for id in done:
            prompt, episodes, task = self._groups.pop(id)
            task.result()
            group = id if isinstance(id, int) else derive_seed(repr(id))
            self.reply_queue.put(PartialReply(id, [each.progress.sample(prompt.ids, group) for each in episodes]))

    def finish(self, requests: Sequence[PartialRequest]) -> list[Sample]:
        """The samples of these requests, in their order. Every rank of the replica calls this."""

        def work() -> list[Sample]:
            for request in requests:
                self.request_queue.put(request)
            try:
                while not self.is_idle:
                    self.run_step()
            finally:
                self.cancel()
            replies = dict(self.reply_queue.get() for _ in requests)
            return [sample for request in requests for sample in replies[request[0]]]

        return self.drive(work)

    def progress(self) -> dict[Hashable, list[Progress]]:
        """Of the groups that have no reply yet. A function cannot be saved half way, so its episodes count as new."""

        def snapshot() -> dict[Hashable, list[Progress]]:
            return {
                id: [
                    each.progress.snapshot() if each.progress.finish_reason or not self.function else Progress()
                    for each in episodes
                ]
                for id, (_, episodes, _) in self._groups.items()
            }

        try:
            return self.channel.background.call(snapshot, self.timeout)
        except TimeoutError:
            raise self._overdue() from None

    def cancel(self) -> None:
        """Forgets the groups that have no reply yet."""
        for _, _, task in self._groups.values():
            task.cancel()
        self._groups.clear()

    def _start(self, request: PartialRequest) -> None:
        require(request.id not in self._groups, f"A request with the id {request.id!r} is still running.")
        prompt, serial = request.prompt, next(self._serials)
        if not isinstance(prompt, Prompt):
            prompt = Prompt("", np.asarray(prompt, np.int32), {})
        seed = derive_seed(repr(request.id), serial) if request.seed is None else request.seed
        earlier = request.progress or [Progress() for _ in range(request.sampling.n_samples_per_prompt)]
        episodes = [
            Episode(
                prompt, request.sampling, self.renderer, functools.partial(self._ask, seed, (serial, index)), progress
            )
            for index, progress in enumerate(earlier)
        ]

        async def run_group() -> None:
            await asyncio.gather(*(self._run(episode) for episode in episodes if not episode.progress.finish_reason))

        self._groups[request.id] = prompt, episodes, self.channel.background.spawn(run_group())

    async def _ask(
        self, seed: int, sample: tuple[int, int], turn: int, ids: list[int], generated: int, rest: SamplingConfig
    ) -> Piece:
        self.chunk_requests += 1
        size = min(self.chunk_size, rest.max_new_tokens)
        return await self.channel.generate(Chunk(ids, generated, size, rest, seed, sample[1], (*sample, turn)))

    async def _run(self, episode: Episode) -> None:
        progress = episode.progress
        if self.function is None:
            await episode.sample_turn(0, len(progress.tokens) + episode.tokens_left)
        else:
            episode.working_since = time.monotonic()
            try:
                progress.columns = _checked_columns(await self.function(episode))
            except BudgetSpent:
                pass
            finally:
                episode.working_since = None
        progress.finish_reason = "length" if episode.was_cut else "stop"

    def _finished_groups(self) -> list[Hashable]:
        deadline = time.monotonic() - self.timeout
        for _, episodes, _ in self._groups.values() if self.function else ():
            if any(each.working_since and each.working_since < deadline for each in episodes):
                raise self._overdue()
        return [id for id, (_, _, task) in self._groups.items() if task.done()]

    def _overdue(self) -> UsageError:
        return UsageError(f"rollout.function went over rollout.timeout={self.timeout:g} seconds without generating.")


def _checked_columns(result: Any) -> dict[str, Any]:
    try:
        return json.loads(json.dumps({} if result is None else {**result}))
    except TypeError as error:
        raise UsageError(f"rollout.function must return None or a dict that JSON can hold: {error}") from None
