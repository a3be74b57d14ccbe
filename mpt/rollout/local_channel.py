"""Samples turns on the engine that reads the training shards."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from mpt.errors import require
from mpt.generation.engine import Engine
from mpt.generation.leader import LeaderLoop
from mpt.generation.scheduler import Generation
from mpt.parallel.axis import Axis
from mpt.rollout.turn import Channel, Chunk, Key, Piece, Turn

T = TypeVar("T")
IDLE_SECONDS = 0.001


@dataclass
class Order:
    """A turn that a channel has taken on."""

    turn: Turn
    future: Future[None]
    channel: Channel
    delivered: int = 0
    """How many tokens of the engine's current generation the turn has received."""

    def deliver(self, generation: Generation, stop: int) -> None:
        """Gives the turn the generation's tokens up to `stop`."""
        new = slice(self.delivered, stop)
        self.delivered = stop
        has_stopped = generation.finish_reason == "stop" and stop == len(generation.tokens)
        piece = Piece(
            generation.tokens[new],
            generation.logprobs[new],
            generation.versions[new],
            has_stopped,
            routes=generation.routes_of(new.start, stop),
            entropy=sum(generation.entropies[new]),
        )
        self.turn.extend(piece)


class LocalChannel(Channel):
    """A sample keeps decoding past the end of a chunk, so asking for the next one costs nothing."""

    def __init__(
        self, engine: Engine, ranks: Axis, chunk_size: int, running: dict[Generation, Order], rest: Callable[[], None]
    ) -> None:
        """The first of `ranks` leads the others. `rest` is called when the channel has left the engine idle.

        An engine's channels share `running`, because a step by any of them advances the turns of all.
        """
        super().__init__(chunk_size)
        self._engine = engine
        self._ranks = ranks
        self._running = running
        self._rest = rest
        self._loop = LeaderLoop(engine, ranks, self._carry_out)
        self._queued: deque[Order] = deque()
        self._abandoned: deque[Key] = deque()
        self._starting: list[Order] = []
        self._is_driven = False
        self.stays_in_engine = False
        """Whether unfinished turns keep their cache after `drive`, for another call on the same weights."""
        self._generations: WeakValueDictionary[Key, Generation] = WeakValueDictionary()

    def start(self, turn: Turn) -> Future[None]:
        order = Order(turn, Future(), self)
        order.future.add_done_callback(partial(self._note_if_abandoned, turn.key))
        self._queued.append(order)
        return order.future

    def advance(self) -> None:
        lockstep = self._engine.lockstep
        can_step = self._ranks.is_first and (self._is_driven or not lockstep.has_peers)
        require(can_step, "With TP, PP or EP, run the manager inside its drive().")
        queued = [self._queued.popleft() for _ in range(len(self._queued))]
        wanted = [order for order in queued if not order.future.cancelled()]
        if not wanted and self._engine.is_idle:
            # The rest of an EP group goes on decoding while this replica's episodes are in their own code.
            if lockstep.has_peers:
                self._loop.step([])
            if not (lockstep.has_peers and lockstep.is_anyone_decoding):
                time.sleep(IDLE_SECONDS)
            return
        # In this order a group's samples are adjacent, and a resumed run fills its batches as the first run did.
        self._starting = sorted(wanted, key=lambda order: order.turn.key)
        self.chunk_requests += len(wanted)
        chunks = [order.turn.next_chunk(self.chunk_size, self.records_routes) for order in self._starting]
        abandoned = [self._abandoned.popleft() for _ in range(len(self._abandoned))]
        for generation in self._counted_step([*chunks, *abandoned]):
            if order := self._running.get(generation):
                self._deliver_whole_chunks(generation, order)

    def drive(self, work: Callable[[], T]) -> T:
        result = None
        # The cache serves all turns of this rollout, and is emptied at its end. So none depends on an earlier one.
        with self._engine.tracked_weights(grow_to_keep=self.has_episodes):
            self._is_driven = True
            try:
                if self._ranks.is_first:
                    result = work()
                    self._loop.release_followers()
                else:
                    self._loop.follow()
            finally:
                self._is_driven = False
                if not self.stays_in_engine:
                    self._leave_engine()
        # These are skipped after an error: they take collectives, and the other ranks would be waiting in another.
        self._engine.serve_peers()
        self._rest()
        return self._ranks.broadcast_object(result)  # type: ignore[return-value]

    def _counted_step(self, orders: list[Chunk | Key]) -> list[Generation]:
        engine = self._engine
        read, sampled, passes = engine.prefill_tokens, engine.sampled_tokens, engine.sequence_passes
        grown = self._loop.step(orders)
        self.prefill_tokens += engine.prefill_tokens - read
        self.sampled_tokens += engine.sampled_tokens - sampled
        self.sequence_passes += engine.sequence_passes - passes
        return grown or []

    def _note_if_abandoned(self, key: Key, future: Future[None]) -> None:
        if future.cancelled():
            self._abandoned.append(key)

    def _carry_out(self, orders: list[Chunk | Key]) -> None:
        """Runs on every rank. A chunk starts a turn, and a key cancels one."""
        self._add_to_engine([order for order in orders if isinstance(order, Chunk)])
        keys = [order for order in orders if not isinstance(order, Chunk)]
        abandoned = [generation for key in keys if (generation := self._generations.pop(key, None))]
        self._engine.cancel(abandoned)
        for generation in abandoned:
            self._running.pop(generation, None)

    def _add_to_engine(self, chunks: list[Chunk]) -> None:
        """Only the first rank knows the turns behind the chunks."""
        generations = []
        # A group's new samples are added together, so that their prompt is checked and copied once.
        for _, entries in itertools.groupby(enumerate(chunks), key=_run_of_siblings):
            first, *siblings = (chunk for _, chunk in entries)
            sampling = replace(first.sampling, n_samples_per_prompt=1 + len(siblings)) if siblings else first.sampling
            generations += self._engine.add(first.ids, sampling, first.seed, first.index, first.generated)
        for generation, chunk in zip(generations, chunks, strict=True):
            generation.routes_from = chunk.routes_from
            generation.earlier_answers = chunk.earlier_answers
            self._generations[chunk.key] = generation
        if self._ranks.is_first:
            self._running.update(zip(generations, self._starting, strict=True))

    def _deliver_whole_chunks(self, generation: Generation, order: Order) -> None:
        length = len(generation.tokens)
        size = order.channel.chunk_size
        while length - order.delivered >= size or generation.finish_reason:
            order.deliver(generation, min(order.delivered + size, length))
            if order.turn.output.finish_reason:
                del self._running[generation]
                if order.future.set_running_or_notify_cancel():
                    order.future.set_result(None)
                return
            order.channel.chunk_requests += 1

    def _leave_engine(self) -> None:
        """The weights may change next. Unfinished turns get all their tokens, for a checkpoint, and queue again."""
        generations = list(self._generations.values())
        self._generations.clear()
        self._engine.cancel(generations)
        for generation in generations:
            order = self._running.pop(generation, None)
            if order and not order.future.cancelled():
                order.deliver(generation, len(generation.tokens))
                self._queued.append(Order(order.turn, order.future, self))


def _run_of_siblings(entry: tuple[int, Chunk]) -> tuple[int, int, int]:
    """Is the same for adjacent chunks of consecutive samples of a group that have only its prompt so far."""
    place, chunk = entry
    group, index, _ = chunk.key
    return group, id(chunk.ids), index - place
