"""The training micro-step, prefill and the decode step make no host sync and no tensor on the wrong device."""

import numpy as np
import pytest
import torch

from mpt.algorithms.losses import ppo_loss
from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.config.parallel import OptimConfig
from mpt.data.sample import Sample
from mpt.generation.decoder import Decoder
from mpt.generation.engine import Engine
from mpt.models.routing import Balancing, RouteShape, Tally, with_routing
from mpt.models.scoring import make_microbatches
from mpt.training.learner import Learner
from mpt.training.minibatches import Minibatch
from mpt.training.objectives import PolicyObjective, ValueObjective
from mpt_kernels import swiglu
from tests.gpu_path.host_syncs import DeviceFault, no_syncs
from tests.gpu_path.models import FAMILIES, PENALTIES, build

DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]
PER_TOKEN_FIELDS = ("old_logprobs", "sampler_logprobs", "ref_logprobs", "advantages", "values", "returns")
OBJECTIVES = {
    "token-level": lambda minibatch: PolicyObjective(ppo_loss, 0.8, minibatch),
    "whole samples": lambda minibatch: PolicyObjective(lambda batch: ppo_loss(batch, 0.2, 0.1), 0.8, minibatch),
    "value": lambda minibatch: ValueObjective(0.2, 0.5, minibatch),
}


def micro_steps(family, device, make_objective, prepare=lambda model, microbatches: microbatches, **options):
    """Packs two micro-batches and runs both passes. Returns the launches."""
    model = build(family, device, torch.bfloat16, layers=1 + (family == "hybrid"), kernels="triton", **options)
    learner = Learner("model", model, OptimConfig())
    samples = [
        Sample(np.arange(5 + group), np.arange(length), np.arange(length) != 1, group)
        for group, length in ((0, 3), (0, 9), (1, 1), (1, 12))
    ]
    for sample in samples:
        vars(sample).update(dict.fromkeys(PER_TOKEN_FIELDS, -np.ones(len(sample.loss_mask), np.float32)))
    objective = make_objective(Minibatch(samples, 22, len(samples)))
    with no_syncs(device) as launches:
        microbatches = make_microbatches(samples, 20, model.layout)
        shares = learner.backward(prepare(model, microbatches), objective)
    assert len(microbatches) == 2 and shares["loss"].device.type == device
    return launches


def assert_launched(launches, *names):
    assert launches is None or set(names) <= {launch.name for launch in launches}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("family", FAMILIES)
def test_training(family, objective, device):
    options = {"scores": 1, "recompute": True} if objective == "value" else {}
    launches = micro_steps(family, device, OBJECTIVES[objective], **options)
    assert_launched(launches, "attention_backward_keys", "norm_backward", *(() if options else ["_row_gradients"]))


@pytest.mark.parametrize("device", DEVICES)
def test_training_with_replay_and_load_balancing(device):
    def routed(model, microbatches):
        shape = RouteShape.of(model.config)
        tally = Tally(shape, model.layout.device, counts_all_rows=True)
        for sample in (sample for microbatch in microbatches for sample in microbatch.samples):
            sample.routes = np.tile(np.int8([5, 1]), (len(sample.completion_ids), 1, 1))
        return with_routing(model, microbatches, True, tally, Balancing(tally.loads + 1.0, 1.0))

    assert_launched(micro_steps("experts", device, OBJECTIVES["token-level"], routed, recompute=True), "route_tokens")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("filters", [{}, {"top_k": 5, "top_p": 0.9}, PENALTIES], ids=["plain", "filtered", "penalized"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_generation(family, filters, device):
    engine = Engine(build(family, device, torch.bfloat16, kernels="triton"), config=EngineConfig(cuda_graphs=False))
    for length in (1, 7, 40):
        engine.add(np.arange(length), SamplingConfig(4, n_samples_per_prompt=2, **filters), seed=length)
    engine.scheduler.reserve()
    with no_syncs(device) as launches:
        # The longest prompt is cut, so its later chunks read the cache.
        engine.scheduler.schedule(4).prefill(engine.cache, max_tokens=16)
        engine.decoder.run_burst([engine.decoder._load(0, engine.scheduler.running)], steps=2)
    assert_launched(launches, "attention_forward", "rotate_heads", "attend_parts", "_draw")
    if family == "experts":
        assert_launched(launches, "sort_few_pairs", "project_rows", "combine_rows")
    if family == "hybrid":
        assert_launched(launches, "delta_states_forward", "delta_step")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["alibi", "experts", "hybrid"])
@torch.no_grad()
def test_drafts_on_the_graph_path(family, device):
    engine = Engine(build(family, device, torch.bfloat16, kernels="triton"))
    decoder = Decoder(engine.model, engine.cache, new_capture=lambda: lambda step: step)
    rows = engine.add(np.arange(20), SamplingConfig(8, n_samples_per_prompt=2, **PENALTIES), 0)
    engine.scheduler.reserve()
    unread = engine.scheduler.schedule(4)
    with no_syncs(device) as launches:
        engine.speculator.attach(rows, [[1, 2], []])
        unread.prefill(engine.cache, max_tokens=32)
        decoder._prepare_graphs(rows)
        decoder.places.update()
        decoder.run_burst([decoder._load(0, rows)], steps=1)
    assert_launched(launches, "attend_parts", "_draw")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["alibi", "hybrid"])
@torch.no_grad()
def test_later_turns_of_windowed_and_recurrent_layers(family, device, monkeypatch):
    monkeypatch.setattr("mpt.generation.prefill.MOST_PAGED_TOKENS", 20)
    engine = Engine(build(family, device, torch.bfloat16, kernels="triton"), config=EngineConfig(cuda_graphs=False))
    sampling = SamplingConfig(4, n_samples_per_prompt=2)
    engine.add(np.arange(20), sampling, 0)
    engine.scheduler.schedule(4)
    engine.add(np.arange(30), sampling, 1)
    engine.add([*range(19), *[0] * 80], sampling, 2)
    engine.scheduler.reserve()
    with no_syncs(device) as launches:
        unread = engine.scheduler.schedule(4)
        unread.prefill(engine.cache, max_tokens=16)
    assert unread.tokens == 10 + 79
    assert_launched(launches, "attention_forward", "attend_parts")


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_generation_from_the_prefix_cache(device, monkeypatch):
    monkeypatch.setattr("mpt.generation.prefill.MOST_PAGED_TOKENS", 20)
    engine = Engine(build("llama", device, torch.bfloat16, kernels="triton"), config=EngineConfig(cuda_graphs=False))
    sampling = SamplingConfig(4, n_samples_per_prompt=2)
    engine.add(np.arange(20), sampling, 0)
    engine.scheduler.schedule(4)
    # One continuation is read by decode attention, and the other in a packed pass.
    engine.add(np.arange(30), sampling, 1)
    engine.add([*range(19), *[0] * 30], sampling, 2)
    with no_syncs(device) as launches:
        unread = engine.scheduler.schedule(4)
        unread.prefill(engine.cache, max_tokens=16)
    assert unread.copies_before and unread.copies_after
    assert_launched(launches, "attention_forward", "attend_parts")


SYNCS = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool((x > 0).any()),
    "to the host": lambda x: x.cpu(),
    "boolean mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "blocking upload": lambda x: torch.ones(3).to(x.device),
    "tensor from a list": lambda x: torch.tensor([1.0], device=x.device),
    "sync in backward": lambda x: x.register_hook(lambda gradient: gradient * gradient.max().item()),
}
WRONG_DEVICES = {
    "matmul": lambda x: x @ torch.ones(1, 2),
    "index": lambda x: x[torch.arange(1)],
    "gather": lambda x: x.gather(0, torch.zeros(1, 1, dtype=torch.int64)),
    "kernel": lambda x: swiglu(torch.ones(2, 2), backend="triton"),
}


def run_with_fault(fault, device):
    def loss(batch):
        fault(batch.logprobs)
        return ppo_loss(batch)

    loss.is_token_level = True
    micro_steps("gpt2", device, lambda minibatch: PolicyObjective(loss, 1.0, minibatch))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", SYNCS)
def test_a_planted_sync_is_caught(fault, device):
    with pytest.raises(DeviceFault if device == "meta" else RuntimeError, match="sync"):
        run_with_fault(SYNCS[fault], device)


@pytest.mark.parametrize("fault", WRONG_DEVICES)
def test_a_planted_cpu_tensor_is_caught(fault, monkeypatch):
    monkeypatch.setattr("mpt_kernels.backend._require_triton", lambda device_type: None)
    with pytest.raises(DeviceFault, match="wrong device"):
        run_with_fault(WRONG_DEVICES[fault], "meta")
