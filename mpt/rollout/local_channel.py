"""Chunks from the engine on the training shards. The replica's other ranks mirror what the first one does to it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from mpt.errors import require
from mpt.generation.engine import Engine
from mpt.generation.scheduler import Generation
from mpt.rollout.chunks import BackgroundLoop, Channel, Chunk, Key, Piece

T = TypeVar("T")
IDLE_SECONDS = 0.001


class LocalChannel(Channel):
    """A sample keeps decoding past the end of a chunk, so asking for the next one costs nothing."""

    def __init__(self, engine: Engine, background: BackgroundLoop, timeout: float, rest: Callable[[], None]) -> None:
        """`rest` is called when the channel has left the engine idle."""
        super().__init__(background, engine.model.layout.replica)
        self.engine, self.timeout, self.rest = engine, timeout, rest
        self._asked: dict[Key, tuple[Chunk, Future[Piece]]] = {}
        self._live: dict[Key, Generation] = {}
        self._handed: dict[Key, int] = {}

    async def generate(self, chunk: Chunk) -> Piece:
        self._asked[chunk.key] = chunk, (future := Future[Piece]())
        try:
            return await asyncio.wrap_future(future)
        finally:
            del self._asked[chunk.key]

    def advance(self) -> None:
        require(self.replica.is_first, "With TP or PP, run the manager inside its drive().")
        asked = self._settled_requests()
        new = [chunk for chunk, _ in asked if chunk.key not in self._live]
        if new or not self.engine.is_idle:
            self._step(self.replica.broadcast_object(new))
        else:
            time.sleep(IDLE_SECONDS)
        for chunk, future in asked:
            generation = self._live[chunk.key]
            if generation.finish_reason or len(generation.tokens) >= self._handed[chunk.key] + chunk.size:
                self._answer(chunk, future)

    def drive(self, work: Callable[[], T]) -> T:
        def lead() -> T:
            result = work()
            # The weights are about to change. With every token handed over, a checkpoint holds all that there is.
            while asked := [pair for pair in self._settled_requests() if self._has_news(pair[0].key)]:
                for chunk, future in asked:
                    self._answer(chunk, future)
            self.replica.broadcast_object(None)
            return result

        try:
            while not self.replica.is_first and (new := self.replica.broadcast_object(list[Chunk]())) is not None:
                self._step(new)
            result = super().drive(lead)
        finally:
            self.engine.cancel(list(self._live.values()))
            self._live.clear()
            self._handed.clear()
        # Not after an error: this can take a collective, and the other ranks would be waiting in another.
        self.rest()
        return result

    def _settled_requests(self) -> list[tuple[Chunk, Future[Piece]]]:
        asked = self.background.call(lambda: [self._asked[key] for key in sorted(self._asked)], self.timeout)
        return [(chunk, future) for chunk, future in asked if not future.done()]

    def _has_news(self, key: Key) -> bool:
        return key in self._live and len(self._live[key].tokens) > self._handed[key]

    def _step(self, new: list[Chunk]) -> None:
        for chunk in new:
            sampling = replace(chunk.sampling, n_samples_per_prompt=1)
            (generation,) = self.engine.add(chunk.ids, sampling, chunk.seed, chunk.index, chunk.generated)
            self._live[chunk.key], self._handed[chunk.key] = generation, 0
        self.engine.step()

    def _answer(self, chunk: Chunk, future: Future[Piece]) -> None:
        generation, start = self._live[chunk.key], self._handed[chunk.key]
        own = slice(start, stop := min(start + chunk.size, len(generation.tokens)))
        self._handed[chunk.key] = stop
        is_over = bool(generation.finish_reason) and stop == len(generation.tokens)
        if is_over:
            del self._live[chunk.key], self._handed[chunk.key]
        has_stopped = is_over and generation.finish_reason == "stop"
        if future.set_running_or_notify_cancel():
            future.set_result(
                Piece(generation.tokens[own], generation.logprobs[own], generation.versions[own], has_stopped)
            )
