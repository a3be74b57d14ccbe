"""Cuts an RL step's samples into minibatches, and moves each sample to the DP rank that the schedule gives it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from mpt.data.flat import flatten, unflatten
from mpt.data.sample import Sample
from mpt.data.schedule import Lengths
from mpt.models.gpt import GPTModel
from mpt.models.scoring import Microbatch, plan_schedule
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout


@dataclass(frozen=True)
class Minibatch:
    samples: list[Sample]
    """This rank's share, in the order of its micro-batches."""
    token_count: int
    """The number of trained tokens on all ranks together."""
    sample_count: int
    """The number of samples on all ranks together."""
    runs: Sequence[slice] = (slice(None),)
    """The samples of each micro-batch."""

    def microbatches(self, layout: Layout) -> list[Microbatch]:
        return [Microbatch(self.samples[run], layout) for run in self.runs]


def schedule_minibatches(
    samples: Sequence[Sample], count: int, seed: int, model: GPTModel, microbatch_tokens: int
) -> Iterator[Minibatch]:
    """Yields up to `count` minibatches. Every DP rank calls this with its own run of the step's samples.

    Only lengths are gathered. Samples move when their minibatch is asked for.
    """
    layout, dp = model.layout, model.layout.dp
    by_rank = dp.gather_objects(Lengths.of(samples))
    lengths = Lengths.joined(by_rank)
    first_index = sum(map(len, by_rank[: dp.rank]))
    held = dict(enumerate(samples, start=first_index))
    for members in _choose_members(lengths, count, seed):
        schedule = plan_schedule(lengths[members], model.config, layout, microbatch_tokens, model.has_vocabulary)
        arrived = _exchange(held, [members[share] for share in schedule.shares], dp)
        microbatches = schedule.microbatches(dp.rank)
        own = [arrived[index] for index in members[np.concatenate(microbatches)].tolist()]
        runs = [slice(*run) for run in pairwise(accumulate(map(len, microbatches), initial=0))]
        yield Minibatch(own, int(lengths.scored[members].sum()), len(members), runs)


def _choose_members(lengths: Lengths, count: int, seed: int) -> list[np.ndarray]:
    """The samples of each minibatch, which no layout changes. Whole groups are shuffled, so prompts stay shared."""
    groups, group_of_sample = np.unique(lengths.groups, return_inverse=True)
    places = np.random.default_rng(seed).permutation(len(groups))
    order = np.argsort(places[group_of_sample], kind="stable")
    trainable = order[lengths.scored[order] > 0]
    return [members for members in np.array_split(trainable, count) if len(members)]


def _exchange(held: dict[int, Sample], shares: list[np.ndarray], dp: Axis) -> dict[int, Sample]:
    """Sends each rank the samples of its share that are held here. Returns this rank's share, by index."""
    leaving = [[index for index in share.tolist() if index in held] for share in shares]
    own = {index: held[index] for index in leaving[dp.rank]}
    leaving[dp.rank] = []
    outgoing = [(indices, flatten([held[index] for index in indices])) if indices else None for indices in leaving]
    for indices, flat in filter(None, dp.exchange(outgoing)):
        own.update(zip(indices, unflatten(flat), strict=True))
    return own
