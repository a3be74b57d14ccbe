"""A Llama in which Qwen3.5's gated delta net replaces all attention but the second layer's, against transformers."""

import copy
from dataclasses import replace
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig
from triton.runtime.jit import KernelInterface

from mpt import Layout, UsageError
from mpt.config.parallel import ParallelConfig
from mpt.data.sample import Sample
from mpt.data.tree import paths
from mpt.models import GPTModel
from mpt.models.batch import TokenBatch
from mpt.models.families import FAMILIES, LLAMA
from mpt.models.layers import DeltaNetSpec, delta_net
from mpt.models.scoring import make_microbatches
from mpt.parallel.weights import RandomWeights
from mpt_kernels import checks
from tests.gpu_path.host_syncs import no_syncs
from tests.models.oracle import IDS, Job, hf_gradients, token_weights
from tests.planning.test_updates import Meter
from tests.ranks import rank_device, run_ranks
from tests.tiny import VOCAB, make_model, make_tokenizer

KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM = 2, 4, 6, 10
ATTENTION_DEPTH = 1
QKV = ("query", "key", "value")
MODULES = {
    "self_attn.in_proj_qkv": tuple(f"attention.delta_{name}" for name in QKV),
    "self_attn.in_proj_z": ("attention.delta_gate",),
    "self_attn.in_proj_b": ("attention.delta_beta",),
    "self_attn.in_proj_a": ("attention.delta_decay",),
    "self_attn.conv1d": tuple(f"attention.conv_{name}" for name in QKV),
    "self_attn.norm": ("attention.delta_norm",),
    "self_attn.out_proj": ("attention.delta_out",),
}


class InPlaceOfAttention(Qwen3_5GatedDeltaNet):
    def forward(self, hidden_states, **_):
        return super().forward(hidden_states), None


def read_hybrid(hf):
    config = LLAMA.read_config(hf)
    mixer = DeltaNetSpec(hf.hidden_size, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    layers = [replace(layer, mixer=mixer) for layer in config.layers]
    layers[ATTENTION_DEPTH] = config.layers[ATTENTION_DEPTH]
    return replace(config, layers=tuple(layers))


def open_job(folder, layout=None, **changes):
    rates = {f"self_attn.{name}": f"attention.{name}" for name in ("A_log", "dt_bias")}
    family = replace(LLAMA, read_config=read_hybrid, block={**LLAMA.block, **MODULES}, block_tensors=rates)
    with mock.patch.dict(FAMILIES, llama=family):
        return Job(folder, layout, **changes)


def without_unit_axis(tensors):
    """transformers holds a convolution's weight as `[channels, 1, width]`."""
    return {name: each.squeeze(1) if each.dim() == 3 else each for name, each in tensors.items()}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    model = copy.deepcopy(make_model("llama"))
    config = Qwen3_5TextConfig(
        hidden_size=model.config.hidden_size,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=VALUE_HEADS,
        linear_key_head_dim=KEY_DIM,
        linear_value_head_dim=VALUE_DIM,
    )
    torch.manual_seed(0)
    for depth, layer in enumerate(model.model.layers):
        if depth != ATTENTION_DEPTH:
            layer.self_attn = mixer = InPlaceOfAttention(config, 0)
            mixer.A_log.data.uniform_(-4, 0)
            mixer.dt_bias.data.normal_()
            mixer.norm.weight.data.normal_(1, 0.3)
    model.config.save_pretrained(folder := tmp_path_factory.mktemp("hybrid"))
    make_tokenizer(VOCAB).save_pretrained(folder)
    save_file(without_unit_axis(dict(model.named_parameters())), folder / "model.safetensors")
    return model, folder


@pytest.fixture(scope="module")
def adapted(hybrid, tmp_path_factory):
    targets = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "q_proj", "v_proj"]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(hybrid[0]), config)
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    gradients = hf_gradients(model)
    return folder, {
        name.removeprefix("base_model.model.").replace(".default", ""): gradients[name] for name in gradients
    }


def assert_same_gradients(gradients, expected, tolerance=1e-4):
    assert gradients.keys() == expected.keys()
    for name, wanted in without_unit_axis(expected).items():
        assert (gradients[name].cpu() - wanted).norm() <= tolerance * wanted.norm(), name


def run_job(folder, layout=None, **changes):
    job = open_job(folder, layout, **changes)
    with torch.no_grad():
        logits = job.role(IDS).cpu()
    return logits, job.hf_named(job.gradients())


@pytest.mark.parametrize("recompute", [False, True])
def test_logits_and_gradients_match_transformers(hybrid, recompute):
    model, folder = hybrid
    logits, gradients = run_job(folder, train__recompute=recompute)
    torch.testing.assert_close(logits, model(IDS).logits, rtol=1e-4, atol=2e-5)
    assert_same_gradients(gradients, hf_gradients(model))


def test_bf16_is_as_near_to_fp32_as_transformers_is(hybrid):
    model, folder = hybrid
    exact = without_unit_axis(hf_gradients(model))

    def error(gradients):
        return sum((gradients[name].float() - exact[name]).norm() / exact[name].norm() for name in exact)

    theirs = without_unit_axis(hf_gradients(copy.deepcopy(model).bfloat16()))
    assert error(run_job(folder, train__precision="bf16")[1]) <= 1.5 * error(theirs)


def test_a_tree_gives_the_gradients_of_its_paths(hybrid):
    model, folder = hybrid
    random = np.random.default_rng(0)
    parents = np.arange(2, 82)
    parents[[68, 72, 76]] = [66, 72, 76]  # Each branch forks from the one before.
    tree = Sample(random.integers(0, 101, 3), random.integers(0, 101, 80), np.ones(80, bool), 0, parents=parents)
    model.zero_grad()
    for path in paths(tree):
        ids = torch.tensor([*path.prompt_ids, *path.completion_ids])
        logprobs = model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])[:, 0]
        (logprobs * token_weights(ids[1:]))[path.loss_mask].sum().backward()
    job = open_job(folder)
    job.microbatches = lambda: make_microbatches([tree], 128, job.layout, None)
    assert_same_gradients(job.hf_named(job.gradients()), {name: each.grad for name, each in model.named_parameters()})


def _run_split(folder, adapter):
    results = []
    for axis in ("tp", "pp"):
        layout = Layout.create(ParallelConfig(**{axis: 2}), rank_device())
        lora = run_job(folder, layout, lora__path=str(adapter), train__recompute=True)[1]
        results.append((*run_job(folder, layout), lora))
    return results


@pytest.mark.slow
def test_tp_pp_and_lora_match_transformers_and_peft(hybrid, adapted):
    (model, folder), (adapter, lora_gradients) = hybrid, adapted
    assert_same_gradients(run_job(folder, lora__path=str(adapter))[1], lora_gradients)
    for logits, gradients, lora in run_ranks(2, _run_split, folder, adapter)[0]:
        torch.testing.assert_close(logits, model(IDS).logits, rtol=1e-4, atol=2e-5)
        assert_same_gradients(gradients, hf_gradients(model))
        assert_same_gradients(lora, lora_gradients)


def test_tp_must_divide_the_key_heads(hybrid):
    with pytest.raises(UsageError, match=r"tp=4 cannot split the 2 key heads of a delta net. These would work: 1, 2\."):
        read_hybrid(hybrid[0].config).check_tp(4)


def one_sequence(rows, device):
    return TokenBatch.packed(np.arange(rows) % 101, np.arange(rows), np.full(rows, rows), device)


@pytest.mark.parametrize("frozen", [(), ("delta_in", "delta_out")])
def test_the_footprint_is_what_autograd_keeps(frozen):
    spec, rows = DeltaNetSpec(32, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM), 1000
    module = spec.build(Layout(), torch.bfloat16, "torch")
    for name in frozen:
        getattr(module, name).requires_grad_(False)
    batch = one_sequence(rows, torch.device("cpu"))
    kept = {}

    def keep(tensor):
        if len(tensor) == rows:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        module(torch.zeros(rows, 32, dtype=torch.bfloat16, requires_grad=True), batch, None, None)
    assert sum(kept.values()) == pytest.approx(2 * rows * spec.footprint(1, set(frozen)).saved, rel=0.01)


@pytest.mark.parametrize("tokens", [2048, 20480])
def test_the_kernels_peak_memory_per_token_is_the_footprints(tokens, monkeypatch):
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda *args, **kwargs: None)
    spec, meta = DeltaNetSpec(4096, 16, 32, 128, 128), torch.device("meta")
    module = spec.build(Layout(device=meta), torch.bfloat16, "triton").requires_grad_(False)
    x = torch.empty(tokens, 4096, dtype=torch.bfloat16, device=meta, requires_grad=True)
    with Meter() as meter:
        module(x, one_sequence(tokens, meta), None, None).sum().backward()
    footprint = spec.footprint(1, {"delta_in", "delta_out"})
    expected = 2 * tokens * (footprint.saved + footprint.column_output + footprint.scratch)
    assert meter.peak == pytest.approx(expected, rel=0.05)


@pytest.mark.gpu
def test_on_a_gpu_the_layers_never_wait_and_give_the_cpus_gradients(hybrid, device):
    config, gradients = read_hybrid(hybrid[0].config), []
    for place in (torch.device("cpu"), device):
        model = GPTModel(config, Layout(device=place), weights=RandomWeights(std=0.1, device=torch.device("cpu")))
        with no_syncs("cuda"):
            model.run_stage(one_sequence(30, place))[:, 0].sum().backward()
        gradients.append({name: each.grad for name, each in model.named_parameters()})
    assert_same_gradients(gradients[1], gradients[0])


def test_a_wrong_gradient_in_the_kernel_is_found_at_start_up(device, monkeypatch):
    from mpt_kernels.delta import launch

    spec, sound = DeltaNetSpec(32, 1, 2, 16, 16), launch._StatePass.backward

    def faulty(*arguments):
        d_keys, *others = sound(*arguments)
        return d_keys.flip(2), *others

    monkeypatch.setattr(launch._StatePass, "backward", staticmethod(faulty))
    monkeypatch.setattr(delta_net, "check_delta_rule", checks.check_delta_rule.__wrapped__)
    with (
        torch.inference_mode(),
        pytest.raises(UsageError, match=r"in gradients\. Upgrade Triton, or set kernels=torch"),
    ):
        spec._check_kernels(device, torch.float32)
