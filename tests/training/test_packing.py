"""Seeded properties of packing and of cutting samples into minibatches."""

import numpy as np
import pytest

from mpt import UsageError
from mpt.data.packing import pack_samples
from mpt.data.sample import Sample
from mpt.data.schedule import Lengths
from mpt.data.tree import paths
from mpt.models.dropout import row_seeds
from mpt.training.minibatches import schedule_minibatches
from tests.gpu_path.models import build
from tests.training.trees import context_of, random_trees


def random_samples(seed):
    rng, samples = np.random.default_rng(seed), []
    for group in range(rng.integers(1, 4)):
        prompt = rng.integers(0, 50, rng.integers(1, 12))
        for length in rng.integers(0, 9, rng.integers(1, 4)):
            samples.append(Sample(prompt, rng.integers(0, 50, length), rng.random(length) < 0.8, group))
    return samples


def trained_tokens(samples):
    """Each with its context."""
    return [
        (context_of(sample, index), sample.completion_ids[index])
        for sample in samples
        for index in np.flatnonzero(sample.loss_mask)
    ]


@pytest.mark.parametrize("make", [random_samples, random_trees])
@pytest.mark.parametrize("seed", range(20))
def test_each_scored_row_sees_exactly_the_tokens_before_its_target(seed, make):
    samples = make(seed)
    pack = pack_samples(samples, 8)
    for row, target, (context, token) in zip(pack.scored_rows, pack.targets, trained_tokens(samples), strict=True):
        visible = [key for key in range(row + 1) if row < pack.end[key]]
        assert (pack.ids[visible].tolist(), target) == (context, token)
        assert pack.positions[visible].tolist() == list(range(len(context)))

    lengths, rows = Lengths.of(samples), len(pack.ids) - pack.padding
    shared = lengths.shared[np.diff(lengths.groups, prepend=-1) != 0]
    assert lengths.total == rows
    assert (
        lengths.pairs.sum() + (shared * (shared + 1) // 2).sum() == (pack.end - np.arange(len(pack.end)))[:rows].sum()
    )


def test_a_token_is_repeated_only_for_its_further_children():
    # After the prompt come an answer, a second one to that prompt, a new end of the prompt, and a context of its own.
    parents = np.array([3, 4, 3, 6, 1, 8, -1, 10])
    tree = Sample(np.array([1, 2, 3, 4]), np.arange(10, 18), parents >= 0, 0, parents=parents)
    other = Sample(np.array([1, 2, 5, 6]), np.array([20]), np.ones(1, bool), 0)
    pack = pack_samples([tree, other])
    assert pack.ids.tolist() == [1, 2, 3, 4, 10, 4, 12, 5, 6, 2, 14, 16]
    assert pack.targets.tolist() == [10, 11, 12, 13, 14, 15, 17, 20]


def test_thousands_of_nested_branches_are_packed():
    parents = np.arange(10000) // 2 * 2
    pack = pack_samples([Sample(np.zeros(1, int), np.arange(10000), np.ones(10000, bool), 0, parents=parents)])
    assert pack.positions[pack.scored_rows].tolist() == (parents // 2).tolist()


@pytest.mark.parametrize("seed", range(10))
def test_the_paths_of_a_tree_train_each_token_once(seed):
    for sample in random_trees(seed):
        assert sorted(trained_tokens(paths(sample))) == sorted(trained_tokens([sample]))


@pytest.mark.parametrize("seed", range(10))
def test_dropout_does_not_depend_on_what_a_sample_is_packed_with(seed):
    def seeds_seen(samples):
        pack = pack_samples(samples)
        seeds, rows = row_seeds(pack, 0), np.arange(len(pack.ids))
        return [seeds[(rows <= row) & (row < pack.end)].tolist() for row in pack.scored_rows]

    samples = random_trees(seed)
    assert seeds_seen(samples) == [seen for sample in samples for seen in seeds_seen([sample])]


@pytest.mark.parametrize(
    ("parents", "cause"), [([0, 2], "earlier"), ([0, -2], "earlier"), ([0], "earlier"), ([0, -1], "cannot be trained")]
)
def test_impossible_parents_are_refused(parents, cause):
    with pytest.raises(UsageError, match=cause):
        pack_samples([Sample(np.zeros(1, int), np.zeros(2, int), np.ones(2, bool), 0, parents=np.array(parents))])


@pytest.mark.parametrize("seed", range(5))
def test_minibatches_hold_each_trainable_sample_once(seed):
    samples = random_samples(seed)
    minibatches = list(schedule_minibatches(samples, 2, seed, build("llama", "meta"), 14))
    scheduled = [sample for each in minibatches for run in each.runs for sample in each.samples[run]]
    assert sorted(map(id, scheduled)) == sorted(id(sample) for sample in samples if sample.loss_mask.any())
    assert sum(minibatch.token_count for minibatch in minibatches) == sum(each.loss_mask.sum() for each in samples)
