"""Random branching samples, and a source that gives them to a trainer in place of its rollouts."""

import copy

import numpy as np

from mpt.data.sample import Sample


def random_tree(rng, prompt, group, vocabulary):
    """Turns grow from the latest token, from any earlier one, or from nothing. Some are not trained."""
    parents, mask = [], []
    for _ in range(rng.integers(1, 7)):
        first, length = len(prompt) + len(parents), int(rng.integers(1, 5))
        parent = rng.choice([first - 1, rng.integers(first), len(prompt) - 1, -1], p=[0.2, 0.5, 0.15, 0.15])
        parents += [parent, *range(first, first + length - 1)]
        mask += [rng.random() < 0.75] * length
    parents = np.array(parents, np.int32)
    ids = rng.integers(0, vocabulary, len(parents), np.int32)
    return Sample(prompt, ids, np.array(mask) & (parents >= 0), group, parents=parents)


def random_trees(seed, groups=3, vocabulary=5):
    """Each group has trees, a chain, and a sample that trains nothing. Its prompts may agree only at their start."""
    rng, samples = np.random.default_rng(seed), []
    for group in range(groups):
        common = rng.integers(0, vocabulary, rng.integers(1, 9), np.int32)
        members = []
        for _ in range(4):
            rest = rng.integers(0, vocabulary, rng.integers(1, 4), np.int32)
            prompt = np.append(common[: rng.integers(12)], rest) if group % 2 else common
            members.append(random_tree(rng, prompt, group, vocabulary))
        members[0].parents = None
        members[1].loss_mask[:] = False
        if group % 3:
            members[1] = Sample(common[: group % 3 - 1], np.zeros(0), np.zeros(0, bool), group)
        samples += [members[index] for index in rng.permutation(4)]
    for sample in samples:
        sample.score = rng.normal()
        if rng.random() < 0.6:
            is_rewarded = sample.loss_mask & (rng.random(len(sample.loss_mask)) < 0.3)
            sample.turn_rewards = rng.standard_normal(len(is_rewarded), np.float32) * is_rewarded
    return samples


def context_of(sample, index):
    """The tokens that a completion token follows."""
    ids, start = [*sample.prompt_ids.tolist(), *sample.completion_ids.tolist()], len(sample.prompt_ids)
    context, token = [], start + index
    while (token := token - 1 if sample.parents is None or token < start else sample.parents[token - start]) >= 0:
        context.insert(0, ids[token])
    return context


class GivenSamples:
    """Each replica gets whole groups, as it does from rollouts."""

    is_on_policy = False
    gives_logprobs = False

    def __init__(self, samples, dp, curriculum):
        self.curriculum = curriculum
        groups = dp.share(1 + max(sample.group for sample in samples))
        self.samples = [sample for sample in samples if sample.group in groups]

    def take(self, step):
        return copy.deepcopy(self.samples), []

    def describe(self, batches, step):
        return {"perf/tokens": 0}

    def free_engine(self):
        pass

    def log_failures_to(self, path):
        pass

    def save(self, batches, output, step):
        pass
