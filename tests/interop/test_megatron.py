"""Weights to and from megatron-core, proved by its own forward pass and its own saver."""

import argparse
import json
import os
import pickle
import shutil
from collections import OrderedDict

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mpt import load_config
from mpt.checkpoint.convert import convert
from mpt.config.export import ExportConfig
from mpt.errors import UsageError
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from tests import tiny
from tests.interop import mcore

pytestmark = pytest.mark.filterwarnings("ignore:::megatron.*")

IDS = torch.randint(101, (2, 11), generator=torch.Generator().manual_seed(0))
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 16}
GROUPED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 44}
MODELS = {
    "gpt2": SIZES,
    "opt": SIZES | {"ffn_dim": 40},
    "llama": GROUPED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 12, "num_hidden_layers": 3},
}


def export(source, output, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return convert(load_config(None, {"source": source, "output": output, **keys}, ExportConfig))


def save_hf(folder, family, **fields):
    config = transformers.AutoConfig.for_model(family, vocab_size=101, bos_token_id=0, eos_token_id=0, **fields)
    model, generator = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.15 + is_gain
    model.save_pretrained(folder)
    tokenizer = tiny.make_tokenizer()
    tokenizer.unk_token = tokenizer.eos_token  # Qwen2's class would add one.
    tokenizer.save_pretrained(folder)
    return model


def read_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_logits(folder, expected):
    """In transformers and in mpt."""
    origin = Pretrained(folder)
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
        ours = GPTModel(origin.config, weights=origin.weights())(IDS)
    assert theirs.shape[-1] == 101
    for found in (theirs, ours[..., :101]):
        torch.testing.assert_close(found, expected[..., :101])


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    with mcore.megatron_on_cpu(tmp_path_factory.mktemp("group") / "store"):
        yield


@pytest.mark.parametrize("family", MODELS)
def test_our_weights_load_strictly_and_give_the_same_logits(family, megatron, tmp_path):
    hf = save_hf(tmp_path / "hf", family, **MODELS[family])
    local = read_tensors(export(tmp_path / "hf", tmp_path / "local", format="megatron", megatron__spec="local"))
    model = mcore.build(hf.config)
    model.load_state_dict(local, strict=True)
    torch.testing.assert_close(mcore.logits(model, IDS)[..., :101], hf(IDS).logits.detach())
    assert not local["embedding.word_embeddings.weight"][101:].any()

    # megatron-core itself translates the local spec's names into transformer-engine's, for its checkpoints.
    sharded = model.sharded_state_dict(metadata={"non_homogeneous_layers": True})
    fused = read_tensors(export(tmp_path / "hf", tmp_path / "fused", format="megatron"))
    torch.testing.assert_close(fused, {sharded[name].key: tensor for name, tensor in local.items()}, rtol=0, atol=0)

    original = read_tensors(tmp_path / "hf")
    if family == "opt":
        original["model.decoder.embed_positions.weight"][:2] = 0
    for spec in ("local", "fused"):
        torch.testing.assert_close(read_tensors(export(tmp_path / spec, tmp_path / "back")), original, rtol=0, atol=0)


def test_its_state_dict_loads_into_ours(megatron, tmp_path):
    model = mcore.build(save_hf(tmp_path / "hf", "llama", **MODELS["llama"]).config, seed=2)
    (tmp_path / "theirs").mkdir()
    state = {name: tensor for name, tensor in model.state_dict().items() if tensor is not None}
    save_file(state, tmp_path / "theirs" / "megatron.safetensors")
    folder = export(tmp_path / "theirs", tmp_path / "out", architecture=tmp_path / "hf")
    assert_same_logits(folder, mcore.logits(model, IDS))


EXPERTS = GROUPED | {"head_dim": 12, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}


@pytest.mark.parametrize(
    "fields", [{"norm_topk_prob": True}, pytest.param({"mlp_only_layers": [0]}, marks=pytest.mark.slow)], ids=str
)
def test_experts_go_to_megatron_and_back(fields, megatron, tmp_path):
    hf = save_hf(tmp_path / "hf", "qwen3_moe", **EXPERTS, **fields)
    local = read_tensors(export(tmp_path / "hf", tmp_path / "local", format="megatron", megatron__spec="local"))
    model = mcore.build(hf.config)
    model.load_state_dict(local, strict=True)
    torch.testing.assert_close(mcore.logits(model, IDS)[..., :101], hf(IDS).logits.detach())

    grouped = read_tensors(export(tmp_path / "hf", tmp_path / "grouped", format="megatron"))
    mlp = "decoder.layers.1.mlp"
    assert torch.equal(
        grouped[f"{mlp}.experts.linear_fc1.weight3"], local[f"{mlp}.experts.local_experts.3.linear_fc1.weight"]
    )
    assert "decoder.layers.1.pre_mlp_layernorm.weight" in grouped

    # Layers and experts are stacked in one form of torch_dist, and apart in the other.
    mcore.save_torch_dist(model, tmp_path / "stacked")
    mcore.save_torch_dist(model, tmp_path / "apart", {"singleton_local_shards": True})
    for form in ("local", "grouped", "stacked", "apart"):
        back = read_tensors(export(tmp_path / form, tmp_path / "back", architecture=tmp_path / "hf"))
        torch.testing.assert_close(back, read_tensors(tmp_path / "hf"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "fields", "feature"),
    [
        ("bloom", {}, "ALiBi"),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 16}, "norms after.*projected embeddings"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scaled by depth"),
        ("llama", {"attention_bias": True}, "biases"),
        ("gpt_oss", {"num_key_value_heads": 2}, "sinks.*experts other than"),
        ("glm4_moe", {"num_key_value_heads": 2}, "partial rotary.*experts other than"),
    ],
)
def test_what_megatron_cannot_express_is_refused(family, fields, feature, tmp_path):
    transformers.AutoConfig.for_model(family, **SIZES, **fields).save_pretrained(tmp_path / "hf")
    with pytest.raises(UsageError, match=f"this {family} model.*{feature}"):
        export(tmp_path / "hf", tmp_path / "out", format="megatron")
    assert os.listdir(tmp_path) == ["hf"]


@pytest.fixture(scope="module")
def saved(megatron, tmp_path_factory):
    """A folder with `hf`, and with `run` as Megatron-LM would save it; and the model in that."""
    root = tmp_path_factory.mktemp("saved")
    model = mcore.build(save_hf(root / "hf", "qwen3", **MODELS["qwen3"]).config, seed=3)
    mcore.save_torch_dist(model, root / "run" / "iter_0000007")
    (root / "run" / "latest_checkpointed_iteration.txt").write_text("7")
    return root, model


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved[0] / "run" / "iter_0000007", tmp_path / "copy")


def test_torch_dist_with_stacked_layers(saved, tmp_path):
    root, model = saved
    shutil.copy(root / "hf" / "config.json", tmp_path)
    folder = export(root / "run", tmp_path / "out", architecture=tmp_path, tokenizer=root / "hf")
    assert_same_logits(folder, mcore.logits(model, IDS))
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("ab") == tiny.make_tokenizer().encode("ab")


def test_torch_dist_with_separate_layers_and_a_tied_head_in_bf16(megatron, tmp_path):
    model = mcore.build(save_hf(tmp_path / "hf", "llama", **MODELS["llama"]).config, seed=4).bfloat16()
    mcore.save_torch_dist(model, tmp_path / "theirs", {"singleton_local_shards": True})
    keys = {"architecture": tmp_path / "hf", "format": "megatron", "megatron__spec": "local"}
    found = read_tensors(export(tmp_path / "theirs", tmp_path / "out", **keys))
    model.embedding.word_embeddings.weight.data[101:] = 0
    torch.testing.assert_close(found, dict(model.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_key_value_heads": 4}, "linear_qkv.weight has shape"),
        ({"vocab_size": 200}, "word_embeddings.weight has shape"),
        ({"vocab_size": 90}, "tokenizer has 101 tokens"),
        ({"tie_word_embeddings": True}, "does not explain: output_layer.weight"),
        ({"num_hidden_layers": 2, "layer_types": None}, "does not explain: decoder.layers.2"),
        ({"num_hidden_layers": 4, "layer_types": None}, "lacks the tensor decoder.layers.3"),
    ],
)
def test_a_wrong_architecture_is_refused(fields, message, saved, tmp_path):
    root, _ = saved
    (tmp_path / "config.json").write_text(json.dumps(json.loads((root / "hf" / "config.json").read_text()) | fields))
    with pytest.raises(UsageError, match=message):
        export(root / "run", tmp_path / "out", architecture=tmp_path, tokenizer=root / "hf")


class Planted:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def edit_metadata(folder, change):
    """`change` gets the metadata, and the place of the final norm's only chunk."""
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata, next(place for key, place in metadata.storage_data.items() if "final_layernorm.w" in key.fqn))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def assert_refused(folder, saved, message):
    with pytest.raises(UsageError, match=message):
        export(folder, folder.with_name("out"), architecture=saved[0] / "hf")
    assert not list(folder.parent.glob("*out*"))


@pytest.mark.parametrize("arguments", [{"rotary_interleaved": True}, {"rotary_percent": 0.5}], ids=str)
def test_arguments_that_change_the_weights_meaning_are_refused(arguments, copied, saved):
    namespace = argparse.Namespace(params_dtype=torch.bfloat16, **arguments)
    torch.save({"args": namespace, "rng": OrderedDict(state=torch.ones(2))}, copied / "common.pt")
    assert_refused(copied, saved, "trained with --rotary-")


def test_a_folder_without_arguments_gets_a_warning(saved, tmp_path, capsys):
    export(saved[0] / "run", tmp_path / "out", architecture=saved[0] / "hf")
    assert "records no training arguments" in capsys.readouterr().out


def test_arguments_past_the_limit_are_not_unpacked(copied, saved, monkeypatch):
    monkeypatch.setattr("mpt.interop.torch_dist.MAX_COMMON_MIB", 1)
    torch.save({"args": argparse.Namespace(note="x" * (1 << 20))}, copied / "common.pt")
    assert_refused(copied, saved, "over the limit of 1 MiB")


def test_code_in_the_metadata_does_not_run(copied, saved, tmp_path):
    edit_metadata(copied, lambda metadata, _: setattr(metadata, "planner_data", Planted(tmp_path / "ran")))
    assert_refused(copied, saved, "mkdir.*runs no pickled code")
    assert not (tmp_path / "ran").exists()
    pickle.loads((copied / ".metadata").read_bytes())
    assert (tmp_path / "ran").exists()


def test_code_in_the_data_does_not_run(copied, saved, tmp_path):
    for name in ("common.pt", "planted"):
        torch.save(Planted(tmp_path / "ran"), copied / name)
    export(copied, tmp_path / "fine", architecture=saved[0] / "hf")
    planted = {"relative_path": "planted", "offset": 0, "length": (copied / "planted").stat().st_size}
    edit_metadata(copied, lambda _, place: vars(place).update(planted))
    assert_refused(copied, saved, "planted cannot be read.*runs no pickled code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", ["../elsewhere", "{tmp}/elsewhere", "link"])
def test_paths_stay_inside_the_folder(path, copied, saved, tmp_path):
    def point_outside(_, place):
        shutil.copy(copied / place.relative_path, tmp_path / "elsewhere")
        place.relative_path = path.format(tmp=tmp_path)

    (copied / "link").symlink_to(tmp_path / "elsewhere")
    edit_metadata(copied, point_outside)
    assert_refused(copied, saved, "outside the folder")


def test_damaged_folders_are_refused(copied, saved):
    gated = "decoder.layers.mlp.linear_fc1.weight"
    edit_metadata(copied, lambda metadata, _: metadata.state_dict_metadata[gated].chunks.pop())
    assert_refused(copied, saved, "only a part of decoder.layers.*linear_fc1.weight")
    for file in copied.glob("*.distcp"):
        os.truncate(file, 1000)
    assert_refused(copied, saved, "cut short")
    os.truncate(copied / ".metadata", 1000)
    assert_refused(copied, saved, ".metadata cannot be read")
