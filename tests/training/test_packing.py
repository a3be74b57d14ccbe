"""Seeded properties of packing and of cutting samples into shares."""

import itertools

import numpy as np
import pytest

from mpt.data.packing import Extents, pack_samples
from mpt.data.sample import Sample
from mpt.parallel.axis import Axis
from mpt.training.minibatches import deal_minibatches


def random_samples(seed):
    rng, samples = np.random.default_rng(seed), []
    for group in range(rng.integers(1, 4)):
        prompt = rng.integers(0, 50, rng.integers(1, 12))
        for length in rng.integers(0, 9, rng.integers(1, 4)):
            samples.append(Sample(prompt, rng.integers(0, 50, length), rng.random(length) < 0.8, group))
    return samples


@pytest.mark.parametrize("seed", range(20))
def test_each_scored_row_sees_exactly_the_tokens_before_its_target(seed):
    samples = random_samples(seed)
    pack = pack_samples(samples, Extents.of(samples).total + 3)
    wanted = [
        ([*sample.prompt_ids, *sample.completion_ids[:index]], sample.completion_ids[index])
        for sample in samples
        for index in np.flatnonzero(sample.loss_mask)
    ]
    for row, target, (context, token) in zip(pack.scored_rows, pack.targets, wanted, strict=True):
        visible = [key for key in range(row + 1) if row < pack.end[key]]
        assert (pack.ids[visible].tolist(), target) == (context, token)
        assert pack.positions[visible].tolist() == list(range(len(context)))


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_as_even_as_any_cut_and_keep_to_the_budget(seed):
    extents = Extents.of(random_samples(seed))
    count, runs = len(extents), extents.split(3)
    assert [index for run in runs for index in range(count)[run]] == list(range(count))
    best = min(
        max(extents[a:b].total for a, b in itertools.pairwise((0, *cuts, count)))
        for cuts in itertools.combinations_with_replacement(range(count + 1), 2)
    )
    assert max(extents[run].total for run in runs) == best
    assert all(extents[run].total <= 14 or len(extents[run]) == 1 for run in extents.split(budget=14))


@pytest.mark.parametrize("seed", range(5))
def test_minibatches_hold_each_trainable_sample_once(seed):
    samples = random_samples(seed)
    minibatches = list(deal_minibatches(samples, 2, seed, Axis()))
    dealt = [sample for minibatch in minibatches for sample in minibatch.samples]
    assert sorted(map(id, dealt)) == sorted(id(sample) for sample in samples if sample.loss_mask.any())
    assert sum(minibatch.token_count for minibatch in minibatches) == sum(each.loss_mask.sum() for each in samples)
