"""Moves samples and metrics between the actor's ranks and those of a critic that is placed apart.

Every rank makes the same calls. Where all ranks hold all roles, the calls send nothing.
"""

from mpt.data.routes import ROUTE_FIELDS
from mpt.data.sample import Sample
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.reporting.metrics import Metrics
from mpt.training.shipment import Shipment


def move_samples(samples: list[Sample], layout: Layout) -> tuple[list[Sample], Shipment]:
    """The actor's ranks keep their samples. Each of the critic's replicas gets copies of a share of the groups."""
    if not _is_split(layout):
        return samples, Shipment([samples], Axis())
    # The critic's ranks come last. Its first stage has a TP group of each replica, one after the other.
    own = layout.job.size - layout.world.size, layout.dp.size, layout.tp.size
    first, replicas, stride = layout.job.broadcast_object(own, layout.job.size - 1)
    receivers = range(first, first + replicas * stride, stride)
    outgoing: list[list[Sample]] = [[] for _ in range(layout.job.size)]
    for sample in samples:
        outgoing[receivers[sample.group % len(receivers)]].append(sample)
    shipment = Shipment(outgoing, layout.job, layout.replica, without=ROUTE_FIELDS)
    return shipment.arrived if layout.placement == 1 else samples, shipment


def merge_metrics(metrics: Metrics, layout: Layout) -> Metrics:
    """The metrics of both sides, on every rank. Where both have a value, the actor's counts."""
    if not _is_split(layout):
        return metrics
    job = layout.job
    actor, critic = job.broadcast_object(metrics, 0), job.broadcast_object(metrics, job.size - 1)
    return actor | {name: value for name, value in critic.items() if actor.get(name) is None}


def _is_split(layout: Layout) -> bool:
    return layout.job.size > layout.world.size
