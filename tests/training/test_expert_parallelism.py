"""Runs with `parallel.ep` equal one process, and make their collectives in an order that NCCL can run."""

import asyncio
import contextlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from mpt import Actor, GRPOConfig, Layout, ParallelConfig, PPOConfig, load_config
from mpt.checkpoint.reading import Checkpoint
from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.config.inference import ServeConfig
from mpt.errors import UsageError
from mpt.generation.api import generate, stream
from mpt.generation.cuda_graphs import CudaGraphs
from mpt.generation.decoder import Decoder
from mpt.generation.engine import Engine
from mpt.parallel import buckets
from mpt.parallel.axis import Axis
from mpt.rollout import RolloutEngine
from mpt.training.rl.trainer import GRPOTrainer
from tests.combinations.test_combinations import assert_same_export
from tests.gpu_path.traffic import Collective, recording, replay
from tests.ranks import device_of_ranks, rank_device, run_ranks
from tests.tiny import WIDE_VOCAB, ppo_settings, save_model
from tests.training.recording import assert_gradients_close, assert_same_run, record_run

RANKS = 4
SMALL = {"num_hidden_layers": 2, "vocab": WIDE_VOCAB}
# A step has three prompts, so at DP 4 one replica has none. In the first layout, EP is below DP.
LAYOUTS = {
    "ep2": {"parallel.ep": 2},
    "ep2_tp2": {"parallel.ep": 2, "parallel.tp": 2, "train.recompute": True},
    "ep2_pp2": {"parallel.ep": 2, "parallel.pp": 2, "rollout.max_batch": 3},
    "ep4": {"parallel.ep": 4, "train.offload": True, "rollout.prefill_tokens": 8},
}


def with_one_busy_expert(path):
    """A router of zeros ties all experts, and ties go to the first. The other experts get no token."""
    file = Path(path, "model.safetensors")
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if name.endswith("mlp.gate.weight"):
            tensor.zero_()
    save_file(tensors, file, {"format": "pt"})
    return path


async def slow_on_one_prompt(episode):
    """While one replica waits for its tool, the others decode, finish and wait in turn."""
    await episode.generate(max_new_tokens=2)
    await asyncio.sleep(0.1 if "dog" in episode.prompt else 0)
    episode.append(" 42.")
    await episode.generate()


def make_runs(folder):
    """The schema and the keys of each run."""
    ppo = ppo_settings(folder, "qwen3_moe", **SMALL)
    ppo |= {"rollout.prompts_per_step": 3, "rollout.max_new_tokens": 5, "train.steps": 1}
    ppo |= {"algorithm.epochs": 1, "algorithm.minibatches": 1}
    grpo = {key: value for key, value in ppo.items() if key not in ("critic.path", "reference.path")}
    lopsided = save_model(folder / "lopsided", "qwen3_moe", num_experts_per_tok=1, **SMALL)
    reward = save_model(folder / "reward", "qwen3_moe", 3, labels=1, **SMALL)
    agents = {"rollout.function": f"{__name__}:slow_on_one_prompt", "rollout.max_new_tokens": 8, "lora.rank": 2}
    agents |= {"data.eval": ppo["data.train"], "eval.max_new_tokens": 7, "reward.model": reward}
    return {
        "ppo": (PPOConfig, ppo),
        "grpo": (GRPOConfig, grpo | {"model.path": with_one_busy_expert(lopsided)}),
        "agents": (GRPOConfig, grpo | agents),
        "resumed": (GRPOConfig, grpo | {"train.steps": 2}),
    }


def cases_of(runs, folder):
    """By name, the run that a case must equal, and the config of each of its parts."""

    def config(run, name, *changes):
        schema, keys = runs[run]
        return [load_config(None, keys | each | {"output": folder / name}, schema) for each in changes]

    # GRPO comes first, so that the record of its collectives has those with which a layout opens its groups.
    cases = {f"{run}_{name}": (run, [keys]) for run in ("grpo", "ppo") for name, keys in LAYOUTS.items()}
    cases["agents"] = "agents", [{"parallel.ep": 2, "parallel.tp": 2}]
    cases["resumed"] = "resumed", [LAYOUTS["ep4"] | {"train.steps": 1}, LAYOUTS["ep2_pp2"]]
    return {name: (run, config(run, name, *parts)) for name, (run, parts) in cases.items()}


def with_graphs(engine, captures):
    """Without a GPU, a replay runs the step again. `captures` gets the shape of each graph."""
    device = engine.model.layout.device

    def new_capture():
        capture = CudaGraphs(device) if device.type == "cuda" else lambda function: function
        return lambda function: captures.append(function.func.__self__.shape) or capture(function)

    engine.burst, engine.decoder = 3, Decoder(engine.model, engine.cache, new_capture)
    return engine


def requests_of(replica):
    """Replicas differ in rows, lengths and filters, and the last one has no prompt in the first round."""
    prompts = [list(range(1, 4 + 20 * replica + row)) for row in range(3 - replica)]
    sampling = SamplingConfig(4 + 3 * replica, n_samples_per_prompt=2, top_k=5 * replica)
    return [(prompts, sampling), ([[7] * (40 - 9 * replica)], sampling)]


def generate_rounds(engine, replica):
    tokens = []
    for prompts, sampling in requests_of(replica):
        tokens.append([row.tokens for row in engine.generate(prompts, sampling, range(len(prompts)))])
        if replica == 1:
            engine.free_memory()
        else:
            engine.free_cache()
    engine.free_memory()
    return tokens


def run_cases(cases, path):
    buckets.BUCKET_ELEMENTS = 2000  # Several reductions, between the backward pass's own collectives.
    layouts, records, operations = {}, {}, {}

    def layout_of(config):
        key = config.tp, config.pp, config.ep
        if key not in layouts:
            layouts[key] = Layout.create(config, rank_device())
        return layouts[key]

    for name, (_, parts) in cases.items():
        # Recording slows every op down.
        is_recorded = name in ("grpo_ep2_tp2", "grpo_ep2", "grpo_ep2_pp2")
        with recording() if is_recorded else contextlib.nullcontext() as found:
            records[name] = [record_run(config, layout=layout_of(config.parallel)) for config in parts]
        if is_recorded:
            operations[name] = found
    captures = []
    model = Actor.from_pretrained(path, layout_of(ParallelConfig(ep=4))).model
    tokens = generate_rounds(with_graphs(Engine(model), captures), dist.get_rank())
    return {"records": records, "operations": operations, "captures": captures, "tokens": tokens}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ep")
    runs = make_runs(folder)
    layout = Layout(device_of_ranks(RANKS))
    alone = {
        name: record_run(load_config(None, keys | {"output": folder / f"alone_{name}"}, schema), layout=layout)
        for name, (schema, keys) in runs.items()
    }
    cases = cases_of(runs, folder)
    return folder, alone, cases, run_ranks(RANKS, run_cases, cases, str(folder / "actor"), timeout=400)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(f"{run}_{each}" for run in ("ppo", "grpo") for each in LAYOUTS), "agents"])
def test_samples_gradients_and_export_equal_one_process(results, name):
    folder, alone, cases, by_rank = results
    run, _ = cases[name]
    assert_same_run(by_rank[0]["records"][name][0], alone[run])
    assert_same_export(folder / name / "hf", folder / f"alone_{run}" / "hf")


@pytest.mark.slow
def test_one_expert_got_all_tokens_in_grpo_and_many_got_some_in_ppo(results):
    def used(run):
        gradients = results[1][run]["updates"]["actor"][0]["gradients"]
        return [expert for expert in range(8) if gradients[f"layers.0.mlp.experts.{expert}.down.weight"].any()]

    assert used("grpo") == [0]
    assert len(used("ppo")) > 4


@pytest.mark.slow
def test_a_checkpoint_resumes_on_other_splits_of_the_experts(results):
    folder, alone, _, by_rank = results
    second_step = {"rollouts": alone["resumed"]["rollouts"][1:], "metrics": alone["resumed"]["metrics"][1:]}
    second_step["updates"] = {"actor": alone["resumed"]["updates"]["actor"][1:]}
    assert_same_run(by_rank[0]["records"]["resumed"][1], second_step)
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        actual, expected = (
            Checkpoint(folder / name / "checkpoints" / "checkpoint_2").tensors(f"actor.{kind}")
            for name in ("resumed", "alone_resumed")
        )
        assert actual.shapes == expected.shapes
        assert_gradients_close(*({name: each.whole(name) for name in each.shapes} for each in (actual, expected)))


@pytest.mark.slow
def test_training_and_decoding_cannot_deadlock(results):
    by_rank = results[3]
    assert len(by_rank[0]["operations"]) == 3
    for name, operations in by_rank[0]["operations"].items():
        replay([each["operations"][name] for each in by_rank])
        collectives = [each for each in operations if isinstance(each, Collective)]
        assert any(each.splits and each.signature[0][:2] == ((32,), torch.float32) for each in collectives)
        # In decoding, a row travels as bytes: 32 fp32 values, its expert and that expert's weight.
        assert any("allgather" in each.op and each.signature[0][0][1:] == (32 * 4 + 8,) for each in collectives)


@pytest.mark.slow
def test_all_replicas_capture_the_same_graphs_and_sample_as_they_would_alone(results):
    folder, _, _, by_rank = results
    model = Actor.from_pretrained(folder / "actor", Layout(device_of_ranks(RANKS))).model
    assert len(by_rank[0]["captures"]) > 2
    for replica, found in enumerate(by_rank):
        assert found["captures"] == by_rank[0]["captures"]
        assert found["tokens"] == generate_rounds(Engine(model, config=EngineConfig(cuda_graphs=False)), replica)


class OwnEngine(RolloutEngine):
    generate = sync_weights = None


def test_what_cannot_work_is_refused_before_any_step(tmp_path):
    mixture, dense = save_model(tmp_path / "mixture", "qwen3_moe"), save_model(tmp_path / "dense")

    def build(path, dp, ep, **options):
        config = load_config(
            None, {"model.path": path, "rollout.prompts_per_step": 1, "train.precision": "fp32"}, GRPOConfig
        )
        layout = Layout(dp=Axis(dp), ep=Axis(ep))
        GRPOTrainer(config, prompts=["a"], reward_fn=lambda completions, **_: [], layout=layout, **options)

    with pytest.raises(UsageError, match=r"cannot split 8 experts.* would work: 1, 2, 4\."):
        build(mixture, dp=12, ep=3)
    with pytest.raises(UsageError, match="no model on those ranks has any"):
        build(dense, dp=2, ep=2)
    with pytest.raises(UsageError, match="prompts_per_step needs at least 2 prompts"):
        build(mixture, dp=2, ep=2, engine=OwnEngine())
    with pytest.raises(UsageError, match=r"must divide the 1 data-parallel ranks.* These do: 1\."):
        Layout.create(ParallelConfig(ep=2))
    with pytest.raises(UsageError, match="tp splits them too"):
        load_config(None, {"model.path": mixture, "parallel.ep": 2}, ServeConfig)


def stream_on_two_replicas(path):
    layout = Layout.create(ParallelConfig(ep=2), rank_device())
    actor = Actor.from_pretrained(path, layout=layout)
    pieces = stream(actor, "a b", max_new_tokens=60, ignore_eos=True, seed=0)
    text = next(pieces) if layout.dp.rank else "".join(pieces)
    pieces.close()
    layout.world.barrier()
    return text


@pytest.mark.slow
def test_a_replica_that_leaves_a_stream_early_still_lends_its_experts(tmp_path):
    path = save_model(tmp_path, "qwen3_moe", max_position_embeddings=128)
    whole, start = run_ranks(2, stream_on_two_replicas, path)
    assert whole == generate(Actor.from_pretrained(path), "a b", max_new_tokens=60, ignore_eos=True, seed=0) != start
