"""How partial and multi-turn rollouts talk to an engine: one chunk of one sample at a time, from coroutines."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from mpt.config.generation import SamplingConfig
from mpt.parallel.axis import Axis
from mpt.rollout.interface import RolloutEngine

T = TypeVar("T")
Key = tuple[int, int, int]
"""The same for all chunks of one turn: the numbers of the request, of the sample in it and of the turn."""
# More turns of the event loop than a result takes to reach its coroutine and come back as the next request.
SETTLING_TURNS = 8


@dataclass(frozen=True)
class Chunk:
    """Asks for up to `size` more tokens after `ids`. `sampling.max_new_tokens` is all that the turn has left."""

    ids: list[int]
    generated: int
    """How many of the last ids this turn sampled; a stop string may begin in them."""
    size: int
    sampling: SamplingConfig
    seed: int
    index: int
    """The sample's place in its group, which with `seed` decides its random numbers."""
    key: Key


@dataclass(frozen=True)
class Piece:
    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    has_stopped: bool


class BackgroundLoop:
    """An event loop on its own thread, so that requests and tools carry on while the trainer computes."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="rollouts", daemon=True)
        self._thread.start()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def call(self, function: Callable[[], T], timeout: float | None = None) -> T:
        """Runs `function` on the loop, once the coroutines that are ready have got as far as they can."""

        async def settled() -> T:
            for _ in range(SETTLING_TURNS):
                await asyncio.sleep(0)
            return function()

        return self.spawn(settled()).result(timeout)

    def close(self, clean_up: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        def cancel_all() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        if not self.loop.is_closed():
            self.call(cancel_all)
            self.call(lambda: None)
            if clean_up:
                self.spawn(clean_up()).result()
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()


class Channel(ABC):
    """One manager's way to an engine. Only the first rank of a replica asks for chunks."""

    def __init__(self, background: BackgroundLoop, replica: Axis) -> None:
        self.background, self.replica = background, replica

    @abstractmethod
    async def generate(self, chunk: Chunk) -> Piece:
        """Can return fewer tokens than were asked for, even none, without having stopped."""

    @abstractmethod
    def advance(self) -> None:
        """Lets generation make some progress."""

    def drive(self, work: Callable[[], T]) -> T:
        """All ranks of the replica call this. The first runs `work`, and all get its result."""
        return self.replica.broadcast_object(work() if self.replica.is_first else None)  # type: ignore[return-value]


class ChunkedEngine(RolloutEngine):
    @abstractmethod
    def channel(self) -> Channel: ...
