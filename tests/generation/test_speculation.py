"""Drafts save passes, and change no sample."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from mpt import GRPOTrainer, Layout, ParallelConfig, UsageError
from mpt.generation import Engine, EngineConfig, SamplingConfig
from mpt.generation.drafts import PRIOR_GUESSES, Drafter
from mpt.generation.scheduler import Generation, Prefix
from tests.generation.oracle import drain
from tests.generation.test_mixed_cache import KINDS, assert_as_uncached, limit_to, make_model, weights_of
from tests.generation.test_prefix_cache import check_accounts, drive_traffic
from tests.gpu_path.models import PENALTIES, build
from tests.gpu_path.test_graphs import DEVICES, graphed_engine
from tests.ranks import rank_device, run_ranks
from tests.tiny import ppo_settings
from tests.training.recording import assert_same_run, record_run
from tests.training.test_grpo import grpo_config
from tests.training.test_layouts import record_on_ranks

PROMPTS = [np.arange(length) * 7 % 101 for length in (2, 35)]
# Random weights repeat themselves at a low temperature, so that some drafts are right and some wrong.
COOL = SamplingConfig(36, temperature=0.15, n_samples_per_prompt=2)


@pytest.fixture(autouse=True)
def early_draft_tiles(monkeypatch):
    """These short sequences then take the path of long ones once they have a whole page of their own."""
    monkeypatch.setattr("mpt.generation.scheduler.LEAST_DRAFT_TILE_PAGES", 1)


def sample_all(engine, sampling=COOL, earlier=None):
    """`earlier` has an answer for each sample. The samples record their routes."""
    rows = [row for seed, prompt in enumerate(PROMPTS) for row in engine.add(prompt, sampling, seed)]
    for index, row in enumerate(rows):
        row.routes_from = 0 if engine.cache.routes else None
        row.earlier_answers = [answer for place, answer in enumerate(earlier or ()) if place // 2 == index // 2]
    while not engine.is_idle:
        engine.step()
        check_accounts(engine)
    engine.serve_peers()
    return rows


def plain_samples(model, sampling=COOL):
    engine = Engine(model, config=EngineConfig(speculation="off", cuda_graphs=False))
    rows = sample_all(engine, sampling)
    assert tokens_per_pass(engine) == 1
    return rows


def with_mistakes(rows):
    """The rows' own tokens with every seventh changed, so that drafts from them fail at every depth."""
    answers = [np.array(row.tokens) for row in rows]
    for answer in answers:
        answer[5::7] = 1
    return answers


def tokens_per_pass(engine):
    return engine.sampled_tokens / engine.sequence_passes


def assert_same_samples(actual, expected):
    for row, wanted in zip(actual, expected, strict=True):
        assert (row.tokens, row.finish_reason) == (wanted.tokens, wanted.finish_reason)
        assert row.logprobs == pytest.approx(wanted.logprobs, abs=2e-4)
        np.testing.assert_array_equal(*(each.routes_of(1, len(each.tokens)) for each in (row, wanted)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "filters"),
    [("gpt2", PENALTIES), ("alibi", {}), ("experts", {"top_k": 40, "top_p": 0.95}), ("hybrid", {"stop_ids": range(4)})],
)
def test_drafts_in_graphs_give_the_plain_samples(family, filters, device):
    model = build(family, device)
    sampling = replace(COOL, temperature=1.0, max_new_tokens=24, **filters)
    expected = plain_samples(model, sampling)
    engine, _ = graphed_engine(model, speculation=3)
    assert_same_samples(sample_all(engine, sampling, with_mistakes(expected)), expected)
    assert tokens_per_pass(engine) > 1.2


@pytest.mark.parametrize("seed", range(len(KINDS) + 1))
def test_random_traffic_with_long_drafts_leaks_nothing_and_changes_no_sample(seed):
    rng = random.Random(10 + seed)
    mixers = [*KINDS.values(), (None, None)][seed]
    engine = Engine(make_model(mixers), config=EngineConfig(speculation=rng.choice([2, 15]), max_batch=6))
    limit_to(engine, 96, 3 if seed % 2 else 30)
    plain, add = Engine(engine.model, config=EngineConfig(speculation="off")), engine.add

    def add_with_answers(prompt, sampling, seed, **options):
        rows = add(prompt, sampling, seed, **options)
        answers = with_mistakes(plain.generate([prompt], sampling, [seed]))
        for row in rows:
            row.earlier_answers = answers
        return rows

    engine.add = add_with_answers
    rows = [row for row in drive_traffic(engine, rng, weights_of, 50) if row.tokens]
    assert_as_uncached([make_model(mixers, version=version) for version in (0, 1)], rows)
    assert tokens_per_pass(engine) > 1


def test_the_next_turn_continues_from_a_state_inside_an_accepted_draft():
    model = make_model(KINDS["all kinds"])
    whole, *_ = plain_samples(model, replace(COOL, temperature=1.0))
    engine = Engine(model, config=EngineConfig(speculation=15))
    with engine.tracked_weights():
        (first,) = engine.add(PROMPTS[0], SamplingConfig(36, stop_ids=[whole.tokens[6]]), 0)
        first.earlier_answers = [np.array(whole.tokens)]
        drain(engine)
        assert (len(first.tokens), engine.sequence_passes) == (7, 2)
        (second,) = engine.generate([[*first.all_ids, 1, 2]], SamplingConfig(4), [1])
    assert second.prefill_tokens == 2
    assert_as_uncached([model], [first, second])


@pytest.mark.parametrize("padding", [-100, 1000])
def test_ids_outside_the_vocabulary_are_not_drafted(padding):
    model = build("llama", layers=1)
    sampling = replace(COOL, max_new_tokens=12)
    expected = plain_samples(model, sampling)
    padded = [np.array([*row.tokens[:5], *[padding] * 7]) for row in expected]
    assert_same_samples(sample_all(Engine(model, config=EngineConfig(speculation=3)), sampling, padded), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
def test_the_kernels_verify_drafts_in_replays_while_the_cache_moves():
    prompt, sampling = np.arange(12) * 7 % 101, SamplingConfig(13)
    plain = Engine(build("hybrid"), config=EngineConfig(speculation="off")).generate([prompt], sampling, [0])
    engine, graphs = graphed_engine(build("hybrid", kernels="triton"), speculation=3)
    engine.burst = 1
    rows = engine.add(prompt, sampling, 0)
    rows[0].earlier_answers = with_mistakes(plain)
    while not engine.is_idle:
        engine.step()
        for pool in engine.cache.pools:
            pool._grow(pool.capacity + 1)
    assert_same_samples(rows, plain)
    assert tokens_per_pass(engine) > 1.5
    assert any(graph.replays > 1 for graph in graphs if graph.function.func.__self__.shape.state_rounds > 1)


def test_a_finished_sibling_is_drafted_from():
    engine = Engine(build("llama"))
    (first,) = engine.add(PROMPTS[1], SamplingConfig(40), 0)
    while len(first.tokens) < 36:
        engine.step()
    (twin,) = engine.add(PROMPTS[1], SamplingConfig(40), 0)
    steps = 0
    while not engine.is_idle:
        engine.step()
        steps += 1
    assert twin.tokens == first.tokens
    assert steps < 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_auto_drafts_where_they_are_right_and_repeats_exactly(dtype):
    engine = Engine(build("llama", dtype=dtype))
    earlier = with_mistakes(plain_samples(engine.model))
    first, second = (sample_all(engine, earlier=earlier) for _ in range(2))
    assert [(row.tokens, row.logprobs) for row in first] == [(row.tokens, row.logprobs) for row in second]
    assert tokens_per_pass(engine) > 1.2


def test_auto_stops_drafting_when_drafts_fail():
    engine, drafted = Engine(build("llama", layers=1)), []
    decode = engine.decoder.decode

    def count_drafts(rows, *arguments):
        drafted.append(sum(len(row.draft) for row in rows))
        return decode(rows, *arguments)

    engine.decoder.decode = count_drafts
    engine.generate(PROMPTS[:1], SamplingConfig(100, temperature=100, n_samples_per_prompt=16), [0])
    assert sum(drafted[50:]) < 0.02 * 16 * 50


def running_rows(prompts):
    rng = np.random.default_rng(0)
    rows = [Generation(PROMPTS[0], COOL, 0, frozenset(), Prefix(text=bytes([prompt]))) for prompt in prompts]
    for row in rows:
        row.tokens += rng.integers(10**6, size=200).tolist()
    return rows


def test_a_preempted_sample_is_not_guessed_from_itself():
    drafter, rows = Drafter(), running_rows([0, 0])
    for running in (rows, rows[:1], rows):
        drafter.follow(running)
        drafter.read(1000)
    # Only the second sample's first token follows a context that was seen before.
    assert [tried - PRIOR_GUESSES for _, tried in drafter._records.values()] == [1]


def test_the_tables_of_all_prompts_share_one_bound(monkeypatch):
    monkeypatch.setattr("mpt.generation.drafts.MAX_ENTRIES", 1000)
    drafter = Drafter()
    drafter.follow(running_rows(range(10)))
    for _ in range(400):
        drafter.read(5)
        assert sum(len(group.table) for group in drafter._groups.values()) <= 1000 + 10 * 5 * 4


@pytest.mark.parametrize("value", [16, -1, "on", True])
def test_a_bad_value_is_refused(value):
    with pytest.raises(UsageError, match="speculation must be auto, off or a number"):
        EngineConfig(speculation=value)


def test_the_key_takes_off_and_numbers(tmp_path):
    settings = ppo_settings(tmp_path) | {"rollout.temperature": 0.1, "rollout.stop_ids": []}
    # The second is what YAML makes of a bare off.
    for value, is_on in (("off", False), (False, False), ("4", True)):
        metrics = GRPOTrainer(grpo_config(settings, rollout__speculation=value)).train_step()
        assert (metrics["rollout/tokens_per_pass"] > 1) == is_on


SHORT = replace(COOL, max_new_tokens=14)
LAYOUTS = {"experts": ParallelConfig(2, 2, ep=2), "hybrid": ParallelConfig(1, 2)}


def on_layouts(answers, config):
    results = {}
    for family, parallel in LAYOUTS.items():
        layout = Layout.create(parallel, rank_device())
        engine = Engine(build(family, layout=layout), config=EngineConfig(speculation=4))
        # The replicas of an EP group have drafts of different lengths in the same pass.
        rows = sample_all(engine, SHORT, answers[family][layout.ep.rank :])
        results[family] = tokens_per_pass(engine), rows
    return results, record_on_ranks(config)


@pytest.mark.slow
def test_eight_ranks_with_drafts_equal_one_process_without(tmp_path):
    settings = ppo_settings(tmp_path) | {"rollout.temperature": 0.2, "rollout.max_new_tokens": 14, "train.steps": 1}
    split = {"parallel__tp": 2, "parallel__pp": 2, "output": str(tmp_path / "split")}
    expected = {family: plain_samples(build(family), SHORT) for family in LAYOUTS}
    answers = {family: with_mistakes(rows) for family, rows in expected.items()}
    ranks = run_ranks(8, on_layouts, answers, grpo_config(settings, **split))
    for results, _ in ranks:
        for family, (gain, rows) in results.items():
            assert gain > 1.2
            assert_same_samples(rows, expected[family])
    run = ranks[0][1]
    assert run["metrics"][0]["rollout/tokens_per_pass"] > 1
    assert_same_run(run, record_run(grpo_config(settings, rollout__speculation="off")))
