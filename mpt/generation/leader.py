"""Keeps a replica's engines in step when only its first rank knows what to generate."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from mpt.generation.engine import Engine
from mpt.generation.scheduler import Generation
from mpt.parallel.axis import Axis

Order = TypeVar("Order")


class LeaderLoop(Generic[Order]):
    """In each round the first rank sends its orders, every rank carries them out, and every engine takes one step.

    The first rank calls `step` once per round, while the other ranks are in `follow`.
    """

    def __init__(self, engine: Engine, ranks: Axis, carry_out: Callable[[list[Order]], None]) -> None:
        self.engine = engine
        self.ranks = ranks
        self._carry_out = carry_out
        self.is_stopping = False
        """Any rank may set this, also in a signal handler. The next round is then the last one on every rank."""

    def step(self, orders: list[Order]) -> list[Generation] | None:
        """Returns the samples that grew, or None if this round was the last, in which the engine takes no step."""
        # Most rounds have no orders, and then cost one small sum and no pickling.
        counts = torch.tensor([len(orders), int(self.is_stopping)])
        order_count, stopping_ranks = self.ranks.sum_(counts).tolist()
        if order_count:
            self._carry_out(self.ranks.broadcast_object(orders))
        if stopping_ranks:
            self.is_stopping = False
            return None
        return self.engine.step()

    def follow(self) -> None:
        """Mirrors the first rank until the last round."""
        while self.step([]) is not None:
            pass

    def release_followers(self) -> None:
        """Runs the last round now."""
        self.is_stopping = True
        self.step([])
