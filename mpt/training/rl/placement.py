"""Moves samples and metrics between the actor's ranks and those of a critic that is placed apart.

Every rank makes the same calls. Where all ranks hold all roles, the calls send nothing.
"""

from dataclasses import dataclass, field

from mpt.data.flat import flatten, unflatten
from mpt.data.sample import Sample
from mpt.parallel.layout import Layout
from mpt.reporting.metrics import Metrics


@dataclass
class MovedSamples:
    samples: list[Sample]
    """On the actor's ranks, the originals. On the critic's, this replica's copies."""
    layout: Layout
    receivers: list[int] = field(default_factory=list)
    """The first rank of each of the critic's replicas."""
    by_sender: list[list[Sample]] = field(default_factory=list)

    def return_values(self) -> None:
        """Gives the originals the values that their copies have got."""
        layout = self.layout
        if not self.receivers:
            return
        returned = layout.job.exchange([[sample.values for sample in share] for share in self.by_sender])
        if layout.placement == 0:
            shares = layout.replica.broadcast_object([returned[rank] for rank in self.receivers])
            values = list(map(iter, shares))
            for sample in self.samples:
                sample.values = next(values[sample.group % len(values)])


def move_samples(samples: list[Sample], layout: Layout) -> MovedSamples:
    """The actor's ranks keep their samples. Each of the critic's replicas gets copies of a share of the groups."""
    if not _is_split(layout):
        return MovedSamples(samples, layout)
    leads_critic = layout.job.gather_objects(layout.placement == 1 and layout.replica.is_first)
    receivers = [rank for rank, leads in enumerate(leads_critic) if leads]
    outgoing: list[list[Sample]] = [[] for _ in range(layout.job.size)]
    if layout.replica.is_first:
        for sample in samples:
            outgoing[receivers[sample.group % len(receivers)]].append(sample)
    by_sender = list(map(unflatten, layout.job.exchange(list(map(flatten, outgoing)))))
    if layout.placement == 1:
        arrived = [sample for share in by_sender for sample in share]
        # The first rank keeps the very samples that it received, since their values go back from it.
        copies = layout.replica.broadcast_object(flatten(arrived)) if layout.replica.size > 1 else None
        samples = arrived if copies is None or layout.replica.is_first else unflatten(copies)
    return MovedSamples(samples, layout, receivers, by_sender)


def merge_metrics(metrics: Metrics, layout: Layout) -> Metrics:
    """The metrics of both sides, on every rank. Where both have a value, the actor's counts."""
    if not _is_split(layout):
        return metrics
    job = layout.job
    actor, critic = job.broadcast_object(metrics, 0), job.broadcast_object(metrics, job.size - 1)
    return actor | {name: value for name, value in critic.items() if actor.get(name) is None}


def _is_split(layout: Layout) -> bool:
    return layout.job.size > layout.world.size
