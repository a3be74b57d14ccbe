"""Seeded properties of packing and of cutting samples into minibatches."""

import numpy as np
import pytest

from mpt.data.packing import pack_samples
from mpt.data.sample import Sample
from mpt.training.minibatches import schedule_minibatches
from tests.gpu_path.models import build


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
    pack = pack_samples(samples, 8)
    wanted = [
        ([*sample.prompt_ids, *sample.completion_ids[:index]], sample.completion_ids[index])
        for sample in samples
        for index in np.flatnonzero(sample.loss_mask)
    ]
    for row, target, (context, token) in zip(pack.scored_rows, pack.targets, wanted, strict=True):
        visible = [key for key in range(row + 1) if row < pack.end[key]]
        assert (pack.ids[visible].tolist(), target) == (context, token)
        assert pack.positions[visible].tolist() == list(range(len(context)))


@pytest.mark.parametrize("seed", range(5))
def test_minibatches_hold_each_trainable_sample_once(seed):
    samples = random_samples(seed)
    minibatches = list(schedule_minibatches(samples, 2, seed, build("llama", "meta"), 14))
    scheduled = [sample for each in minibatches for run in each.runs for sample in each.samples[run]]
    assert sorted(map(id, scheduled)) == sorted(id(sample) for sample in samples if sample.loss_mask.any())
    assert sum(minibatch.token_count for minibatch in minibatches) == sum(each.loss_mask.sum() for each in samples)
