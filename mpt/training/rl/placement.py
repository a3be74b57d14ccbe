"""Carries samples between the actor's ranks and those of a critic that is placed apart."""

from collections.abc import Sequence
from dataclasses import replace

from mpt.data.sample import Sample
from mpt.parallel.layout import Layout
from mpt.reporting.metrics import Metrics


class Bridge:
    """Every rank makes the same calls. Where all ranks hold both models, they change nothing."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.is_split = layout, layout.job.size > layout.world.size
        roles = layout.job.gather_objects((layout.placement, layout.replica.is_first))
        self._arrivals: list[list[Sample]] = []
        self._critic_leaders = [rank for rank, (placement, leads) in enumerate(roles) if placement and leads]

    def to_critic(self, samples: list[Sample]) -> list[Sample]:
        """The actor's ranks keep their samples. Each of the critic's replicas gets copies of a share of the groups."""
        if not self.is_split:
            return samples
        outgoing: list[list[Sample]] = [[] for _ in range(self.layout.job.size)]
        for sample in samples if self.layout.replica.is_first else ():
            leader = self._critic_leaders[sample.group % len(self._critic_leaders)]
            outgoing[leader].append(replace(sample, columns={}))
        self._arrivals = self.layout.job.exchange(outgoing)
        arrived = [sample for share in self._arrivals for sample in share]
        return self.layout.replica.broadcast_object(arrived) if self.layout.placement else samples

    def return_values(self, samples: Sequence[Sample]) -> None:
        """Gives the originals of the last `to_critic` the values that their copies have got since."""
        if not self.is_split:
            return
        returned = self.layout.job.exchange([[sample.values for sample in share] for share in self._arrivals])
        if not self.layout.placement:
            shares = [
                iter(share)
                for share in self.layout.replica.broadcast_object([returned[r] for r in self._critic_leaders])
            ]
            for sample in samples:
                sample.values = next(shares[sample.group % len(shares)])

    def merge(self, metrics: Metrics) -> Metrics:
        """The metrics of both sides. Times that both have are the actor's."""
        if not self.is_split:
            return metrics
        job = self.layout.job
        actor, critic = job.broadcast_object(metrics, 0), job.broadcast_object(metrics, job.size - 1)
        return actor | {name: value for name, value in critic.items() if actor.get(name) is None}
