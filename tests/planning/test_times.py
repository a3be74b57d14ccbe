"""The planner's time model against the H100's figures, the engine's scheduler and a simulated pipeline."""

import numpy as np
import pytest
import torch

from mpt import GRPOConfig, Layout, load_config
from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.data.schedule import Lengths
from mpt.generation.engine import Engine
from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.planning.hardware import Speeds
from mpt.planning.job import Cluster, Grid, Job, Spread
from mpt.planning.plan import MAIN, Planner
from mpt.planning.tail import CacheShape, follow
from mpt.planning.timing import pipeline_seconds
from tests.planning.shapes import SHAPES, config_folder
from tools import ROOT
from tools.benchmarks.plan_errors import Bench
from tools.benchmarks.schedule_balance import one_f_one_b_length


@pytest.mark.slow
def test_one_gpus_estimates_have_the_errors_that_the_docs_state(tmp_path):
    performance = (ROOT / "docs" / "performance.md").read_text()
    figures = list(Bench(tmp_path).figures())
    assert len(figures) == 44 and sum(each.is_fitted for each in figures) == 17
    for each in figures:
        assert f"{each.measured:,g}" in performance, each
        bound = 0.12 if each.unit == "GiB" else 0.4 if each.name.startswith("Attention") else 0.25
        assert abs(each.error) <= bound, each
    held_out = [abs(each.error) for each in figures if not each.is_fitted]
    assert np.median(held_out) <= 0.1


def test_the_lengths_are_log_normal_up_to_their_limit():
    lengths = Spread(4096, 0.8).lengths(2000, 16384)
    law = torch.distributions.LogNormal(np.log(4096), 0.8)
    for length in (1000, 4096, 10000, 16383):
        assert (lengths <= length).mean() == pytest.approx(law.cdf(torch.tensor(length)).item(), abs=1e-3)
    assert lengths.max() == 16384


def run_scheduler(engine, samples):
    """The decode steps and the tokens of prefill that the real scheduler needs, with made-up tokens."""
    rng, scheduler = np.random.default_rng(0), engine.scheduler
    prompts = rng.integers(1000, size=(samples.groups[-1] + 1, samples.shared[0] + 1))
    for group, length in zip(samples.groups, samples.own.tolist(), strict=True):
        engine.add(prompts[group], SamplingConfig(length), seed=0)
    scheduler.reserve()
    steps = prefilled = 0
    while not engine.is_idle:
        prefilled += scheduler.schedule(16).tokens
        burst = min(16, max(row.tokens_left for row in scheduler.running))
        steps += burst
        for row in scheduler.running:
            row.tokens += rng.integers(1000, size=min(burst, row.tokens_left)).tolist()
            row.finish_reason = None if row.tokens_left else "length"
        scheduler.retire_finished()
    return steps, prefilled


@pytest.mark.parametrize(
    ("sigma", "cached_tokens", "max_batch"), [(1, 10**6, 64), (1, 10**6, 6), (1, 6000, 64), (0, 3000, 64)]
)
def test_the_course_of_generation_is_that_of_the_engines_scheduler(sigma, cached_tokens, max_batch):
    model = GPTModel(GPTConfig(1000, 1, 16, 16, 1, 4096), Layout(torch.device("meta")))
    lengths = Spread(400, sigma).lengths(32, 2000)
    samples = Lengths.of_chains(np.arange(32) // 4, np.full(32, 63), lengths, np.zeros(32, bool))
    # A token has a key and a value of 16 numbers in fp32.
    budget = cached_tokens * 2 * 16 * 4
    engine = Engine(model, config=EngineConfig(cache_gib=budget / 2**30, max_batch=max_batch))
    course = follow(samples, CacheShape.of(engine.cache), budget, max_batch)
    steps, prefilled = run_scheduler(engine, samples)
    assert course.steps @ course.rows == pytest.approx(lengths.sum())
    assert course.steps.sum() == pytest.approx(steps, rel=0.1)
    assert sum(work.rows for work in course.prefills) == pytest.approx(prefilled, rel=0.5)


@pytest.mark.parametrize(("pp", "count", "sigma"), [(8, 256, 0), (4, 4, 1), (4, 12, 1), (4, 100, 1), (8, 64, 0.5)])
def test_the_bubble_is_that_of_a_simulated_pipeline(pp, count, sigma):
    costs = sorted(Spread(4096, sigma).lengths(count, 32768).tolist(), reverse=True)
    assert pipeline_seconds(costs, Grid(pp=pp)) == pytest.approx(one_f_one_b_length(costs, pp), rel=0.03)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Plans for two layers of the 8B model, all on one build of it."""
    fields = SHAPES["8b"] | {"num_hidden_layers": 2, "vocab_size": 1024}
    keys = {"model.path": config_folder(tmp_path_factory.mktemp("small"), fields), "rollout.max_new_tokens": 8192}
    keys |= {"rollout.prompts_per_step": 32, "train.microbatch_tokens": 8192}

    def planner(lengths=None, node_gpus=8, changes=None, **speeds):
        job = Job(load_config(None, keys | (changes or {}), GRPOConfig), 256, lengths)
        return Planner(job, Cluster(8, 80, node_gpus, Speeds(**speeds)))

    return planner


def test_the_longest_answer_decides_when_generation_ends(small):
    def generate(lengths, **changes):
        planner = small(lengths, changes=changes)
        return planner.time(planner.given).generate

    even, tailed = generate(Spread(1000, 0)), generate(Spread(600, 1))
    # Both have a mean of about 1,000 tokens, but the tail reaches 8,192.
    assert 5 * even < tailed < generate(None)
    assert generate(Spread(600, 1), **{"rollout.max_staleness": 3}) < tailed / 2


def test_a_full_cache_costs_time_and_a_slow_network_only_counts_between_nodes(small):
    planner = small()
    timer = planner.timer(MAIN)
    one = planner.sequence_bytes(Grid(dp=8))
    assert timer.generate(Grid(dp=8), 2 * one) > 3 * timer.generate(Grid(dp=8), 40 * one)

    def update(**cluster):
        planner = small(**cluster)
        return planner.time(planner.given._replace(cp=4)).update

    assert update(network_gbs=1) == update() == update(node_gpus=8) < update(node_gpus=2)
    assert update(node_gpus=2, network_gbs=1) > 5 * update(node_gpus=2)


def test_generating_ranks_overlap_with_training_only_with_staleness(small):
    times = []
    for staleness in (0, 1):
        planner = small(changes={"rollout.ranks": 4, "rollout.max_staleness": staleness, "algorithm.minibatches": 2})
        times.append(planner.time(planner.given))
    waiting, ahead = times
    assert waiting.weights > 0 and waiting.score == 0 < ahead.score
    assert waiting.total == pytest.approx(waiting.generate + waiting.update + waiting.weights)
    assert ahead.total == pytest.approx(max(ahead.generate, ahead.score + ahead.update) + ahead.weights)
