"""Brings samples and facts from where generation runs to the layout that trains.

Every rank makes the same calls. Where generation reads the training shards, the calls send nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar, cast

from mpt.config.rl import RLConfig
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.parallel.axis import Axis
from mpt.parallel.layout import PLACEMENTS, Layout
from mpt.training.shipment import Shipment

T = TypeVar("T")


def with_rollout_layout(layout: Layout, config: RLConfig) -> Layout:
    """Afterwards, `of("rollout")` gives the layout on which this rank generates, if it does."""
    ranks = config.rollout.ranks
    job = layout.job
    if ranks:
        is_generator = layout.placement == PLACEMENTS["rollout"]
        require(
            layout.world.size == (ranks if is_generator else job.size - ranks),
            f"rollout.ranks={ranks}, but the given layout does not set those ranks apart. Let the trainer make it.",
        )
        return layout
    main_ranks = job.size - layout.world.size if layout.placement else layout.world.size
    sizes = config.rollout.own_layout(config.parallel, main_ranks)
    layout = replace(layout, others=()) if layout.others else layout
    return layout.with_other("rollout", sizes, main_ranks) if sizes else layout


class Handover:
    def __init__(self, layout: Layout, generator_ranks: int) -> None:
        self.layout = layout
        self.has_generators = generator_ranks > 0
        """Whether some ranks only generate."""
        self.generates = layout.placement == PLACEMENTS["rollout" if generator_ranks else "parallel"]
        self.first_rank = layout.job.size - generator_ranks if generator_ranks else 0
        """The job's first rank that generates."""
        self.ranks = layout.job if generator_ranks else layout.world
        """Those that generate, and those that hold the actor."""
        self.is_needed = self.has_generators or layout.of("rollout") is not layout
        self.own_side = replace(layout, job=layout.world) if generator_ranks else layout
        """The layout with a job that leaves out the generating ranks, or on those ranks all others."""
        # The replicas' first ranks are those that open the TP groups of the first stage.
        leaders = range(0, layout.dp.size * layout.tp.size, layout.tp.size)
        self._receivers = self.ranks.broadcast_object(leaders) if self.is_needed else leaders

    def move(self, samples: list[Sample]) -> tuple[list[Sample], Shipment]:
        """Takes a generating replica's samples, and gives a training replica's. A group stays whole."""
        if not self.is_needed:
            return samples, Shipment([samples], Axis())
        outgoing: list[list[Sample]] = [[] for _ in range(self.ranks.size)]
        for sample in samples:
            outgoing[self._receivers[sample.group % len(self._receivers)]].append(sample)
        senders = self.layout.of("rollout").replica
        shipment = Shipment(outgoing, self.ranks, senders, receivers=self.layout.replica)
        return sorted(shipment.arrived, key=lambda sample: sample.group), shipment

    def summary(self) -> str:
        """A line on where generation runs, if that `is_needed`. Every rank calls this."""
        if not self.has_generators:
            return f"Generating on {self.layout.of('rollout')}"
        return self.tell_trainers(lambda: f"Ranks {self.first_rank} and above only generate: {self.layout}")

    def tell_trainers(self, find: Callable[[], T]) -> T:
        """With `has_generators`: calls `find` on the first rank that generates, and gives all ranks the result."""
        found = find() if self.ranks.rank == self.first_rank else None
        return cast(T, self.ranks.broadcast_object(found, self.first_rank))
