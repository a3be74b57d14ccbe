"""Models with a gated delta net against transformers, which is given one sequence at a time."""

import copy

import numpy as np
import peft
import pytest
import torch
from triton.runtime.jit import KernelInterface

from mpt import Layout, UsageError
from mpt.config.parallel import ParallelConfig
from mpt.data.sample import Sample
from mpt.data.tree import paths
from mpt.models import GPTModel
from mpt.models.batch import TokenBatch
from mpt.models.layers import DeltaNetSpec, delta_net
from mpt.models.pretrained import Pretrained
from mpt.models.scoring import make_microbatches, scored_rows
from mpt.parallel.weights import RandomWeights
from mpt_kernels import checks
from tests.gpu_path.host_syncs import no_syncs
from tests.models.oracle import Job, hf_gradients, hf_logprobs, token_weights
from tests.planning.test_updates import Meter
from tests.ranks import rank_device, run_ranks
from tests.tiny import make_model, save_model

KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM = 2, 4, 6, 10


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_model("qwen3_5_text"), save_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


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
    for name, wanted in expected.items():
        assert (gradients[name].cpu() - wanted).norm() <= tolerance * wanted.norm(), name


def gradients_of(folder, layout=None, **changes):
    job = Job(folder, layout, **changes)
    return job.hf_named(job.gradients())


def test_bf16_is_as_near_to_fp32_as_transformers_is(hybrid):
    model, folder = hybrid
    exact = hf_gradients(model)

    def error(gradients):
        return sum((gradients[name].float() - exact[name]).norm() / exact[name].norm() for name in exact)

    theirs = hf_gradients(copy.deepcopy(model).bfloat16())
    assert error(gradients_of(folder, train__precision="bf16")) <= 1.5 * error(theirs)


def assert_gradients_of_separate_paths(hybrid, samples):
    model, folder = hybrid
    model.zero_grad()
    for path in (path for sample in samples for path in paths(sample)):
        targets = torch.tensor(path.completion_ids)
        (hf_logprobs(model, [path]) * token_weights(targets))[path.loss_mask].sum().backward()
    job = Job(folder)
    microbatches = make_microbatches(samples, 1024, job.layout, None)
    job.microbatches = lambda: microbatches
    assert_same_gradients(job.hf_named(job.gradients()), {name: each.grad for name, each in model.named_parameters()})
    return sum(len(each.batch.ids) for each in microbatches)


def groups_of_two(prompt_lengths, seed=0):
    random, samples = np.random.default_rng(seed), []
    for group, length in enumerate(prompt_lengths):
        prompt = random.integers(0, 101, length)
        samples += [Sample(prompt, random.integers(0, 101, count), np.ones(count, bool), group) for count in (2, 6)]
    return samples


def test_shared_prompts_give_the_gradients_of_separate_sequences(hybrid):
    lengths = (1, 2, 3, 63, 64, 65)
    rows = assert_gradients_of_separate_paths(hybrid, groups_of_two(lengths))
    assert rows < 1.5 * sum(lengths)


def test_a_tree_gives_the_gradients_of_its_paths(hybrid):
    random = np.random.default_rng(0)
    parents = np.arange(2, 82)
    parents[[68, 72, 76]] = [66, 72, 76]  # Each branch forks from the one before.
    tree = Sample(random.integers(0, 101, 3), random.integers(0, 101, 80), np.ones(80, bool), 0, parents=parents)
    assert_gradients_of_separate_paths(hybrid, [tree])


@torch.no_grad()
def test_editing_one_packed_sample_changes_no_other(hybrid):
    model = Job(hybrid[1]).model
    samples = groups_of_two((3, 65, 2))

    def logprobs():
        (microbatch,) = make_microbatches(samples, 1024, model.layout, None)
        rows = scored_rows(model, microbatch, model.run_stage(microbatch.batch))
        return model.token_logprobs(rows, microbatch.targets)

    before = logprobs()
    for sample in samples:
        sample.completion_ids[:] = (sample.completion_ids + 1) % 101
        after = logprobs()
        assert (after != before).sum() == len(sample.completion_ids)
        before = after


def lora_gradients_at_tp_2(folder, adapter):
    layout = Layout.create(ParallelConfig(tp=2), rank_device())
    return gradients_of(folder, layout, lora__path=str(adapter), train__recompute=True)


@pytest.mark.slow
def test_lora_under_tp_and_recomputation_matches_peft(hybrid, adapted):
    adapter, expected = adapted
    assert_same_gradients(run_ranks(2, lora_gradients_at_tp_2, hybrid[1], adapter)[0], expected)


def test_tp_must_divide_the_key_heads(hybrid):
    with pytest.raises(UsageError, match=r"tp=4 cannot split the 2 key heads of a delta net. These would work: 1, 2\."):
        Pretrained(hybrid[1]).config.check_tp(4)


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
    config, gradients = Pretrained(hybrid[1]).config, []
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
