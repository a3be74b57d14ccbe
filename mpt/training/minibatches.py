"""Cuts an RL step's samples into minibatches, and moves each sample to the DP rank that the schedule gives it."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from mpt.data.sample import Sample
from mpt.data.schedule import Lengths
from mpt.models.gpt import GPTModel
from mpt.models.scoring import Microbatch, plan_schedule
from mpt.parallel.layout import Layout
from mpt.training.shipment import Shipment


class Skipped(NamedTuple):
    """A minibatch's members that add no gradient, summed over all ranks."""

    token_count: int = 0
    entropy: float | None = None
    """The sampler's, if that spares them the forward pass too."""


@dataclass(frozen=True)
class Minibatch:
    samples: list[Sample]
    """This rank's share, in the order of its micro-batches."""
    token_count: int
    """The number of trained tokens on all ranks together."""
    sample_count: int
    """The number of samples on all ranks together, with a share of the step's samples that train no token."""
    runs: Sequence[slice] = (slice(None),)
    """The samples of each micro-batch."""
    skipped: Skipped = field(default_factory=Skipped)
    """These count in the totals above, but are not among `samples`."""
    without_gradient: "Minibatch | None" = None
    """The skipped members, if their metrics need a forward pass."""

    def microbatches(self, layout: Layout) -> list[Microbatch]:
        return [Microbatch(self.samples[run], layout) for run in self.runs]

    def microbatches_without_gradient(self, layout: Layout) -> list[Microbatch]:
        return self.without_gradient.microbatches(layout) if self.without_gradient else []


def schedule_minibatches(
    samples: Sequence[Sample],
    count: int,
    seed: int,
    model: GPTModel,
    microbatch_tokens: int,
    needs_advantage: bool = False,
    is_sampler: bool = False,
) -> Iterator[Minibatch]:
    """Yields up to `count` minibatches. Every DP rank calls this with its own run of the step's samples.

    Only lengths are gathered. Samples move when their minibatch is asked for. `needs_advantage` says that a sample adds
    no gradient if all its advantages are zero. `is_sampler` says that the model sampled all of them, with the weights
    that it has for the first minibatch.
    """
    step = _StepSamples(samples, model, microbatch_tokens)
    chosen = _choose_members(step.lengths, count, seed)
    untrained = len(step.lengths) - sum(map(len, chosen))
    adds_gradient = step.in_groups_with_advantage() if needs_advantage else np.ones(len(step.lengths), bool)
    for number, members in enumerate(chosen):
        minibatch, _ = step.assign(members[adds_gradient[members]])
        others = members[~adds_gradient[members]]
        # Some samples must have a pass, since it measures how far the trainer is from the sampler.
        is_known = is_sampler and number == 0 and 0 < len(others) < len(members)
        skipped = Skipped(int(step.lengths.scored[others].sum()), step.sampler_entropy(others) if is_known else None)
        yield replace(
            minibatch,
            token_count=int(step.lengths.scored[members].sum()),
            # As in TRL, a mean over samples counts those that train nothing.
            sample_count=len(members) + len(range(number, untrained, len(chosen))),
            skipped=skipped,
            without_gradient=step.assign(others)[0] if len(others) and skipped.entropy is None else None,
        )


def schedule_pass(
    samples: Sequence[Sample],
    model: GPTModel,
    microbatch_tokens: int,
    without: Collection[str] = (),
    home: Layout | None = None,
) -> tuple[Minibatch, Shipment]:
    """This rank's share of a pass over all the step's samples, and the shipment that can take the results back.

    `without` names arrays that the pass does not read, and that need not move. `home` is the layout whose
    replicas hold the samples, if the model has another.
    """
    step = _StepSamples(samples, model, microbatch_tokens, home)
    return step.assign(np.arange(len(step.lengths)), without)


class _StepSamples:
    """The samples of all DP ranks, numbered in rank order. Each rank holds its own and knows all lengths."""

    def __init__(
        self, samples: Sequence[Sample], model: GPTModel, microbatch_tokens: int, home: Layout | None = None
    ) -> None:
        self.samples, self.model, self.microbatch_tokens = samples, model, microbatch_tokens
        self.home = home or model.layout
        dp = self.home.dp
        by_rank = dp.gather_objects(Lengths.of(samples))
        self.lengths = Lengths.joined(by_rank)
        self.holders = np.repeat(np.arange(dp.size), list(map(len, by_rank)))
        self.first_held = sum(map(len, by_rank[: dp.rank]))

    def in_groups_with_advantage(self) -> np.ndarray:
        """A group stays together, since two passes would each have to read its prompt."""
        has_advantage = np.zeros(len(self.lengths), np.int64)
        for index, sample in enumerate(self.samples, self.first_held):
            has_advantage[index] = sample.advantages is None or sample.advantages[sample.loss_mask].any()
        has_advantage = np.array(self.model.layout.dp.largest(has_advantage.tolist()), bool)
        return np.isin(self.lengths.groups, self.lengths.groups[has_advantage])

    def sampler_entropy(self, members: np.ndarray) -> float | None:
        """The sum over these samples, or None unless the sampler has reported it for all."""
        held = members[self.holders[members] == self.home.dp.rank] - self.first_held
        own = sum(self.samples[index].sampler_entropy for index in held.tolist())
        total = self.home.dp.sum_(torch.tensor(own, dtype=torch.float64)).item()
        return None if math.isnan(total) else total

    def assign(self, members: np.ndarray, without: Collection[str] = ()) -> tuple[Minibatch, Shipment]:
        """Schedules these samples, and moves each to its rank, or to all ranks of its CP group."""
        model, layout = self.model, self.model.layout
        lengths = self.lengths[members]
        schedule = plan_schedule(lengths, model.config, layout, self.microbatch_tokens, model.has_vocabulary)
        shares = [members[share] for share in schedule.shares for _ in range(layout.cp.size)]
        leaving = [share[self.holders[share] == self.home.dp.rank] - self.first_held for share in shares]
        outgoing = [[self.samples[index] for index in each.tolist()] for each in leaving]
        shipment = Shipment.between(self.home, layout, outgoing, without)
        own = shares[layout.dp.rank]
        by_sender = own[np.argsort(self.holders[own], kind="stable")]
        arrived = dict(zip(by_sender.tolist(), shipment.arrived, strict=True))

        microbatches = schedule.microbatches(layout.cp_groups.rank)
        samples = [arrived[index] for index in members[np.concatenate(microbatches)].tolist()]
        runs = [slice(*run) for run in pairwise(accumulate(map(len, microbatches), initial=0))]
        return Minibatch(samples, int(lengths.scored.sum()), len(members), runs), shipment


def _choose_members(lengths: Lengths, count: int, seed: int) -> list[np.ndarray]:
    """The samples of each minibatch, which no layout changes. Whole groups are shuffled, so prompts stay shared."""
    groups, group_of_sample = np.unique(lengths.groups, return_inverse=True)
    places = np.random.default_rng(seed).permutation(len(groups))
    order = np.argsort(places[group_of_sample], kind="stable")
    trainable = order[lengths.scored[order] > 0]
    return [members for members in np.array_split(trainable, count) if len(members)]
