"""Real updates on the meta device, with the Triton path's launches intercepted, against the planner's estimates."""

import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from mpt import load_config
from mpt.algorithms.losses import ppo_loss
from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.data.sample import Sample
from mpt.generation.engine import Engine
from mpt.models.gpt import GPTModel
from mpt.models.scoring import forward_scores, make_microbatches
from mpt.parallel.layout import Layout
from mpt.planning.activations import forward_bytes, generation_bytes, update_bytes
from mpt.planning.holdings import build_holdings
from mpt.planning.job import Grid, Job
from mpt.planning.traffic import step_traffic
from mpt.runtime import devices
from mpt.training.minibatches import Minibatch
from mpt.training.objectives import PolicyObjective, ValueObjective, with_value_head
from tests.gpu_path.host_syncs import StrictDevice, tensors_in
from tests.gpu_path.test_host_syncs import PER_TOKEN_FIELDS
from tests.planning.shapes import SHAPES, config_folder, lone_rank

LLAMA = SHAPES["8b"] | {"num_hidden_layers": 4, "vocab_size": 32000}
MODELS = {
    "llama": LLAMA,
    "qwen2": SHAPES["0.5b"] | {"num_hidden_layers": 3},
    "qwen3": LLAMA | {"model_type": "qwen3", "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 4096},
    "gpt2": {"model_type": "gpt2", "n_layer": 3, "n_positions": 2048, "vocab_size": 4096},
    "opt": {"model_type": "opt", "num_hidden_layers": 3, "vocab_size": 4096},
    "qwen3_moe": SHAPES["30b-a3b"] | {"num_hidden_layers": 3, "vocab_size": 4096, "num_experts": 32},
    "qwen3_5": {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "vocab_size": 4096},
    "gemma3": {"model_type": "gemma3_text", "num_hidden_layers": 3, "vocab_size": 4096},
    "olmo3": {"model_type": "olmo3", "num_hidden_layers": 3, "vocab_size": 4096},
    "bloom": {"model_type": "bloom", "n_layer": 3, "hidden_size": 1024, "n_head": 16, "vocab_size": 4096},
}


class Meter(TorchDispatchMode):
    """The peak of the bytes that were allocated inside and are still alive, and the bytes sent on each group."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self.sent = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, given = op(*args, **kwargs or {}), tensors_in(args, kwargs)
        for storage in {each.untyped_storage() for each in tensors_in(result) if each.is_meta}:
            if all(storage is not each.untyped_storage() for each in given):
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        if op.namespace == "c10d" and op._opname != "recv_":
            group = dist.ProcessGroup.unbox(args[[each.name for each in op._schema.arguments].index("process_group")])
            ring = (group.size() - 1) / group.size()
            factor = {"send": 1, "allreduce_": 2 * ring}.get(op._opname, ring)
            self.sent[group.group_name] = self.sent.get(group.group_name, 0) + factor * max(x.nbytes for x in given)
        return result

    def _change(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.fixture(autouse=True)
def gpu_path(monkeypatch):
    # CUDA adds this product in place; the meta device would make a temporary.
    for module in ("mpt.parallel.functions", "mpt_kernels.head.linear"):
        monkeypatch.setattr(f"{module}.add_product", lambda total, a, b: None)
    monkeypatch.setattr("mpt.models.gpt.resolve_backend", lambda backend, device: "triton")
    # Launches are dropped, since a record of them would keep their tensors alive.
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda *args, **kwargs: None)


def make_job(folder, fields, samples, tokens=257, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    settings = {"model.path": config_folder(folder, fields), "rollout.prompts_per_step": samples}
    settings |= {"rollout.max_new_tokens": 768, "algorithm.minibatches": 1, "algorithm.epochs": 1}
    return Job(load_config(None, settings | keys), tokens)


def pack(job, count, layout):
    ids = np.zeros(job.new_tokens, np.int64)
    samples = [Sample(np.zeros(job.tokens, np.int64), ids, ids == 0, group) for group in range(count)]
    for sample in samples:
        vars(sample).update(dict.fromkeys(PER_TOKEN_FIELDS, np.zeros(len(ids), np.float32)))
    minibatch = Minibatch(samples, count * len(ids), count)
    objectives = {"actor": PolicyObjective(ppo_loss, 1.0, minibatch), "critic": ValueObjective(0.2, 0.5, minibatch)}
    return make_microbatches(samples, job.config.train.least_microbatch_tokens, layout), objectives


@pytest.mark.parametrize(
    ("model", "grid", "stage", "keys"),
    [
        *((model, Grid(), 0, {}) for model in MODELS),
        ("llama", Grid(tp=4), 0, {}),
        ("llama", Grid(), 0, {"train__recompute": True}),
        ("llama", Grid(tp=8), 0, {"train__recompute": True}),
        ("gpt2", Grid(tp=2), 0, {"train__recompute": True}),
        ("qwen2", Grid(tp=2), 0, {"lora__rank": 16}),
        ("llama", Grid(), 0, {"lora__rank": 16, "lora__targets": ["q_proj", "v_proj"]}),
        ("llama", Grid(), 0, {"model__num_layers_unfrozen": 2}),
        ("llama", Grid(tp=2, pp=2), 0, {}),
        ("llama", Grid(pp=2, virtual_stages=2), 0, {}),
        ("llama", Grid(pp=2), 1, {"train__recompute": True}),
        ("qwen3_moe", Grid(tp=2), 0, {"train__recompute": True}),
        ("qwen3_5", Grid(tp=2), 0, {"lora__rank": 16, "train__recompute": True}),
        ("olmo3", Grid(tp=2), 0, {}),
        ("qwen3_moe", Grid(dp=8, ep=8), 0, {}),
        ("qwen3_moe", Grid(tp=2, dp=4, ep=2), 0, {"train__recompute": True}),
    ],
    ids=str,
)
def test_activations_are_within_a_fifth_of_the_measured_peak(tmp_path, model, grid, stage, keys):
    count = 4 if grid.pp == 1 else 8 * grid.virtual_stages
    job = make_job(tmp_path, MODELS[model], count * grid.dp, **keys)
    batch = job.share(grid, 4096)
    with lone_rank(grid, stage) as layout:
        microbatches, objectives = pack(job, count, layout)
        assert (batch.count, batch.rows) == (len(microbatches), len(microbatches[0].batch.ids))
        for learner in build_holdings(job, layout).learners:
            with Meter() as meter:
                learner.backward(microbatches, objectives[learner.name])
            estimate = update_bytes(learner.model, batch, job.config.train.recompute)
            assert estimate == pytest.approx(meter.peak, rel=0.2), learner.name


@pytest.mark.parametrize("recompute", [False, True])
def test_activations_fall_in_proportion_to_cp(tmp_path, recompute):
    # The vocabulary is small, because the head's buffers are of a fixed size.
    fields = LLAMA | {"num_hidden_layers": 3, "vocab_size": 1024}
    job = make_job(tmp_path, fields, 1, rollout__max_new_tokens=32512, train__recompute=recompute, critic__ranks=1)
    peaks = {}
    # At CP 16, each of the eight KV heads goes to two ranks.
    for cp in (1, 2, 16):
        grid = Grid(dp=cp, cp=cp)
        with lone_rank(grid, 0) as layout:
            (learner,) = (held := build_holdings(job, layout)).learners
            microbatches, objectives = pack(job, 1, layout)
            with Meter() as meter:
                learner.backward(microbatches, objectives["actor"])
            if cp > 1:
                del held.models["reference"]
                planned = step_traffic(job, held, grid, recompute)["CP"]
                assert planned == pytest.approx(meter.sent[layout.cp.group.group_name], rel=0.01)
        assert update_bytes(learner.model, job.share(grid, 4096), recompute) == pytest.approx(meter.peak, rel=0.2)
        peaks[cp] = meter.peak
    assert all(cp * peak == pytest.approx(peaks[1], rel=0.1) for cp, peak in peaks.items()), peaks


def test_forward_passes_are_within_a_fifth_too(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros(0))
    cases = [("llama", Grid()), ("llama", Grid(tp=4)), ("qwen2", Grid()), ("gpt2", Grid(tp=2))]
    cases += [("qwen3_5", Grid(tp=2)), ("gemma3", Grid())]
    for name, grid in (*cases, ("qwen3_moe", Grid()), ("qwen3_moe", Grid(tp=2, dp=4, ep=4))):
        job = make_job(tmp_path / name, MODELS[name], 4 * grid.dp)
        with lone_rank(grid, 0) as layout:
            for learner in build_holdings(job, layout).learners:
                with Meter() as meter:
                    forward_scores(learner.model, pack(job, 4, layout)[0])
                assert forward_bytes(learner.model, job.share(grid, 4096)) == pytest.approx(meter.peak, rel=0.2), name


def test_a_delta_nets_padding_and_its_states_in_prefill_are_counted(tmp_path):
    # Each sample of ten rows fills a chunk of 64.
    fields = MODELS["qwen3_5"] | {"num_hidden_layers": 1}
    job = make_job(tmp_path, fields, 32, tokens=6, rollout__max_new_tokens=5, critic__ranks=1, algorithm__kl_coef=0)
    with lone_rank(Grid(), 0) as layout:
        (learner,) = build_holdings(job, layout).learners
        microbatches, objectives = pack(job, 32, layout)
        with Meter() as meter:
            learner.backward(microbatches, objectives["actor"])
        assert update_bytes(learner.model, job.share(Grid(), 4096), False) == pytest.approx(meter.peak, rel=0.2)

        # In the second case, the copies of a prompt's state for its samples set the peak.
        for prompts, samples in ((32, 1), (2, 64)):
            engine = Engine(learner.model, config=EngineConfig(cache_gib=8))
            for prompt in range(prompts):
                engine.add(np.full(6, prompt), SamplingConfig(5, n_samples_per_prompt=samples), seed=0)
            engine.scheduler.reserve()
            unread = engine.scheduler.schedule(1)
            with torch.no_grad(), Meter() as meter:
                unread.prefill(engine.cache, 8192)
            estimate = generation_bytes(learner.model, 8192, 6, prompts, prompts * samples)
            assert estimate == pytest.approx(meter.peak, rel=0.2)


@pytest.mark.parametrize("stage", [0, 15])
def test_one_of_512_ranks_updates_a_70b_model(tmp_path, stage):
    grid = Grid(tp=8, pp=16, dp=4)
    job = make_job(tmp_path, SHAPES["70b"], 64, critic__ranks=8, algorithm__kl_coef=0)
    with lone_rank(grid, stage) as layout:
        assert layout.world.size == 512
        (learner,) = (held := build_holdings(job, layout)).learners
        microbatches, objectives = pack(job, 16, layout)
        with Meter() as meter:
            learner.backward(microbatches, objectives["actor"])
            learner.optimizer.step(1e-6)
        sent = {axis: meter.sent[getattr(layout, axis.lower()).group.group_name] for axis in ("TP", "PP", "DP")}
    assert learner.optimizer.counters.updates == 1
    assert len(learner.model.layers) == (4 if stage else 6)
    assert update_bytes(learner.model, job.share(grid, 4096), False) == pytest.approx(meter.peak, rel=0.2)
    assert step_traffic(job, held, grid, recompute=False) == pytest.approx(sent, rel=0.06)


@pytest.mark.slow
def test_one_of_128_ranks_trains_and_decodes_a_235b_mixture(tmp_path):
    grid = Grid(tp=2, pp=8, dp=8, ep=4)
    job = make_job(tmp_path, SHAPES["235b-a22b"], 64, critic__on_actor=True, algorithm__kl_coef=0)
    with lone_rank(grid, 7) as layout:
        assert layout.world.size == 128
        (learner,) = (held := build_holdings(job, layout)).learners
        model = learner.model
        microbatches, objectives = pack(job, 8, layout)
        with Meter() as meter:
            learner.backward(microbatches, with_value_head(objectives["actor"], objectives["critic"]))
            learner.optimizer.step(1e-6)

        engine = Engine(model, config=EngineConfig(cache_gib=1))
        engine.add(np.arange(40), SamplingConfig(4, n_samples_per_prompt=3), seed=0)
        engine.scheduler.schedule(1)
        step = engine.decoder._load(0, engine.scheduler.running)
        with torch.no_grad(), StrictDevice(), Meter() as decoding:
            step.run()

    def sent(meter, *axes):
        return sum(meter.sent[axis.group.group_name] for axis in axes)

    assert learner.optimizer.counters.updates == 1
    assert model.blocks[0].mlp.experts.up.weight.shape == (16 * 2 * 1536, 4096)
    assert update_bytes(model, job.share(grid, 4096), False) == pytest.approx(meter.peak, rel=0.2)
    planned = step_traffic(job, held, grid, recompute=False)
    assert planned["DP"] == pytest.approx(sent(meter, layout.dp, layout.expert_dp), rel=0.01)
    # The plan also has the value head's scoring pass, which adds one forward pass to the update's two.
    assert planned["EP"] * 2 / 3 == pytest.approx(sent(meter, layout.expert_ranks), rel=0.02)
    # Each layer gathers and scatters three rows of bf16 to each of three peers.
    assert sent(decoding, layout.ep) == pytest.approx(len(model.blocks) * 2 * 3 * 3 * 4096 * 2, rel=0.01)


@pytest.mark.parametrize(
    ("shape", "free_gib", "keys", "expected"),
    [
        ("0.5b", 70, {}, 16384),
        ("0.5b", 20, {}, 8192),
        ("0.5b", 2, {}, 4096),
        ("8b", 60, {}, 4096),
        ("0.5b", 70, {"train.microbatch_tokens": 100}, 100),
        ("0.5b", 70, {"train.recompute": True}, 4096),
        ("0.5b", 70, {"train.offload": True}, 4096),
    ],
)
def test_a_gpu_with_room_takes_larger_passes(tmp_path, monkeypatch, shape, free_gib, keys, expected):
    job = make_job(tmp_path, SHAPES[shape], 1, **keys)
    model = GPTModel(job.model, Layout(torch.device("meta")), dtype=torch.bfloat16, kernels="triton")
    monkeypatch.setattr(devices, "free_gpu_bytes", lambda _: free_gib << 30)
    assert devices.choose_microbatch_tokens(job.config.train, [model], Layout(torch.device("cuda"))) == expected
