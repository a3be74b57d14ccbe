"""Cuts a step's samples into minibatches. Membership is global; only then are samples dealt to the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mpt.data.packing import Extents
from mpt.data.sample import Sample
from mpt.parallel.axis import Axis


@dataclass(frozen=True)
class Minibatch:
    samples: list[Sample]
    """This rank's share."""
    token_count: int
    """Trained tokens, over all ranks."""
    sample_count: int


def deal_minibatches(samples: Sequence[Sample], count: int, seed: int, dp: Axis) -> Iterator[Minibatch]:
    """Shuffles whole groups, so that prompts stay shared, and gives each rank an equal cost in every minibatch.

    `samples` are this rank's run of the step's samples. Only their lengths are gathered.
    """
    shares = dp.gather_objects((Extents.of(samples), [int(sample.loss_mask.sum()) for sample in samples]))
    extents = Extents.joined([share for share, _ in shares])
    trained = np.array([tokens for _, counts in shares for tokens in counts], np.int64)
    first = sum(len(share) for share, _ in shares[: dp.rank])

    groups, group_of_sample = np.unique(extents.groups, return_inverse=True)
    order = np.argsort(np.random.default_rng(seed).permutation(len(groups))[group_of_sample], kind="stable")
    for members in filter(len, np.array_split(order[trained[order] > 0], count)):
        runs = extents[members].split(dp.size)
        outgoing = [
            {index: samples[index - first] for index in members[run].tolist() if 0 <= index - first < len(samples)}
            for run in runs
        ]
        arrived = {index: sample for share in dp.exchange(outgoing) for index, sample in share.items()}
        yield Minibatch([arrived[index] for index in members[runs[dp.rank]]], int(trained[members].sum()), len(members))
