"""The device starts the next burst before the host has read the last one, and no sample changes."""

import os
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import mpt.generation.decoder
import mpt.generation.route_cache
import mpt.generation.speculation
from mpt import Layout, ParallelConfig, Tokenizer
from mpt.generation import Engine, EngineConfig, SamplingConfig
from mpt.generation.cuda_graphs import CudaGraphs
from tests.generation.oracle import drain
from tests.generation.test_mixed_cache import KINDS, STOP_IDS, assert_as_uncached, limit_to, make_model, weights_of
from tests.generation.test_prefix_cache import drive_traffic, text
from tests.generation.test_speculation import assert_same_samples
from tests.gpu_path.host_syncs import no_syncs
from tests.gpu_path.models import PENALTIES, build
from tests.gpu_path.test_graphs import DEVICES, PROMPTS, graphed_engine
from tests.ranks import rank_device, run_ranks
from tests.tiny import make_tokenizer

MIXERS = [*KINDS.values(), (None, None)]
SEEDS = range(*map(int, os.environ.get("TRAFFIC_SEEDS", "0:6").split(":")))


def run_ahead(engine, burst=6, steps=2):
    """Returns a list that gets the steps that each burst leaves running."""
    engine.burst, engine.steps_ahead = burst, steps
    decode, counts = engine.decoder.decode, []
    engine.decoder.decode = lambda *arguments: counts.append(arguments[-1]) or decode(*arguments)
    return counts


def sample_with_routes(engine, samplings):
    rows = [row for seed, each in enumerate(samplings) for row in engine.add(PROMPTS[seed % 3], each, seed)]
    for row in rows:
        row.routes_from = 0 if engine.cache.routes else None
    drain(engine)
    return rows


def plain_engine(model):
    return Engine(model, config=EngineConfig(cuda_graphs=False, speculation="off"))


def traffic(seed, layout=None, actions=100):
    rng, mixers = random.Random(seed), MIXERS[seed % len(MIXERS)]
    config = EngineConfig(speculation="off", max_batch=rng.choice([2, 6, 30]), prefix_cache=seed % 7 != 4)
    engine = Engine(make_model(mixers, layout), config=config)
    counts = run_ahead(engine, *rng.choice([(3, 1), (5, 2), (7, 3), (16, 2)]))
    limit_to(engine, 96, rng.choice([1, 1.5, 3, 30]))
    rows = drive_traffic(engine, rng, weights_of, actions, STOP_IDS if seed % 2 else STOP_IDS[:4])
    return [replace(row, node=None, lent_leaf=None) for row in rows if row.tokens], any(counts)


def assert_traffic_as_uncached(seed, rows):
    assert_as_uncached([make_model(MIXERS[seed % len(MIXERS)], version=version) for version in (0, 1)], rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_traffic_leaks_nothing_and_changes_no_sample(seed):
    rows, has_run_ahead = traffic(seed)
    assert has_run_ahead
    assert_traffic_as_uncached(seed, rows)


def traffic_at_tp_2():
    return traffic(2, Layout.create(ParallelConfig(2, 1), rank_device()), actions=40)


@pytest.mark.slow
def test_tp_samples_as_one_process_does():
    for rows, has_run_ahead in run_ranks(2, traffic_at_tp_2):
        assert has_run_ahead
        assert_traffic_as_uncached(2, rows)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["alibi", "experts", "hybrid"])
def test_rows_join_and_leave_graphs_that_run_ahead(family, device):
    engine, graphs = graphed_engine(build(family, device), speculation="off", max_batch=5)
    counts = run_ahead(engine)
    sampling = SamplingConfig(26, 2.0, n_samples_per_prompt=2, stop_ids=range(4))
    samplings = [sampling, replace(sampling, max_new_tokens=11), sampling, replace(sampling, top_k=30)]
    assert_same_samples(*(sample_with_routes(each, samplings) for each in (engine, plain_engine(engine.model))))
    assert sum(counts) > 8 and len(graphs) > 1


LONG_AND_SHORT = [SamplingConfig(length, n_samples_per_prompt=2, stop_ids=range(4)) for length in (26, 11, 20)]


def graphs_at_tp_2():
    layout = Layout.create(ParallelConfig(2, 1), rank_device())
    engine, _ = graphed_engine(make_model((None, None), layout), speculation="off", max_batch=5)
    counts = run_ahead(engine)
    rows = sample_with_routes(engine, LONG_AND_SHORT)
    # These graphs hold collectives, and are freed while their last steps may still be queued.
    engine.add(PROMPTS[0], LONG_AND_SHORT[0], 0)
    engine.step()
    engine.free_memory()
    return rows, counts


@pytest.mark.slow
def test_graphs_with_collectives_run_ahead():
    expected = sample_with_routes(plain_engine(make_model((None, None))), LONG_AND_SHORT)
    for rows, counts in run_ranks(2, graphs_at_tp_2):
        assert_same_samples(rows, expected)
        assert sum(counts) > 8 and counts[-1] == 2


def test_a_sample_with_penalties_joins_and_then_nothing_runs_ahead():
    engine = plain_engine(build("llama", layers=1))
    counts = run_ahead(engine)
    samplings = SamplingConfig(30), SamplingConfig(30, **PENALTIES)
    rows = engine.add(PROMPTS[0], samplings[0], 0)
    engine.step()
    rows += engine.add(PROMPTS[1], samplings[1], 1)
    drain(engine)
    assert counts[0] == 2 and not any(counts[1:])
    assert_same_samples(rows, sample_with_routes(plain_engine(engine.model), samplings))


def test_drafts_take_over_when_the_batch_has_shrunk(monkeypatch):
    monkeypatch.setattr(mpt.generation.speculation, "MAX_AUTO_SEQUENCES", 1)
    engine = Engine(build("hybrid"))
    counts = run_ahead(engine)
    samplings = SamplingConfig(60, 0), SamplingConfig(10, 0)
    expected = sample_with_routes(plain_engine(engine.model), samplings)
    rows = [engine.add(PROMPTS[seed], each, seed)[0] for seed, each in enumerate(samplings)]
    rows[0].earlier_answers = [np.array(expected[0].tokens)]
    drain(engine)
    assert_same_samples(rows, expected)
    assert counts[0] == 2 and engine.sampled_tokens > engine.sequence_passes


@pytest.mark.parametrize("length", range(3, 10))
@pytest.mark.parametrize("end", ["stop id", "limit", "stop string"])
def test_a_turn_that_ends_around_the_steps_ahead_is_continued_rightly(end, length):
    engine = Engine(make_model(KINDS["hybrid"]), Tokenizer(make_tokenizer()), EngineConfig(speculation="off"))
    prompt, endless = text(30, 1), SamplingConfig(20, 2.0, ignore_eos=True)
    tokens = engine.generate([prompt], endless, [0])[0].tokens[:length]
    options = {
        "stop id": {"stop_ids": tokens[-1:]},
        "limit": {"max_new_tokens": length},
        "stop string": {"stop": [engine.tokenizer.ids_to_text(tokens[-2:])]},
    }
    run_ahead(engine)
    with engine.tracked_weights():
        (first,) = engine.add(prompt, replace(endless, **options[end]), 0)
        engine.generate([prompt[:3]], endless, [1])
        (second,) = engine.generate([[*first.all_ids, 1, 2]], SamplingConfig(3), [2])
    assert first.tokens == tokens
    # The device does not know stop strings, so there the state has moved on and cannot be kept.
    assert (second.prefill_tokens == 2) == (end != "stop string")
    assert_as_uncached([engine.model], [first, second])


def test_samples_of_one_length_take_no_further_pass():
    engine = plain_engine(build("llama", layers=1))
    counts = run_ahead(engine, burst=16)
    engine.generate(PROMPTS, SamplingConfig(50), range(3))
    assert (counts, engine.decode_passes) == ([2, 2, 2, 0], 50)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "hybrid"])
@torch.no_grad()
def test_the_next_burst_is_launched_without_waiting_for_the_device(family, device, monkeypatch):
    monkeypatch.setattr(mpt.generation.decoder, "start_download", lambda _: lambda: torch.zeros(1))
    engine = plain_engine(build(family, device, torch.bfloat16, kernels="triton"))
    rows = engine.add(np.arange(20), SamplingConfig(16, n_samples_per_prompt=3), 0)
    engine.scheduler.reserve()
    with no_syncs(device):
        engine.scheduler.schedule(16).prefill(engine.cache, max_tokens=32)
        engine.decoder.decode(rows[:2], 1, steps_ahead=2)
        rows[1].steps_ahead, rows[1].column_ahead = 2, 1
        engine.decoder.decode(rows[1:], 1, steps_ahead=1)
    assert engine.decoder._draws_ahead.shape == (1, 3, 2)


def test_routes_are_copied_before_the_steps_ahead_and_awaited_after_their_launch(monkeypatch):
    engine, events = plain_engine(build("experts")), []
    run_ahead(engine)
    run_burst = engine.decoder.run_burst
    engine.decoder.run_burst = lambda lanes, steps: events.append(steps) or run_burst(lanes, steps)

    def start_download(tensor):
        events.append("copy")
        return lambda: events.append("wait") or tensor

    monkeypatch.setattr(mpt.generation.route_cache, "start_download", start_download)
    (row,) = engine.add(PROMPTS[1], SamplingConfig(20, ignore_eos=True), 0)
    row.routes_from = 0
    engine.step()
    assert events == [4, "copy", 2, "wait"]
    assert len(row.routes) == row.length - 1


def test_the_stream_of_the_graphs_memory_waits_for_the_steps_ahead(monkeypatch):
    engine, events = plain_engine(build("llama", layers=1)), []
    run_ahead(engine)
    graphs = CudaGraphs.__new__(CudaGraphs)
    graphs.device, graphs.stream = "a GPU", mock.Mock(wait_stream=events.append)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"the stream of {device}")
    engine.decoder._capture = graphs
    engine.decoder.run_burst = lambda _, steps: events.append(steps)
    engine.add(PROMPTS[1], SamplingConfig(20, ignore_eos=True), 0)
    engine.step()
    assert events == [4, 2, "the stream of a GPU"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "experts"])
def test_the_default_engine_leaves_the_gpu_busy_between_bursts(family):
    engine = Engine(build(family, "cuda", torch.bfloat16))
    for row in engine.add(PROMPTS[1], SamplingConfig(60, n_samples_per_prompt=96), 0):
        row.routes_from = 0
    engine.step()
    run_burst = engine.decoder.run_burst

    def slowly(lanes, steps):
        run_burst(lanes, steps)
        torch.cuda._sleep(10**9)

    engine.decoder.run_burst = slowly
    engine.step()
    assert not torch.cuda.current_stream().query()
    assert not engine.decoder._capture.stream.query()
