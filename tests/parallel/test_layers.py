"""Tensor-parallel layers and the padded interface on two ranks, against megatron-core and one process."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from mpt import Actor, Layout, ParallelConfig
from mpt.config.generation import SamplingConfig
from mpt.generation.engine import Engine
from mpt.parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from mpt_kernels.head import linear_logprobs
from tests.models.oracle import IDS
from tests.ranks import run_ranks
from tests.tiny import make_model

MASK = torch.tensor([[0, 0, 0] + [1] * 8, [1] * 11])


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape)))


def run_mlp(column, row, tp, sequence_parallel, forward):
    """This rank's output and gradients, in the order that `whole_mlp` has them."""
    values = (
        random(12, 6).chunk(2)[tp.rank],
        random(12).chunk(2)[tp.rank],
        random(5, 12).chunk(2, 1)[tp.rank],
        random(5),
    )
    parameters = (column.weight, column.bias, row.weight, row.bias)
    for parameter, value in zip(parameters, values, strict=True):
        parameter.data.copy_(value)
    own = slice(4 * tp.rank, 4 * tp.rank + 4) if sequence_parallel else slice(None)
    x = random(8, 6)[own].requires_grad_()
    output = forward(row, forward(column, x).tanh())
    return [output.detach(), *torch.autograd.grad(output, (x, *parameters), random(8, 5)[own])]


def whole_mlp():
    inputs = [each.requires_grad_() for each in (random(8, 6), random(12, 6), random(12), random(5, 12), random(5))]
    output = F.linear(F.linear(*inputs[:3]).tanh(), *inputs[3:])
    return [output.detach(), *torch.autograd.grad(output, inputs, random(8, 5))]


def megatron_mlp(tp):
    from megatron.core import ModelParallelConfig, tensor_parallel

    config = ModelParallelConfig(
        tensor_model_parallel_size=2, use_cpu_initialization=True, perform_initialization=False
    )
    options = {"config": config, "init_method": None, "bias": True, "skip_bias_add": False, "tp_group": tp.group}
    column = tensor_parallel.ColumnParallelLinear(6, 12, **options)
    row = tensor_parallel.RowParallelLinear(12, 5, input_is_parallel=True, **options)
    return run_mlp(column, row, tp, False, lambda layer, x: layer(x)[0])


def run_embedding(layout, sequence_parallel):
    layer, rank = VocabParallelEmbedding(200, 3, layout), layout.tp.rank
    layer.weight.data.copy_(random(256, 3).chunk(2)[rank])
    output = layer(torch.tensor([0, 127, 128, 199, 127, 5]), sequence_parallel)
    output.backward(random(6, 3).chunk(2)[rank] if sequence_parallel else random(6, 3))
    return output.detach(), layer.weight.grad


def take_sgd_step(model, logits):
    (logits.log_softmax(2) * random(2, 11, 101) * MASK[..., None]).mean().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


def far_below_zero():
    """A model whose logits are near -50, so that any padding row, at 0, would win."""
    hf = make_model("gpt2", tie_word_embeddings=False)
    hf.transformer.ln_f.weight.data[0], hf.transformer.ln_f.bias.data[0], hf.lm_head.weight.data[:, 0] = 0, 10, -5
    return hf


def on_two_ranks(folder, with_megatron):
    layout = Layout.create(ParallelConfig(tp=2), torch.device("cpu"))
    results = {"megatron": megatron_mlp(layout.tp) if with_megatron else None}
    for split in (False, True):
        layers = ColumnParallelLinear(6, 12, layout), RowParallelLinear(12, 5, layout)
        results["mlp", split] = run_mlp(*layers, layout.tp, split, lambda layer, x, split=split: layer(x, split))
        results["embedding", split] = run_embedding(layout, split)

    actor = Actor.from_pretrained(folder / "qwen3", layout)
    take_sgd_step(actor, actor(IDS, MASK))
    actor.save_pretrained(folder / "stepped")
    results["copies"] = {name: each.data for name, each in actor.named_parameters() if "norm" in name}

    actor = Actor.from_pretrained(folder / "low", layout)
    actor.save_pretrained(folder / "low-export")
    model, options = actor.model, actor.model.head_options
    samples = Engine(model).generate([[1, 2]], SamplingConfig(8, n_samples_per_prompt=8, ignore_eos=True), [0])
    hidden = torch.load(folder / "hidden.pt")
    with torch.no_grad():
        entropy = linear_logprobs(hidden, model.head_weight, IDS[0], **options)[1]
        results["low"] = model(IDS, labels=IDS), entropy, [token for each in samples for token in each.tokens]
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    make_model("qwen3", attention_bias=True).save_pretrained(folder / "qwen3")
    (low := far_below_zero()).save_pretrained(folder / "low")
    torch.save(low.transformer(IDS).last_hidden_state[0].detach(), folder / "hidden.pt")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return run_ranks(2, on_two_ranks, folder, importlib.util.find_spec("megatron") is not None)


def test_linears_equal_megatron_cores(ranks):
    if ranks[0]["megatron"] is None:
        pytest.skip("needs megatron-core")
    for rank in ranks:
        torch.testing.assert_close(rank["mlp", False], rank["megatron"])


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_linears_equal_one_process(ranks, sequence_parallel):
    output, x, up, up_bias, down, down_bias = zip(*(rank["mlp", sequence_parallel] for rank in ranks), strict=True)
    for index in range(2):
        rows = (torch.cat(output), torch.cat(x)) if sequence_parallel else (output[index], x[index])
        bias = sum(down_bias) if sequence_parallel else down_bias[index]
        torch.testing.assert_close([*rows, torch.cat(up), torch.cat(up_bias), torch.cat(down, 1), bias], whole_mlp())


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_embedding_equals_one_process(ranks, sequence_parallel):
    table = random(256, 3).requires_grad_()
    (expected := table[[0, 127, 128, 199, 127, 5]]).backward(random(6, 3))
    outputs, gradients = zip(*(rank["embedding", sequence_parallel] for rank in ranks), strict=True)
    torch.testing.assert_close(torch.cat(outputs), expected if sequence_parallel else expected.repeat(2, 1))
    torch.testing.assert_close(torch.cat(gradients), table.grad)


def test_a_plain_optimizer_with_one_kv_head_on_two_ranks(folder, ranks):
    hf = make_model("qwen3", attention_bias=True)
    take_sgd_step(hf, hf(IDS, attention_mask=MASK).logits)
    before, after = (load_file(folder / name / "model.safetensors") for name in ("qwen3", "stepped"))
    for name, parameter in hf.named_parameters():
        # Plain SGD at rate 1 moves a weight by its gradient, up to the weight's own rounding.
        torch.testing.assert_close(before[name] - after[name], parameter.grad, rtol=1e-4, atol=2e-7)
    torch.testing.assert_close(*(rank["copies"] for rank in ranks), rtol=0, atol=0)


def test_padding_rows_of_the_vocabulary_count_for_nothing(folder, ranks):
    logits = far_below_zero()(IDS).logits
    assert logits.max() < -40
    for losses, entropy, sampled in (rank["low"] for rank in ranks):
        torch.testing.assert_close(losses, F.cross_entropy(logits.mT, IDS, reduction="none"), rtol=0, atol=5e-5)
        torch.testing.assert_close(
            entropy, torch.distributions.Categorical(logits=logits[0]).entropy(), rtol=0, atol=5e-5
        )
        assert max(sampled) < 101 and len(set(sampled)) > 10
    exported = load_file(folder / "low-export" / "model.safetensors")
    assert len(exported["lm_head.weight"]) == len(exported["transformer.wte.weight"]) == 101
