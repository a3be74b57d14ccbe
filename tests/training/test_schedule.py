"""Seeded properties of the micro-batch schedule, and of samples as flat arrays."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest
import torch

from mpt import Layout
from mpt.config.parallel import OptimConfig, ParallelConfig
from mpt.data.flat import ARRAY_FIELDS, SCALAR_FIELDS, flatten, unflatten
from mpt.data.sample import Sample
from mpt.data.schedule import Flops, Lengths, Limits, Schedule, count_microbatches, cut_microbatches
from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.models.layers import DeltaNetSpec
from mpt.models.scoring import Microbatch, make_microbatches, plan_schedule
from mpt.parallel.axis import Axis
from mpt.parallel.pipeline import run_backward
from mpt.training.learner import Learner
from mpt.training.minibatches import schedule_minibatches, schedule_pass
from tests.gpu_path.models import build
from tests.gpu_path.traffic import recording, replay
from tests.ranks import rank_device, run_ranks
from tests.training.test_packing import random_samples
from tests.training.trees import random_trees
from tools.benchmarks.schedule_balance import LLAMA_8B, long_tailed, measure, one_f_one_b_length

STAGE_SHAPES = [(5, 2), (9, 2), (1, 2), (3, 2)]


def random_lengths(rng):
    sizes = rng.integers(1, 6, rng.integers(0, 12))
    groups = np.repeat(np.arange(len(sizes)), sizes)
    own = rng.lognormal(2, 1, len(groups)).astype(np.int64)
    is_bound = (np.diff(groups, prepend=-1) == 0) & (rng.random(len(groups)) < rng.choice([0, 0.5]))
    return Lengths.of_chains(groups, rng.integers(0, 30, len(sizes))[groups], own, is_bound)


@pytest.mark.parametrize("seed", range(40))
def test_a_schedule_keeps_every_rule(seed):
    rng = np.random.default_rng(seed)
    lengths, ranks, stages = random_lengths(rng), int(rng.integers(1, 7)), int(rng.integers(1, 4))
    limits = Limits(int(rng.integers(1, 90)), stages, int(rng.choice([1, stages])))
    schedule = Schedule.plan(lengths, ranks, Flops(100, 30, 1), limits)
    by_rank = [schedule.microbatches(rank) for rank in range(ranks)]
    assert {len(own) for own in by_rank} == {schedule.count}
    assert schedule.count == max(count_microbatches(lengths[share], limits) for share in schedule.shares)
    assert schedule.count >= stages and schedule.count % limits.count_multiple == 0
    microbatches = [indices.tolist() for own in by_rank for indices in own]
    assert sorted(itertools.chain(*microbatches)) == list(range(len(lengths)))
    for indices in filter(None, microbatches):
        own = lengths[np.array(indices)]
        assert own.total <= limits.rows or own.is_bound[1:].all()
        assert all(place and indices[place - 1] == indices[place] - 1 for place in np.flatnonzero(own.is_bound))


@pytest.mark.parametrize("seed", range(20))
def test_microbatches_are_as_even_as_any_cut(seed):
    lengths = Lengths.of(random_samples(seed))
    count, runs = len(lengths), cut_microbatches(lengths, lengths.total, 3)
    assert [index for run in runs for index in range(count)[run]] == list(range(count))
    best = min(
        max(lengths[a:b].total for a, b in itertools.pairwise((0, *cuts, count)))
        for cuts in itertools.combinations_with_replacement(range(count + 1), 2)
    )
    assert max(lengths[run].total for run in runs) == best


@pytest.mark.parametrize(("groups", "ranks", "prompts"), [(8, 1, 8), (8, 4, 8), (1, 4, 4), (5, 4, 8)])
def test_a_prompt_is_repeated_only_to_keep_ranks_busy(groups, ranks, prompts):
    lengths = Lengths.uniform(groups, group_size=8, shared=100, own=100)
    schedule = Schedule.plan(lengths, ranks, LLAMA_8B, Limits(8192))
    assert sum(lengths[share].total for share in schedule.shares) == lengths.own.sum() + 100 * prompts
    assert len({len(share) for share in schedule.shares}) == 1


@pytest.mark.parametrize("tokens", [4096, 16384])
@pytest.mark.parametrize(("samples", "seed"), [(512, 0), (512, 1), (512, 2), (2048, 0)])
def test_long_tailed_answers_are_neither_padded_nor_unevenly_shared(samples, seed, tokens):
    found = measure(long_tailed(samples, seed), ranks=64, stages=4, microbatch_tokens=tokens)
    assert found.rows <= 1.1 and found.imbalance <= 1.03


def test_one_long_sample_pads_no_other_microbatch_of_a_pipeline():
    answers = long_tailed(32, seed=0).own
    samples = [Sample(np.zeros(1, int), np.zeros(n, int), np.ones(n, bool), group) for group, n in enumerate(answers)]
    microbatches = make_microbatches(samples, 4096, Layout(torch.device("meta"), pp=Axis(4)))
    assert answers.sum() <= sum(len(each.batch.ids) for each in microbatches) <= 1.01 * answers.sum()


def uneven_samples():
    """The first half has all the long answers. A sample's tokens are its index."""
    answers = [40, 30, 20, 25, 2, 3, 1, 4]
    return [
        Sample(np.zeros(3, int), np.full(n, index), np.ones(n, bool), index // 2) for index, n in enumerate(answers)
    ]


def on_two_replicas():
    layout = Layout.create(device=rank_device())
    model = GPTModel(build("llama", "meta").config, layout)
    own = [uneven_samples()[index] for index in layout.dp.share(8)]
    (minibatch,) = schedule_minibatches(own, 1, 0, model, 32)
    answers = [sample.completion_ids.tolist() for sample in minibatch.samples]
    share, shipment = schedule_pass(own, model, 32)
    for sample in share.samples:
        sample.values = np.stack([sample.completion_ids, np.full_like(sample.completion_ids, layout.dp.rank)], axis=1)
    before = [sample.completion_ids for sample in own]
    shipment.return_arrays()
    assert all(sample.completion_ids is ids for sample, ids in zip(own, before, strict=True))
    return answers, len(minibatch.microbatches(layout)), len(share.runs), [sample.values for sample in own]


def on_two_stages(virtual_stages):
    weight, computed = torch.ones((), device=rank_device(), requires_grad=True), []

    def stage(index, virtual_stage, incoming):
        hidden = weight * (torch.ones(STAGE_SHAPES[index], device=layout.device) if incoming is None else incoming)
        computed.append(tuple(hidden.shape))
        return hidden.sum() if layout.ends_model(virtual_stage) else hidden

    with recording() as operations:
        layout = Layout.create(ParallelConfig(pp=2, virtual_stages=virtual_stages), rank_device())
        run_backward(stage, STAGE_SHAPES, torch.float32, layout)
    return computed, operations, weight.grad.item()


def two_rank_checks():
    return on_two_replicas(), {virtual_stages: on_two_stages(virtual_stages) for virtual_stages in (1, 2)}


@pytest.fixture(scope="module")
def two_ranks():
    return run_ranks(2, two_rank_checks)


def test_replicas_share_the_work_and_stay_in_lockstep(two_ranks):
    (first, *first_counts, _), (second, *second_counts, _) = (replicas for replicas, _ in two_ranks)
    assert sorted(first + second) == [sample.completion_ids.tolist() for sample in uneven_samples()]
    assert abs(sum(map(len, first)) - sum(map(len, second))) <= 10
    assert first_counts == second_counts == [3, 3]


def test_a_forward_pass_is_balanced_and_its_new_fields_come_back(two_ranks):
    tokens, ranks = np.concatenate([each for replicas, _ in two_ranks for each in replicas[-1]]).T
    assert tokens.tolist() == [token for sample in uneven_samples() for token in sample.completion_ids]
    assert abs((ranks == 0).sum() - (ranks == 1).sum()) <= 10


@pytest.mark.parametrize("virtual_stages", [1, 2])
def test_stages_compute_and_send_only_a_microbatchs_own_rows(two_ranks, virtual_stages):
    records = [stages[virtual_stages] for _, stages in two_ranks]
    replay([operations for _, operations, _ in records])
    for computed, operations, gradient in records:
        assert sorted(computed) == sorted(STAGE_SHAPES * virtual_stages)
        shapes = [transfer.signature[0][0] for each in operations if isinstance(each, list) for transfer in each]
        # Each of the cuts between chunks is crossed in both directions.
        crossings = 2 * (2 * virtual_stages - 1)
        assert sorted(shapes) == sorted(STAGE_SHAPES * crossings)
        assert gradient == virtual_stages * sum(rows * width for rows, width in STAGE_SHAPES)


def test_the_padding_share_is_that_of_the_rows_computed():
    model = build("llama")
    sample = Sample(np.zeros(3, int), np.zeros(4, int), np.ones(4, bool), 0)
    microbatches = make_microbatches([sample], 64, model.layout)
    metrics = Learner("actor", model, OptimConfig()).update(microbatches, lambda *each: (each[2].sum(), {}), 1)
    assert metrics["perf/padding_share"] == 2 / 8


def test_the_simulated_pipeline_has_the_known_bubble():
    assert one_f_one_b_length([3.0] * 10, stages=4) == 3 * (10 + 4 - 1)


@pytest.mark.parametrize("seed", range(5))
def test_flat_samples_keep_every_array_and_scalar(seed):
    rng, samples = np.random.default_rng(seed), random_samples(seed)
    for sample in samples:
        sample.columns = {"answer": "stays behind"}
        if rng.random() < 0.6:
            sample.advantages = rng.random(len(sample.loss_mask), np.float32)
            sample.score, sample.finish_reason, sample.is_rejected = rng.random(), "stop", True
    message = pickle.dumps(flatten(samples))
    assert b"stays behind" not in message
    for sample, copy in zip(samples, unflatten(pickle.loads(message)), strict=True):
        for name in ARRAY_FIELDS + SCALAR_FIELDS:
            np.testing.assert_array_equal(getattr(copy, name), getattr(sample, name), strict=True)
    assert len(flatten(samples).arrays["prompt_ids"].offsets) - 1 == len({sample.group for sample in samples})
    assert unflatten(flatten([])) == []


def test_a_field_of_any_type_and_shape_travels_and_is_read():
    samples = random_trees(0)
    for sample in samples:
        routes = sample.completion_ids[:, None, None] + np.arange(6).reshape(2, 3)
        sample.versions = routes.astype(np.uint8) if len(routes) else np.zeros(0)
    for own in (unflatten(flatten(samples)), []):
        microbatch = Microbatch(own, Layout())
        expected = (microbatch.targets[:, None, None] + torch.arange(6).view(2, 3)).to(torch.uint8)
        torch.testing.assert_close(microbatch.scored(lambda sample: sample.versions, np.uint8, (2, 3)), expected)


def test_only_what_training_never_reads_stays_behind():
    fields = {each.name for each in dataclasses.fields(Sample)}
    assert fields - {*ARRAY_FIELDS, *SCALAR_FIELDS, "reward_terms"} == {"columns", "episode"}


def test_a_delta_nets_padding_counts_toward_a_microbatch():
    dense = GPTConfig(vocab_size=100, num_layers=2, hidden_size=32, ffn_size=64, num_heads=4, max_positions=64)
    layers = (dataclasses.replace(dense.layers[0], mixer=DeltaNetSpec(32, 1, 2, 16, 16)), dense.layers[1])
    lengths = Lengths.uniform(groups=16, group_size=7, shared=10, own=2)
    assert plan_schedule(lengths, dense, Layout(), 512).count == 1
    assert plan_schedule(lengths, dataclasses.replace(dense, layers=layers), Layout(), 512).count == 16
