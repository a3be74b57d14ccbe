"""Whatever a model's folder holds, it loads or is refused with a message that is safe to print."""

import json
import math
import random
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from mpt import Actor, UsageError
from mpt.data import hub_files, tokenizer_files
from mpt.data.tokenizer import Tokenizer
from mpt.models.pretrained import Pretrained, is_supported
from tests.models.oracle import IDS
from tests.tiny import ARCHITECTURES, make_model, save_model

ESCAPE = "\x1b]0;title\x07"
ODD_VALUES = [None, True, -1, 0, 3, 10**7, 10**30, 0.5, math.nan, math.inf, ESCAPE, [], [ESCAPE], {}, {ESCAPE: ESCAPE}]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    return {family: save_model(root / family, family) for family in ARCHITECTURES}


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals["qwen2"], tmp_path / "model")


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize("name", ["num_hidden_layers", "num_labels", "head_dim", "vocab_size", "hidden_size"])
@pytest.mark.parametrize("read", [Pretrained, is_supported, Tokenizer.load])
def test_an_absurd_size_is_refused_with_its_limit(folder, name, read):
    edit(folder / "config.json", **{name: 10**7})
    with pytest.raises(UsageError, match=f"{name}=10000000, over the limit of"):
        read(str(folder))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text_config": {"num_hidden_layers": 10**7}}, "over the limit of 1,024"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"hidden_size": "32"}, "hidden_size='32'"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"rms_norm_eps": math.nan}, "norm_eps must be finite"),
        ({"sliding_window": 0}, "sliding_window"),
        ({"rope_parameters": {"rope_theta": -1}}, "rope_theta"),
        ({"rope_scaling": {"type": "yarn", "factor": 1e9}}, "rotary table .* over the limit"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
    ],
    ids=str,
)
def test_a_wrong_field_is_named(folder, fields, message):
    edit(folder / "config.json", **fields)
    with pytest.raises(UsageError, match=message):
        Pretrained(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer_config.json", "model.safetensors.index.json"]
)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000, "limit of 32 levels"),
        ('{"a":' * 40 + "1" + "}" * 40, "limit of 32 levels"),
        ("[]", "JSON object"),
        ('{"a": ' + "1" * 10_000 + "}", "cannot be read as JSON"),
        (" " * (2 << 20), "limit of 1 MiB"),
    ],
    ids=["very deep", "deep", "array", "long number", "large"],
)
def test_bad_json(folder, monkeypatch, name, text, message):
    monkeypatch.setattr(hub_files, "MAX_JSON_MIB", 1)
    (folder / "model.safetensors").unlink()
    (folder / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        Tokenizer.load(folder)
        Actor.from_pretrained(folder)


@pytest.mark.parametrize("text", ["[" * 100_000, "{}", '{"added_tokens": 1}', " " * (2 << 20)], ids=range(4))
def test_a_bad_tokenizer_json(folder, monkeypatch, text):
    monkeypatch.setattr(tokenizer_files, "MAX_FILE_MIB", 1)
    (folder / "tokenizer.json").write_text(text)
    with pytest.raises(UsageError, match="limit of 1 MiB" if text.isspace() else "Cannot load a tokenizer"):
        Tokenizer.load(folder)


@pytest.mark.parametrize("places", [[], "a", {"a": 1}, {"a": ["b"]}, {"a": ""}, {"a": ".."}, {"a": "b\0"}], ids=repr)
def test_a_bad_index(folder, places):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(UsageError):
        Actor.from_pretrained(folder)


@pytest.mark.parametrize(
    "header",
    [
        b"[" * 100_000,
        json.dumps({"a": {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 1 << 42]}}).encode(),
        json.dumps({ESCAPE: {"dtype": ESCAPE, "shape": [], "data_offsets": [0, 0]}}).encode(),
        json.dumps({"score.weight": {"dtype": "F32", "shape": [1 << 40, 0], "data_offsets": [0, 0]}}).encode(),
    ],
    ids=["deep", "large", "escape", "empty"],
)
def test_a_bad_safetensors_header(folder, header):
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(UsageError) as refusal:
        origin = Pretrained(folder)
        origin.weights(origin.scores)
    assert "\x1b" not in str(refusal.value)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_quantized_tensors_are_not_read_as_numbers(folder, dtype):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"].to(dtype)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(UsageError, match=r"model\.norm\.weight is not stored as floats"):
        Actor.from_pretrained(folder)


def mutations(folder, rng):
    """Each yields with one field of one file set to an odd value."""
    extra = ["rope_scaling", "id2label", "dtype", "to_dict", "use_return_dict", "eos_token_id", ESCAPE]
    rope = ["rope_type", "rope_theta", "factor", "beta_fast", "attention_factor", ESCAPE]
    while True:
        file = folder / rng.choice(["config.json"] * 4 + ["generation_config.json", "tokenizer_config.json"])
        original, value = file.read_text(), rng.choice(ODD_VALUES)
        name = rng.choice([*json.loads(original), *extra])
        if name.startswith("rope") and rng.random() < 0.8:
            value = {"rope_type": rng.choice(["yarn", "linear", "dynamic"]), "factor": 2.0, rng.choice(rope): value}
        edit(file, **{name: value})
        yield file.name, name, value
        file.write_text(original)


def load_run_and_save(folder, target):
    tokenizer = Tokenizer.load(folder)
    tokenizer.text_to_ids("a b")
    tokenizer.save(target)
    actor = Actor.from_pretrained(folder)
    actor.origin.save_configs(target, end_ids={5})
    return actor(IDS)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_random_fields_load_or_are_refused_without_reaching_the_console(originals, tmp_path, capfd, caplog, family):
    folder = shutil.copytree(originals[family], tmp_path / "model")
    for _, change in zip(range(25), mutations(folder, random.Random(family)), strict=False):
        try:
            assert load_run_and_save(folder, tmp_path / "saved").isfinite().all(), change
        except UsageError as refusal:
            assert "\x1b" not in str(refusal), change
        assert "\x1b" not in "".join(capfd.readouterr()) + caplog.text, change


def test_yarn_as_qwen_documents_it_lengthens_the_context(tmp_path):
    save_model(tmp_path, "qwen2", max_position_embeddings=24)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
    edit(tmp_path / "config.json", rope_scaling=scaling)
    hf = make_model("qwen2", max_position_embeddings=24, rope_scaling=scaling)
    actor, ids = Actor.from_pretrained(tmp_path), IDS.repeat(1, 9)
    torch.testing.assert_close(actor(ids[:, :96]), hf(ids[:, :96]).logits, rtol=1e-4, atol=2e-5)
    with pytest.raises(UsageError, match="96"):
        actor(ids[:, :97])


def test_generation_settings_in_an_old_config_json_are_exported(folder, tmp_path):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", do_sample=True, top_k=3)
    Actor.from_pretrained(folder).save_pretrained(tmp_path / "export")
    saved = json.loads((tmp_path / "export/generation_config.json").read_text())
    assert (saved["do_sample"], saved["top_k"], saved["eos_token_id"]) == (True, 3, 0)
