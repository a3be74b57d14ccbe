"""MXFP4 and block-FP8 checkpoints load as transformers dequantizes them, and their exports are plain."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import save_file

from mpt import Actor, Layout, UsageError
from mpt.models.files import TensorFiles
from mpt.models.pretrained import Pretrained
from mpt.parallel.axis import Axis
from tests.models.oracle import IDS, Job
from tests.models.test_expert_families import add_mtp_layer, weights_of
from tests.models.test_tuning import CLOSE, export, load_hf
from tests.tiny import save_model

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 2]}
MXFP4 = {"quant_method": "mxfp4"}


def rewrite(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(fields))


def to_fp8(folder, block=(4, 2)):
    """Random values and scales take the place of every projection."""
    torch.manual_seed(0)
    tensors = weights_of(folder)
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj"))]:
        *stack, rows, columns = tensors[name].shape
        tensors[name] = (torch.randn(*stack, rows, columns) * 20).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand(*stack, -(-rows // block[0]), -(-columns // block[1])) / 70
    rewrite(folder, tensors, FP8 | {"weight_block_size": block})


def save_fp8(folder):
    save_model(folder, "qwen3_moe")
    to_fp8(folder)
    return transformers.FineGrainedFP8Config(weight_block_size=(4, 2), dequantize=True)


def save_mxfp4(folder):
    torch.manual_seed(0)
    save_model(folder, "gpt_oss", intermediate_size=96, num_hidden_layers=2)
    tensors = weights_of(folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    rewrite(folder, tensors, MXFP4)
    return transformers.Mxfp4Config(dequantize=True)


SAVERS = pytest.mark.parametrize("save", [save_fp8, save_mxfp4])


@SAVERS
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_weights_are_transformers_and_the_export_is_plain(tmp_path, save):
    dequantized = load_hf(tmp_path / "base", quantization_config=save(tmp_path / "base"), dtype=torch.float32)
    Actor.from_pretrained(tmp_path / "base").save_pretrained(tmp_path / "direct")
    torch.testing.assert_close(load_hf(tmp_path / "direct").state_dict(), dequantized.state_dict(), rtol=0, atol=0)

    job = Job(tmp_path / "base", model__num_layers_unfrozen=1)
    torch.testing.assert_close(job.role(IDS), dequantized(IDS).logits, **CLOSE)
    job.train_step()
    folder = export(job, tmp_path)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    torch.testing.assert_close(load_hf(folder)(IDS).logits, job.role(IDS), **CLOSE)


@SAVERS
def test_a_rank_reads_only_its_own_experts(tmp_path, monkeypatch, save):
    save(tmp_path)
    origin = Pretrained(tmp_path)
    origin.weights()
    stored = {name: each for name, each in weights_of(tmp_path).items() if ".experts." in name}
    was_read = {name: torch.zeros(each.shape, dtype=torch.bool) for name, each in stored.items()}
    original = TensorFiles.open

    class Marking:
        def __init__(self, files, name):
            self.lazy, self.name = original(files, name), name

        def __getitem__(self, index):
            if self.name in was_read:
                was_read[self.name][index] = True
            return self.lazy[index]

    monkeypatch.setattr(TensorFiles, "open", lambda *place: Marking(*place))
    Actor.from_pretrained(origin, Layout(tp=Axis(2, 1)))
    assert 2 * sum(each.sum() for each in was_read.values()) == sum(each.numel() for each in stored.values())


def random_index(shape, rng):
    return tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in shape)


def test_any_slice_of_mxfp4(tmp_path):
    save_mxfp4(tmp_path)
    name, stored, rng = "model.layers.0.mlp.experts.down_proj", weights_of(tmp_path), random.Random(0)
    convert = transformers.integrations.mxfp4.convert_moe_packed_tensors
    whole = convert(stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float32)
    lazy = Pretrained(tmp_path).files.open(name)
    for index in (random_index(whole.shape, rng) for _ in range(50)):
        assert torch.equal(lazy[index], whole[index])


def test_any_slice_of_fp8_with_fused_experts_and_blocks_that_are_cut(tmp_path):
    save_model(tmp_path, "qwen3_moe")
    save_file({name: each.clone() for name, each in load_hf(tmp_path).state_dict().items()}, tmp_path / "fused")
    (tmp_path / "fused").replace(tmp_path / "model.safetensors")
    to_fp8(tmp_path, block=(5, 7))
    name, stored, rng = "model.layers.0.mlp.experts.gate_up_proj", weights_of(tmp_path), random.Random(0)
    whole = stored[name].float() * torch.kron(stored[f"{name}_scale_inv"], torch.ones(1, 5, 7))[:, :24, :32]
    actor = Actor.from_pretrained(tmp_path)
    assert torch.equal(actor.model.blocks[0].mlp.experts.up.weight, whole.flatten(0, 1))
    for index in (random_index(whole.shape, rng) for _ in range(50)):
        assert torch.equal(actor.origin.files.open(name)[index], whole[index])


def test_carried_tensors_are_dequantized_too(tmp_path):
    save_model(base := tmp_path / "base", "glm4_moe")
    mtp = add_mtp_layer(base)
    to_fp8(base)
    Actor.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(tmp_path / "out")
    stored, exported, name = weights_of(base), weights_of(tmp_path / "out"), "model.layers.3.eh_proj.weight"
    assert {name for name in exported if name.startswith("model.layers.3.")} == mtp.keys()
    expected = stored[name].float() * torch.kron(stored[f"{name}_scale_inv"], torch.ones(4, 2))
    torch.testing.assert_close(exported[name], expected.bfloat16(), rtol=0, atol=0)


QUERY = "model.layers.0.self_attn.q_proj.weight"
SCALES = "model.layers.0.mlp.experts.down_proj_scales"


@pytest.mark.parametrize(
    ("save", "changed", "quantization", "message"),
    [
        (save_fp8, {}, {"quant_method": "awq"}, "quant_method=awq"),
        (save_fp8, {}, FP8 | {"weight_block_size": None}, "weight_block_size=None"),
        (save_fp8, {}, FP8 | {"activation_scheme": "static"}, "activation_scheme=static"),
        (save_fp8, {}, FP8 | {"weight_block_size": [8, 2]}, "scale_inv has shape"),
        (save_fp8, {}, None, "not stored as floats"),
        (save_fp8, {f"{QUERY}_scale_inv": None}, FP8, "q_proj.weight is not stored as floats"),
        (save_fp8, {QUERY: torch.ones(64, 32)}, FP8, "no FP8 matrix"),
        (save_mxfp4, {SCALES: None}, MXFP4, "lacks the tensor.*down_proj_scales"),
        (save_mxfp4, {SCALES: torch.ones(4, 32, 3)}, MXFP4, "not stored as bytes"),
    ],
)
def test_what_cannot_be_dequantized_is_refused(tmp_path, save, changed, quantization, message):
    save(tmp_path)
    tensors = weights_of(tmp_path) | changed
    rewrite(tmp_path, {name: each.clone() for name, each in tensors.items() if each is not None}, quantization)
    with pytest.raises(UsageError, match=message):
        Actor.from_pretrained(tmp_path)
