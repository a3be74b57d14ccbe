"""Starts the samples that are expected to be longest first, so that none of them is left to run alone at the end."""

import math
from collections.abc import Callable

from mpt.generation.engine import Engine
from mpt.generation.scheduler import Generation
from mpt.parallel.axis import Axis
from mpt.rollout.local_channel import LocalChannel, Order
from mpt.rollout.turn import Chunk

# The queue is sorted again when this share of it has news, so that sorting takes a fixed time per sample.
STALE_SHARE = 1 / 16


class LongestFirstChannel(LocalChannel):
    """For one rollout of single turns, which every rank of the replica works out by itself.

    A group with no expected length sends one sample ahead. Until a sample of it has ended, the rest count as long.
    """

    def __init__(
        self, engine: Engine, chunk_size: int, running: dict[Generation, Order], rest: Callable[[], None]
    ) -> None:
        super().__init__(engine, Axis(), chunk_size, running, rest)
        self._priorities: dict[Generation, float] = {}
        self._unknown_groups: dict[int, list[Generation]] = {}
        self._changed_priorities = 0

    def _add_to_engine(self, chunks: list[Chunk]) -> None:
        super()._add_to_engine(chunks)
        if not chunks:
            return
        must_queue = self._engine.must_queue
        for order in self._starting:
            turn = order.turn
            generation = self._generations[turn.key]
            self._priorities[generation] = turn.expected_tokens or turn.sampling.max_new_tokens
            if turn.output.tokens:
                self._priorities[generation] = math.inf
            elif not turn.expected_tokens:
                siblings = self._unknown_groups.setdefault(turn.key[0], [])
                # The siblings may have to read the prompt again, which a short answer does not pay for.
                if must_queue and not siblings and len(turn.context) <= turn.sampling.max_new_tokens:
                    self._priorities[generation] = math.inf
                siblings.append(generation)
        if must_queue:
            self._sort_queue()

    def _deliver_whole_chunks(self, generation: Generation, order: Order) -> None:
        super()._deliver_whole_chunks(generation, order)
        if generation.finish_reason and self._is_own(generation):
            del self._priorities[generation]
            self._learn_length(order.turn.key[0], len(order.turn.output.tokens))

    def _is_own(self, generation: Generation) -> bool:
        """The engine may also hold the samples of another channel, such as those that are sampled ahead."""
        return generation in self._priorities

    def _learn_length(self, group: int, tokens: int) -> None:
        for sibling in self._unknown_groups.pop(group, ()):
            if sibling in self._running and not sibling.tokens:
                self._priorities[sibling] = tokens
                self._running[sibling].turn.expected_tokens = tokens
                self._changed_priorities += 1
        if self._changed_priorities > STALE_SHARE * len(self._engine.scheduler.waiting):
            self._sort_queue()

    def _sort_queue(self) -> None:
        self._engine.sort_queue(lambda generation: self._priorities.get(generation, 0))
        self._changed_priorities = 0
