"""Reading and writing Hugging Face folders."""

import json
from fractions import Fraction

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mpt import Actor, Layout, RewardModel, UsageError
from mpt.models import export
from mpt.models.files import TensorFiles
from mpt.models.pretrained import Pretrained
from mpt.parallel import tensor_file
from mpt.parallel.axis import Axis
from mpt.parallel.shards import Shard
from mpt.parallel.weights import read_whole
from tests.models.oracle import IDS
from tests.tiny import make_model

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def test_several_files_in_and_out(tmp_path, monkeypatch):
    hf = make_model()
    hf.save_pretrained(tmp_path / "in", max_shard_size="30KB")
    make_model(seed=9).save_pretrained(tmp_path / "out")  # An earlier model's single file must not stay in force.
    monkeypatch.setattr(export, "FILE_BYTES", 20_000)
    with pytest.warns(UserWarning, match=r"It is now .*\.kept"):
        Actor.from_pretrained(tmp_path / "in").save_pretrained(tmp_path / "out")
    assert min(len(list(tmp_path.glob(f"{name}/*.safetensors"))) for name in ("in", "out")) > 2
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), hf.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["archive", "before torch 1.6", "several files"])
def test_pickled_checkpoints_without_the_trunk_prefix(tmp_path, form):
    hf = make_model("opt")
    hf.config.save_pretrained(tmp_path)
    tensors = {name.removeprefix("model."): each for name, each in hf.state_dict().items()}
    if form == "several files":
        places = {name: f"part-{index % 2}.bin" for index, name in enumerate(tensors)}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
        for file in set(places.values()):
            torch.save({name: each for name, each in tensors.items() if places[name] == file}, tmp_path / file)
    else:
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "archive")
    torch.testing.assert_close(Actor.from_pretrained(tmp_path)(IDS), hf(IDS).logits, **CLOSE)


def test_bad_weight_files(tmp_path):
    make_model().config.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"has no model\.safetensors"):
        Actor.from_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "../other.bin"}}))
    with pytest.raises(UsageError, match="files beside it"):
        Actor.from_pretrained(tmp_path)
    torch.save({"a": Fraction(1, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="runs no pickled code"):
        Actor.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("cut short")
    with pytest.raises(UsageError, match="cannot be read"):
        Actor.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(8), "does not explain: model.layers.0.self_attn.q_norm"),
        ("model.norm.weight", None, "lacks the tensor model.norm.weight"),
        ("model.norm.weight", torch.ones(3), r"has shape \[3\], but the config needs \[32\]"),
        ("lm_head.weight", torch.ones(101, 32), "tie_word_embeddings"),
    ],
)
def test_tensors_that_do_not_fit_the_config(tmp_path, name, value, message):
    make_model().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {name: value}
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=message):
        Actor.from_pretrained(tmp_path)


def test_a_reward_model_without_its_head_is_refused(tmp_path):
    make_model().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"lacks the tensor score\.weight"):
        RewardModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_rank_reads_only_its_slices(tmp_path, monkeypatch, family):
    make_model(family, vocab_size=256, intermediate_size=46).save_pretrained(tmp_path)
    counts, original = [], TensorFiles.open

    class Counting:
        def __init__(self, *place):
            self.lazy = original(*place)

        def __getitem__(self, index):
            counts.append(self.lazy[index].numel())
            return self.lazy[index]

    monkeypatch.setattr(TensorFiles, "open", lambda *place: Counting(*place))
    model = Actor.from_pretrained(tmp_path, Layout(tp=Axis(2, 1), pp=Axis(2, 1))).model
    assert sum(counts) == model.num_weights < make_model(family, vocab_size=256).num_parameters() / 3


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_any_rectangle_of_a_fused_tensor(tmp_path, family):
    make_model(family).save_pretrained(tmp_path)
    origin, generator = Pretrained(tmp_path), torch.Generator().manual_seed(0)
    source, name, shape = origin.weights(), "layers.1.attention.key.weight", (origin.config.hidden_size,) * 2
    whole = read_whole(source, name, shape)
    for _ in range(30):
        (top, bottom), (left, right) = torch.randint(shape[0], (2, 2), generator=generator).sort().values.tolist()
        shard = Shard(name, shape, (top, left), torch.empty(bottom - top + 1, right - left + 1))
        source.fill(shard)
        assert torch.equal(shard.data, whole[shard.index])


def test_loading_parses_each_header_once(tmp_path, monkeypatch):
    """Qwen3-30B-A3B has 18,867 tensors, and transformers puts most of them into one file."""
    make_model("qwen3_moe").save_pretrained(tmp_path)
    opened, original = [], tensor_file.safe_open
    monkeypatch.setattr(tensor_file, "safe_open", lambda *place: opened.append(place) or original(*place))
    Actor.from_pretrained(tmp_path).origin.fingerprint()
    assert len(opened) == 1


def test_any_tensor_reads_as_safetensors_gives_it_even_after_a_rewrite(tmp_path):
    path, values = tmp_path / "model.safetensors", torch.arange(24.0).view(2, 3, 4)
    types = (torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int32, torch.int8, torch.bool)
    tensors = {str(dtype): values.to(dtype) for dtype in types} | {"scalar": torch.tensor(3.0), "empty": values[:0]}
    save_file(tensors, path)
    file = tensor_file.TensorFile(path)

    def assert_reads(expected):
        for key, wanted in expected.items():
            index = (slice(None), slice(1, 3)) if wanted.numel() > 1 else ...
            found = file.open(key)[index]
            assert found.dtype == wanted.dtype and torch.equal(found.float(), wanted[index].float())

    assert_reads(tensors)
    save_file(tensors | {"first": torch.ones(9, dtype=torch.float64)}, path)
    assert_reads(tensors)
    path.unlink()
    with pytest.raises(UsageError, match="cannot be read"):
        file.open("scalar")
