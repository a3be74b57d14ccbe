"""The graph path: on a CPU with only the capture left out, and on a GPU with real graphs."""

import gc
import itertools
import weakref
from collections import defaultdict
from functools import partial
from itertools import chain
from unittest import mock

import numpy as np
import pytest
import torch

from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.config.parallel import OptimConfig
from mpt.generation.cuda_graphs import CudaGraphs
from mpt.generation.decoder import Decoder
from mpt.generation.engine import Engine
from mpt.parallel.optimizer import ShardedAdam
from tests.generation.oracle import drain
from tests.gpu_path.models import FAMILIES, PENALTIES, build
from tests.gpu_path.replays import CheckedGraph

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPTS = [np.arange(length) * 7 % 101 for length in (1, 5, 35)]
SHORT = SamplingConfig(5, n_samples_per_prompt=2)


def graphed_engine(model, **config):
    """An engine on the graph path, and the list of all the graphs that it captures."""
    engine, graphs = Engine(model, config=EngineConfig(**config)), []

    def new_capture():
        if model.layout.device.type == "cuda":
            capture = CudaGraphs(model.layout.device)
        elif model.kernels == "triton":
            capture = partial(CheckedGraph, same_calls=True)
        else:
            capture = partial(CheckedGraph, same_calls=False, exempt=lambda: chain(*engine.cache.layers))
        return lambda function: graphs.append(capture(function)) or graphs[-1]

    engine.burst, engine.decoder = 4, Decoder(model, engine.cache, new_capture)
    return engine, graphs


def assert_same_as_eager(engine, sampling=SHORT, prompts=PROMPTS):
    eager = Engine(engine.model, config=EngineConfig(cuda_graphs=False))
    actual, expected = (each.generate(prompts, sampling, range(len(prompts))) for each in (engine, eager))
    assert [row.tokens for row in actual] == [row.tokens for row in expected]
    torch.testing.assert_close(*([row.logprobs for row in rows] for rows in (actual, expected)), rtol=0, atol=2e-5)
    return [row.tokens for row in actual]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "filters"),
    [("gpt2", {}), ("llama", {"top_k": 40, "top_p": 0.95}), ("gpt2", PENALTIES), ("hybrid", {"temperature": 3})],
)
def test_buckets_give_the_same_tokens(family, filters, device):
    # Rows wait for a place, cross a page and end early, so that buckets are part empty and get reloaded.
    engine, graphs = graphed_engine(build(family, device), max_batch=7)
    sampling = SamplingConfig(20, n_samples_per_prompt=3, stop_ids=range(8), **filters)
    lengths = {len(tokens) for tokens in assert_same_as_eager(engine, sampling)}
    assert len(lengths) > 3 and max(lengths) > 16
    assert len(graphs) > 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_later_turns_from_the_prefix_cache_give_the_same_tokens(family, device):
    engine, _ = graphed_engine(build(family, device))
    with engine.tracked_weights():
        first = engine.generate(PROMPTS[1:], SHORT, range(2))
        assert_same_as_eager(engine, SHORT, [[*row.all_ids, *range(19)] for row in first])
    assert engine.prefill_tokens <= 4 + 34 + 4 * 19


@pytest.mark.parametrize("device", DEVICES)
def test_graphs_record_the_same_routes(device):
    graphed, _ = graphed_engine(build("experts", device))
    routes = []
    for engine in (graphed, Engine(graphed.model, config=EngineConfig(cuda_graphs=False))):
        engine.generate(PROMPTS, SHORT, range(3, 6))
        engine.free_cache()
        rows = [row for seed, prompt in enumerate(PROMPTS) for row in engine.add(prompt, SHORT, seed)]
        for row in rows:
            row.routes_from = 0
        drain(engine)
        routes.append(np.concatenate([row.routes.rows() for row in rows]))
    np.testing.assert_array_equal(*routes)
    assert (routes[0][:, 0, 0] != routes[0][:, 0, 1]).all(), "a slot was never written"


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", PENALTIES),
        pytest.param("experts", {}, marks=pytest.mark.slow),
        pytest.param("hybrid", {}, marks=pytest.mark.slow),
    ],
    ids=["plain", "penalized", "experts", "hybrid"],
)
def test_replays_repeat_every_launch_and_address(family, options):
    model = build(family, layers=1 + (family == "hybrid"), kernels="triton")
    engine, graphs = graphed_engine(model)
    engine.burst = 2
    sampling = SamplingConfig(3, n_samples_per_prompt=2, **options)
    engine.generate(PROMPTS[2:], sampling, [0])
    # The second cache lies elsewhere and is larger, and nothing may use the first.
    abandoned = [tensor.fill_(111) for tensor in engine.cache.tensors]
    engine.free_cache()
    engine.cache.reserve(40)
    engine.cache.free.reverse()
    (row, _) = engine.generate([PROMPTS[2][1:]], sampling, [1])
    assert all((tensor == 111).all() for tensor in abandoned)
    twin = build(family, layers=len(model.blocks))
    (expected, _) = Engine(twin).generate([PROMPTS[2][1:]], sampling, [1])
    assert row.tokens == expected.tokens and row.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    (graph,), (step,) = graphs, engine.decoder.steps.values()
    assert graph.replays == 5
    calls = {str(call[0]) for call in graph.first.calls}
    assert {"attend_parts", "_draw"} <= calls
    assert "aten.lift_fresh.default" not in calls, "a graph would keep this host data as it was"

    watched = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), model.rotary)}
    owned = (*vars(step).values(), *vars(step.routes or step).values(), engine.decoder.places.table)
    buffers = {each.untyped_storage().data_ptr() for each in owned if isinstance(each, torch.Tensor)}
    assert graph.first.addresses - buffers == watched, "the step reads memory whose moving would go unnoticed"


def test_a_planted_change_is_caught():
    state, counter = [torch.ones(2)], itertools.count()
    moving = CheckedGraph(lambda: state.append(state[-1] + 1), same_calls=True)
    baked = CheckedGraph(lambda: state[0].add_(next(counter)), same_calls=True)
    for graph, message in ((moving, "address"), (baked, "argument")):
        graph()
        with pytest.raises(AssertionError, match=message):
            graph()


@pytest.mark.parametrize("device", DEVICES)
def test_graphs_survive_an_update(device):
    model = build("llama", device)
    optimizer = ShardedAdam(model, model.layout, OptimConfig())
    engine, graphs = graphed_engine(model)
    before, captured = assert_same_as_eager(engine), len(graphs)
    for parameter in model.parameters():
        parameter.grad.copy_(parameter.detach().cos() - 0.98)
    optimizer.step(lr=0.1)
    engine.weights_changed(1)
    assert assert_same_as_eager(engine) != before
    assert len(graphs) == captured > 0


MOVES = {
    "freed graphs": lambda engine: engine.free_memory(),
    "weights into buckets": lambda engine: ShardedAdam(engine.model, engine.model.layout, OptimConfig()),
    "replaced weights": lambda engine: engine.model.load_state_dict(
        {name: 2 * weight for name, weight in engine.model.state_dict().items()}, assign=True
    ),
    "rotary table": lambda engine: setattr(engine.model, "rotary", engine.model.rotary.flip(0)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("move", MOVES)
def test_graphs_are_dropped_when_their_memory_moves(move, device):
    engine, graphs = graphed_engine(build("llama", device, layers=1))
    assert_same_as_eager(engine)
    captured = len(graphs)
    MOVES[move](engine)
    assert_same_as_eager(engine)
    assert len(graphs) == 2 * captured > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["alibi", "experts", "hybrid"])
def test_graphs_outlive_the_growth_and_the_release_of_the_cache(family, device):
    engine, graphs = graphed_engine(build(family, device))
    expected = assert_same_as_eager(engine)
    captured = len(graphs)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in engine.cache.tensors]
    engine.free_cache()
    assert not any(storage() for storage in storages), "something still holds the cache"

    rows = [row for seed, prompt in enumerate(PROMPTS) for row in engine.add(prompt, SHORT, seed)]
    engine.step()
    for pool in engine.cache.pools:
        pool._grow(2 * pool.capacity)
    engine.finish()
    assert [row.tokens for row in rows] == expected
    assert len(graphs) == captured > 0


def test_a_rollout_after_a_release_has_the_shapes_of_a_new_engine(monkeypatch):
    engine, graphs = graphed_engine(build("llama", layers=1))
    counts = []
    for prompt in (PROMPTS[2], PROMPTS[1], PROMPTS[2], PROMPTS[1]):
        engine.generate([prompt], SamplingConfig(2), [0])
        engine.free_cache()
        counts.append(len(graphs))
    assert counts == [1, 2, 2, 2]
    assert [shape.prompt_pages for _, shape in engine.decoder.steps] == [2, 1]
    monkeypatch.setattr("mpt.generation.decoder.MAX_SHAPES", 1)
    engine.generate(PROMPTS[:1], SamplingConfig(2), [0])
    assert len(engine.decoder.steps) == 1


@pytest.mark.parametrize("end", [Engine.serve_peers, lambda engine: engine.weights_changed(1)], ids=["peers", "update"])
def test_a_rollout_has_the_shapes_of_a_new_engine_also_if_the_cache_stays(end):
    model = build("llama", layers=1)
    (used, _), (new, _) = graphed_engine(model), graphed_engine(model)
    with used.tracked_weights():
        used.add(PROMPTS[2], SamplingConfig(20, stop_ids=range(101)), 0)
        drain(used)
        end(used)
        earlier = set(used.decoder.steps)
        for engine in (used, new):
            engine.generate([[9, 9]], SamplingConfig(2), [0])
    assert used.decoder.steps.keys() - earlier == new.decoder.steps.keys()


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_engine_keeps_its_graphs_only_if_they_are_small(family, monkeypatch):
    engine = Engine(build(family, "cuda", torch.bfloat16))
    sampling = SamplingConfig(16, n_samples_per_prompt=2)
    assert_same_as_eager(engine, sampling, PROMPTS[:2])
    graphs = dict(engine.decoder._replays)
    assert engine.decoder._capture.pool_bytes > 0
    abandoned = [tensor.fill_(111) for tensor in engine.cache.tensors]
    engine.free_cache()
    assert_same_as_eager(engine, sampling, PROMPTS[:2])
    assert engine.decoder._replays == graphs
    assert all((tensor == 111).all() for tensor in abandoned)
    monkeypatch.setattr("mpt.generation.decoder.KEPT_GRAPHS_SHARE", 0)
    engine.free_cache()
    assert not engine.decoder._replays


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_engine_replays_in_bf16_and_frees_its_graphs(family):
    model = build(family, "cuda", torch.bfloat16)
    engine, held = Engine(model), []
    for _ in range(3):
        # Four rows fill a bucket, so both engines launch the same shapes and round alike.
        assert_same_as_eager(engine, SamplingConfig(16, n_samples_per_prompt=2), PROMPTS[:2])
        assert engine.decoder._replays
        engine.free_memory()
        gc.collect()
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[2] == held[1]


def test_live_graphs_share_no_stream_and_an_idle_stream_is_used_again(monkeypatch):
    cuda = mock.MagicMock(Stream=mock.MagicMock, current_device=lambda: 0)
    monkeypatch.setattr("mpt.generation.cuda_graphs.torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr("mpt.generation.cuda_graphs._idle_streams", defaultdict(list))
    monkeypatch.setattr(CudaGraphs, "_make_workspace", lambda graphs: graphs.stream.has_workspace())
    lasting = CudaGraphs("a GPU")
    (passing,) = {CudaGraphs("a GPU").stream for _ in range(3)}
    assert passing is not lasting.stream
    assert passing.has_workspace.call_count == 3


@pytest.mark.gpu
def test_graphs_outlive_those_of_another_engine():
    model = build("llama", "cuda", torch.bfloat16)
    lasting, passing = Engine(model), Engine(model)
    sampling = SamplingConfig(16, n_samples_per_prompt=2)
    for engine in (lasting, passing):
        assert_same_as_eager(engine, sampling, PROMPTS[:2])
    assert lasting.decoder._capture.stream != passing.decoder._capture.stream
    graphs = dict(lasting.decoder._replays)
    passing.free_memory()
    torch.cuda.empty_cache()
    assert_same_as_eager(lasting, sampling, PROMPTS[:2])
    assert lasting.decoder._replays == graphs


@pytest.mark.parametrize("device", DEVICES)
def test_graphs_are_dropped_when_the_weights_move_between_bursts(device):
    engine, graphs = graphed_engine(build("llama", device, layers=1))
    expected = assert_same_as_eager(engine, SHORT, PROMPTS[:1])
    captured, rows = len(graphs), engine.add(PROMPTS[0], SHORT, 0)
    engine.step()
    MOVES["weights into buckets"](engine)
    engine.step()
    assert [row.tokens for row in rows] == expected
    assert len(graphs) == 2 * captured > 0
