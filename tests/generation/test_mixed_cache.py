"""Recurrent and windowed layers sample what an uncached pass gives, and keep only what they need."""

import os
import random
from dataclasses import replace

import pytest
import torch

import mpt.generation.mixed_scheduler
import mpt.generation.staged_prefill
from mpt import Layout, ParallelConfig, UsageError
from mpt.generation import Engine, EngineConfig, SamplingConfig
from mpt.generation.cache import PAGE_SIZE
from mpt.generation.server.scoring import score_tokens
from mpt.models.config import DELTA_NET_PROJECTIONS, Adapter, GPTConfig
from mpt.models.gpt import GPTModel
from mpt.models.layers import DeltaNetSpec
from mpt.models.tuning import add_adapter
from mpt.parallel.weights import RandomWeights
from mpt_kernels import sample
from tests.generation.oracle import drain
from tests.generation.test_prefix_cache import EIGHT, check_accounts, drive_traffic, finish, text
from tests.gpu_path.models import FAMILIES
from tests.ranks import rank_device, run_ranks
from tests.tiny import VOCAB, make_tokenizer

DELTA, FULL = "delta", None
# A number is a window.
KINDS = {
    "hybrid": (DELTA, FULL, DELTA),
    "some windows": (11, FULL, 20),
    "all kinds": (DELTA, 17, FULL, DELTA),
    "only windows": (5, 5),
    "only states": (DELTA, DELTA),
}
SEEDS = range(*map(int, os.environ.get("TRAFFIC_SEEDS", "0:5").split(":")))
# The last of these are more than the decode step knows.
STOP_IDS = range(5, 17)


def weights_of(version):
    return RandomWeights(seed=version % 2, std=0.15)


def make_model(mixers, layout=None, version=0, dtype=torch.float32):
    fields = FAMILIES["llama"] | {"rotary_frequencies": tuple(0.5**pair for pair in range(8))}
    config = GPTConfig(len(VOCAB), len(mixers), 32, 48, num_heads=2, max_positions=2000, **fields)
    layers = [
        replace(layer, mixer=DeltaNetSpec(32, 2, 4, 16, 10) if mixer == DELTA else replace(layer.mixer, window=mixer))
        for layer, mixer in zip(config.layers, mixers, strict=True)
    ]
    return GPTModel(replace(config, layers=tuple(layers)), layout, dtype=dtype, weights=weights_of(version))


def make_engine(kind, layout=None, burst=4, dtype=torch.float32, **config):
    engine = Engine(make_model(KINDS[kind], layout, dtype=dtype), config=EngineConfig(**config))
    engine.burst = burst
    return engine


def limit_to(engine, tokens, factor=1.0):
    engine.cache.budget_gib = factor * engine.cache.least_bytes(tokens // PAGE_SIZE + 1) / 2**30


@torch.no_grad()
def assert_as_uncached(models, rows):
    """Each token is the one that its seed draws from a full pass of the weights of its version."""
    for row in rows:
        ids, first = torch.tensor(row.all_ids[None]), len(row.prompt_ids) - 1
        passes = {version: models[version](ids)[0, :, : len(VOCAB)] for version in {each % 2 for each in row.versions}}
        logits = torch.stack([passes[version % 2][place] for place, version in enumerate(row.versions, first)])
        positions = torch.arange(first, first + len(logits))
        temperature = torch.full(positions.shape, float(row.sampling.temperature))
        tokens, logprobs = sample(logits, torch.full_like(positions, row.seed), positions, temperature)
        assert row.tokens == tokens.tolist()
        assert row.logprobs == pytest.approx(logprobs.tolist(), abs=5e-5)


def random_traffic(mixers, seed, layout=None, actions=100):
    rng = random.Random(seed)
    options = {"max_batch": rng.choice([2, 6, 30]), "prefill_tokens": rng.choice([7, 40, 8192])}
    engine = Engine(make_model(mixers, layout), config=EngineConfig(prefix_cache=seed % 7 != 4, **options))
    engine.burst = rng.choice([1, 2, 5, 16])
    limit_to(engine, 96, rng.choice([1, 1.5, 3, 30]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mpt.generation.mixed_scheduler, "LEAST_SHARED_TOKENS", rng.choice([1, 16, 64]))
        patch.setattr(mpt.generation.mixed_scheduler, "EXPECTED_TOKENS", (0, 1024)[seed % 2])
        return [row for row in drive_traffic(engine, rng, weights_of, actions, STOP_IDS) if row.tokens]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_traffic_leaks_nothing_and_changes_no_sample(seed):
    mixers = list(KINDS.values())[seed % len(KINDS)]
    assert_as_uncached([make_model(mixers, version=version) for version in (0, 1)], random_traffic(mixers, seed))


# Each pipeline stage of these lacks some kind of layer.
SPLIT_MIXERS = [(DELTA, DELTA, 17, FULL), (FULL, 5, DELTA, DELTA)]


def traffic_on_ranks():
    results = []
    for config, mixers in zip((ParallelConfig(2, 2), ParallelConfig(1, 4)), SPLIT_MIXERS, strict=True):
        rows = random_traffic(mixers, 5, Layout.create(config, rank_device()), actions=30)
        results.append([replace(row, node=None, lent_leaf=None) for row in rows])
    return results


@pytest.mark.slow
def test_tp_and_pp_sample_as_one_process_does():
    first, *others = run_ranks(4, traffic_on_ranks)
    for mixers, rows in zip(SPLIT_MIXERS, first, strict=True):
        assert any(row.cached_tokens > PAGE_SIZE for row in rows)
        assert_as_uncached([make_model(mixers, version=version) for version in (0, 1)], rows)

    def decisions(results):
        return [(row.tokens, row.prefill_tokens) for rows in results for row in rows]

    assert all(decisions(other) == decisions(first) for other in others)


@pytest.mark.parametrize("kind", ["hybrid", "all kinds"])
def test_a_prompt_is_read_once_and_a_later_turn_reads_only_what_was_appended(kind):
    engine = make_engine(kind, burst=16, max_batch=3, prefill_tokens=20)
    # The samples end at different steps of a burst, by a stop id or at their length.
    sampling = SamplingConfig(10, stop_ids=range(5, 13))
    with engine.tracked_weights():
        rows = engine.generate([text(70, 0)], replace(sampling, n_samples_per_prompt=5), [0])
        assert [row.prefill_tokens for row in rows] == [69, 0, 0, 0, 0]
        reasons = set()
        for turn in range(3):
            reasons |= {row.finish_reason for row in rows}
            rows = engine.generate([[*row.all_ids, *text(6, turn)] for row in rows], sampling, range(5))
            assert {row.prefill_tokens for row in rows} == {6}
    assert reasons == {"stop", "length"}
    assert_as_uncached([engine.model], rows)


def test_a_state_that_ran_past_a_stop_string_is_not_parked():
    engine, prompt = make_engine("hybrid", burst=16), text(30, 0)
    engine.tokenizer = mpt.Tokenizer(make_tokenizer())
    stop = engine.tokenizer.ids_to_text(finish(engine, prompt).tokens[2:4])
    with engine.tracked_weights():
        first = finish(engine, prompt, replace(EIGHT, stop=[stop]))
        second = finish(engine, [*first.all_ids, 1, 2])
    assert (len(first.tokens), second.cached_tokens) == (4, 29)
    assert_as_uncached([engine.model], [second])


def test_a_pass_holds_a_bounded_number_of_short_reads(monkeypatch):
    monkeypatch.setattr(mpt.generation.staged_prefill, "MOST_RECURRENT_PIECES", 2)
    engine, chunks = make_engine("all kinds"), []
    run_batches = engine.model.run_batches

    def count_chunks(passes, head):
        chunks.extend(plan.num_chunks for batch in passes for plan in batch.recurrent_plans.values())
        return run_batches(passes, head)

    with monkeypatch.context() as patch, engine.tracked_weights():
        patch.setattr(engine.model, "run_batches", count_chunks)
        first = engine.generate([[token, 1, 2] for token in range(1, 6)], EIGHT, range(5))
        second = engine.generate([[*row.all_ids, 1, 2] for row in first], EIGHT, range(5))
    assert chunks == [2, 2, 1, 2, 2, 1]
    assert_as_uncached([engine.model], first + second)


def test_prompts_with_a_long_common_start_read_it_twice():
    engine, system = make_engine("all kinds"), text(5 * PAGE_SIZE, 0)
    rows = engine.generate([[*system, token, 1, 1] for token in range(1, 5)], EIGHT, range(4))
    assert [row.prefill_tokens for row in rows] == [82, 82, 2, 2]
    assert_as_uncached([engine.model], rows)


@pytest.mark.parametrize("kind", ["hybrid", "some windows"])
def test_preempted_samples_are_the_same_and_the_budget_holds(kind, monkeypatch):
    monkeypatch.setattr(mpt.generation.mixed_scheduler, "EXPECTED_TOKENS", 0)
    engine = make_engine(kind)
    limit_to(engine, 64, 2)
    rows = [engine.add(text(10, seed), SamplingConfig(50), seed)[0] for seed in range(3)]
    while not engine.is_idle:
        engine.step()
        check_accounts(engine)
    assert engine.scheduler.preemptions
    assert_as_uncached([engine.model], rows)


def test_requests_that_may_fill_the_whole_cache_still_run_together(monkeypatch):
    monkeypatch.setattr(mpt.generation.mixed_scheduler, "EXPECTED_TOKENS", 1)
    engine = make_engine("hybrid", burst=16)
    limit_to(engine, 320)
    first, second = engine.add([1, 2], SamplingConfig(engine.max_length - 2, n_samples_per_prompt=2), 0)
    engine.step()
    assert len(engine.step()) == 2
    engine.cancel([second])
    for _ in range(25):
        engine.step()
        check_accounts(engine)
    assert first.length == 320
    assert_as_uncached([engine.model], [first])


def test_the_budget_is_divided_anew_for_a_longer_request():
    engine = make_engine("hybrid")
    limit_to(engine, 400)
    with engine.tracked_weights():
        rows = engine.add([1, 2], replace(EIGHT, n_samples_per_prompt=6), 0)
        assert len(engine.step()) > 2
        rows += engine.add(text(engine.max_length - 8, 0), EIGHT, 0)
        drain(engine)
        check_accounts(engine)
    assert_as_uncached([engine.model], rows)
    with pytest.raises(UsageError, match=r"the 400 tokens .* rollout\.cache_gib"):
        engine.add(text(393, 0), EIGHT, 0)


@pytest.mark.parametrize("kind", ["some windows", "only windows"])
def test_a_windowed_layers_cache_stops_growing(kind):
    sizes = []
    for prompt_tokens, new_tokens in ((100, 20), (1290, 60)):
        engine = make_engine(kind, prefill_tokens=64)
        with engine.tracked_weights():
            row = finish(engine, text(prompt_tokens, 0), SamplingConfig(new_tokens))
        assert_as_uncached([engine.model], [row])
        sizes.append([len(keys) for keys, _ in engine.cache.layers])
    for window, short, long in zip(KINDS[kind], *sizes, strict=True):
        assert short == long < 10 if window else long > 1350 / PAGE_SIZE


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.bfloat16, 0.15)], ids=str)
def test_later_turns_with_lora_agree_with_the_servers_scores(dtype, tolerance):
    engine = make_engine("all kinds", dtype=dtype)
    groups = tuple((name,) for name in DELTA_NET_PROJECTIONS)
    add_adapter(engine.model, Adapter(4, 8.0, groups, (0, 3)), RandomWeights())
    generator = torch.Generator().manual_seed(0)
    for factor in filter(lambda parameter: parameter.requires_grad, engine.model.parameters()):
        factor.data.copy_(0.1 * torch.randn(factor.shape, generator=generator))
    with engine.tracked_weights():
        row = finish(engine, [*finish(engine, text(40, 0)).all_ids, 1, 2, 3])
    scores = score_tokens(engine.model, row.all_ids, len(row.prompt_ids), 1, 1.0)
    assert row.logprobs == pytest.approx([score.logprob for score in scores], abs=tolerance)
