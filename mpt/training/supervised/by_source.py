"""Each data source's share of a supervised step, and its own mean loss."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mpt.data.sample import Sample
from mpt.reporting.metrics import Metrics


def source_numbers(samples: Sequence[Sample], sources: Sequence[str]) -> np.ndarray:
    """Each sample's index in `sources`, or -1."""
    numbers = {name: number for number, name in enumerate(sources)}
    return np.array([numbers.get(sample.source, -1) for sample in samples], np.int64)


def sums_by_source(losses: Tensor, numbers: Tensor, sources: Sequence[str], count: int) -> dict[str, Tensor]:
    """A micro-batch's shares of the metrics. `numbers` has the source of each term of the loss."""
    is_member = numbers == torch.arange(len(sources), device=numbers.device)[:, None]
    shares = is_member.sum(1) / count
    sums = torch.where(is_member, losses.detach(), 0).sum(1) / count
    metrics: dict[str, Tensor] = {}
    for name, share, total in zip(sources, shares, sums, strict=True):
        metrics |= {f"source/{name}/share": share, f"source/{name}/loss": total}
    return metrics


def with_means_by_source(metrics: Mapping[str, float | None], sources: Sequence[str]) -> Metrics:
    """Once the shares are added up, makes each source's loss a mean over its own terms."""
    means = dict(metrics)
    for name in sources:
        share, total = metrics[f"source/{name}/share"], metrics[f"source/{name}/loss"]
        means[f"source/{name}/loss"] = total / share if share and total is not None else None
    return means
