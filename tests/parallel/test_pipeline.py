"""Uneven and virtual stages change neither results nor checkpoints."""

import gc
import itertools
import random
import weakref

import numpy as np
import pytest
import torch

from mpt import Layout
from mpt.config.generation import SamplingConfig
from mpt.config.parallel import ParallelConfig
from mpt.data.sample import Sample
from mpt.errors import UsageError
from mpt.generation.cache import KVCache
from mpt.generation.engine import Engine
from mpt.models.gpt import GPTModel
from mpt.models.scoring import make_microbatches
from mpt.models.stages import partition_layers
from mpt.parallel.axis import Axis
from mpt.parallel.pipeline import run_backward
from mpt.parallel.weights import RandomWeights
from tests.gpu_path.models import build
from tests.gpu_path.test_graphs import PROMPTS, graphed_engine
from tests.ranks import device_of_ranks, rank_device, run_ranks
from tests.tiny import ppo_config, ppo_settings
from tests.training.recording import assert_same_run, record_run

INTERLEAVED = {"parallel.pp": 2, "parallel.virtual_stages": 2}


def test_no_other_cut_has_a_cheaper_costliest_chunk():
    rng = random.Random(0)
    for _ in range(200):
        layers, head, chunks = rng.randint(1, 9), rng.choice([0, rng.randint(1, 60)]), rng.randint(1, 5)
        costs = rng.choice([[10] * layers, rng.choices(range(1, 30), k=layers)])

        def costliest(edges, head=head, costs=costs):
            sums = [sum(costs[start:stop]) for start, stop in itertools.pairwise(edges)]
            return max([*sums[:-1], sums[-1] + head])

        runs = partition_layers(costs, head, chunks)
        assert len(runs) == chunks and list(itertools.chain(*runs)) == list(range(layers))
        cuts = itertools.combinations_with_replacement(range(layers + 1), chunks - 1)
        assert costliest([0, *(run.stop for run in runs)]) == min(costliest([0, *cut, layers]) for cut in cuts)


def test_the_head_displaces_layers_and_pages_follow_the_fullest_stage():
    config = build("llama", "meta", layers=8).config
    config = type(config)(**vars(config) | {"vocab_size": 1920})
    whole = GPTModel(config, Layout(torch.device("meta")))
    matrices = sum(each.numel() for each in whole.layers["0"].parameters() if each.ndim == 2)
    assert config.head_flops / config.layers[0].flops_per_token == whole.head_weight.numel() / matrices == 4
    layouts = [Layout(torch.device("meta"), pp=Axis(2, rank)) for rank in range(2)]
    actors, critics = ([GPTModel(config, layout, scores=scores) for layout in layouts] for scores in (0, 1))
    assert [len(model.layers) for model in actors + critics] == [6, 2, 4, 4]
    assert {KVCache(model, 1).page_bytes for model in actors} == {KVCache(whole, 1).page_bytes * 6 // 8}


def test_virtual_stages_need_a_pipeline():
    with pytest.raises(UsageError, match="virtual_stages above 1 needs"):
        ParallelConfig(virtual_stages=2)


def record_all(*configs):
    return [record_run(config, layout=Layout.create(config.parallel, rank_device())) for config in configs]


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        # Many more micro-batches than are in flight at once.
        ("llama", 2, {"rollout.prompts_per_step": 7, "train.microbatch_tokens": 1, "algorithm.minibatches": 1}),
        ("gpt2", 4, {"parallel.tp": 2, "lora.rank": 2, "model.num_layers_unfrozen": 2, "reference.path": None}),
    ],
)
def test_ppo_equals_one_process_and_resumes_from_it(tmp_path, family, ranks, changes):
    layers = {"n_layer" if family == "gpt2" else "num_hidden_layers": 5}
    settings = ppo_settings(tmp_path, family, **layers) | {"algorithm.epochs": 1} | changes
    alone = settings | {"parallel.tp": 1, "train.microbatch_tokens": 4096}
    layout = Layout(device_of_ranks(ranks))
    expected = record_run(ppo_config(alone), layout=layout)
    record_run(ppo_config(alone, output=tmp_path / "there", train__steps=1), layout=layout)
    resumed = ppo_config(settings | INTERLEAVED, output=tmp_path / "there")
    started = ppo_config(settings | INTERLEAVED, output=tmp_path / "back", train__steps=1)
    second, first = run_ranks(ranks, record_all, resumed, started)[0]
    back = record_run(ppo_config(alone, output=tmp_path / "back"), layout=layout)
    for run in (second, back):
        joined = {key: first[key] + run[key] for key in ("metrics", "rollouts")}
        updates = {role: each + run["updates"][role] for role, each in first["updates"].items()}
        assert_same_run(joined | {"updates": updates}, expected)


SAMPLING = SamplingConfig(7, n_samples_per_prompt=2, stop_ids=range(5))


def graphs_and_buffers():
    layout = Layout.create(ParallelConfig(pp=2, virtual_stages=3), rank_device())
    model = GPTModel(build("llama", "meta", layers=4).config, layout, weights=RandomWeights(std=0.2))
    engine, graphs = graphed_engine(model, prefill_tokens=8)
    engine.generate(PROMPTS, SamplingConfig(1, n_samples_per_prompt=2), range(3))
    engine.free_cache()
    tokens = [row.tokens for row in engine.generate(PROMPTS, SAMPLING, range(3))]
    buffers, weight = [], torch.ones(2, 2, device=layout.device, requires_grad=True)

    def stage(index, virtual_stage, incoming):
        buffers.extend([] if incoming is None else [weakref.ref(incoming.untyped_storage())])
        output = weight * (1 if incoming is None else incoming)
        return output.sum() if each.ends_model(virtual_stage) else output

    gc.disable()
    for each in (layout, Layout.create(ParallelConfig(pp=2), rank_device())):
        # The first call's imports leave cycles of their own.
        for _ in range(2):
            run_backward(stage, [(2, 2)] * 4, torch.float32, each)
    return tokens, len(graphs), [buffer() is None for buffer in buffers]


def test_graphs_replay_each_lap_and_no_receive_buffer_outlives_its_update():
    expected = Engine(build("llama", layers=4)).generate(PROMPTS, SAMPLING, range(3))
    for tokens, graphs, freed in run_ranks(2, graphs_and_buffers):
        assert tokens == [row.tokens for row in expected]
        assert graphs >= 6 and graphs % 3 == 0
        assert freed and all(freed)


def test_a_row_that_idles_in_a_burst_leaves_its_pages_alone():
    caches = []
    for burst in (1, 16):
        engine = Engine(build("llama"))
        engine.burst = burst
        engine.add(PROMPTS[1], SamplingConfig(3), 0)
        engine.add(PROMPTS[0], SamplingConfig(16), 1)
        # The oldest page in the prefix cache is then the short row's last.
        with engine.tracked_weights():
            steps = sum(bool(engine.step()) for _ in range(16))
            pages = engine.scheduler.tree.evict(1)
        assert steps == 16 // burst
        caches.append([each[pages] for layer in engine.cache.layers for each in layer])
    torch.testing.assert_close(*caches)


def test_documents_with_the_same_positions_have_their_own_dropout_masks():
    sample = Sample(np.zeros(1, np.int64), np.zeros(16, np.int64), np.ones(16, bool), 0)
    sample.position_resets = np.array([7])
    (microbatch,) = make_microbatches([sample], 16, Layout(), (0.5, 0))
    assert microbatch.batch.positions.tolist() == 2 * list(range(8))
    assert len(microbatch.batch.dropout(torch.ones(16, 64), 0).unique(dim=0)) == 16
