"""`mpt export` on the checkpoints of a real run."""

import json
import os

import pytest
import torch
import transformers
from typer.testing import CliRunner

from mpt import PPOTrainer
from mpt.checkpoint.export import export_checkpoint
from mpt.checkpoint.reading import Checkpoint
from mpt.cli.main import build_app
from mpt.errors import UsageError
from mpt.files.ownership import RECEIPT
from tests import tiny
from tests.interop.test_megatron import export, read_tensors
from tests.supervised.runs import CHAT_PAIRS, make_trainer, write_rows
from tests.tiny import ppo_config, ppo_settings


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trainer = PPOTrainer(ppo_config(ppo_settings(folder), train__steps=1, algorithm__epochs=1))
    trainer.train()
    trainer.close()
    return folder


@pytest.fixture
def checkpoint(run):
    return run / "output" / "checkpoints" / "checkpoint_1"


def test_the_command_writes_the_trained_model(run, checkpoint, tmp_path):
    result = CliRunner().invoke(build_app(), ["export", f"source={checkpoint}", f"output={tmp_path / 'a' / 'b'}"])
    assert result.exit_code == 0, result.exception
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a" / "b")
    weight = model.model.layers[1].self_attn.k_proj.weight
    assert torch.equal(weight, Checkpoint(checkpoint).tensors("actor.weight").whole("layers.1.attention.key.weight"))
    assert not torch.equal(weight, read_tensors(run / "actor")["model.layers.1.self_attn.k_proj.weight"])


def test_the_critic_is_a_classifier(checkpoint, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(export(checkpoint, tmp_path, role="critic"))
    assert torch.equal(model.score.weight, Checkpoint(checkpoint).tensors("critic.weight").whole("score.weight"))


def test_a_classifier_pads_with_a_token_that_no_chat_ends_in(tmp_path):
    vocab = [*tiny.VOCAB[:-1], "<turn>"]
    tiny.save_model(tmp_path / "model", labels=1)
    tokenizer = tiny.make_tokenizer(vocab)
    tokenizer.add_special_tokens({"pad_token": "<turn>"})
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("<eos>", "<turn>")
    tokenizer.save_pretrained(tmp_path / "model")
    settings = {"model.path": str(tmp_path / "model"), "data.train": write_rows(tmp_path / "pairs.jsonl", CHAT_PAIRS)}
    make_trainer("reward", settings | {"train.precision": "fp32"}).save_checkpoint(tmp_path / "checkpoint")
    folder = export(tmp_path / "checkpoint", tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    batch = transformers.AutoTokenizer.from_pretrained(folder)(["ab<turn>", "abcd"], padding=True, return_tensors="pt")
    original = tiny.make_model(labels=1)
    expected = original.score(original.model(batch.input_ids[:1, :3]).last_hidden_state[:, -1])
    torch.testing.assert_close(model(**batch).logits[:1], expected)


def test_a_checkpoint_survives_the_way_through_megatron(run, checkpoint, tmp_path):
    folder = export(checkpoint, tmp_path / "megatron", format="megatron", megatron__vocab_multiple=50)
    assert read_tensors(folder)["embedding.word_embeddings.weight"].shape == (150, 32)
    back = read_tensors(export(folder, tmp_path / "back"))
    torch.testing.assert_close(back, read_tensors(run / "output" / "hf"), rtol=0, atol=0)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def add_own_files(folder):
    (folder / ".git").mkdir()
    own = {"README.md": b"mine", "model.gguf": b"quantized", ".git/HEAD": b"ref"}
    for name, content in own.items():
        (folder / name).write_bytes(content)
    return own


def test_an_earlier_export_is_replaced_around_the_users_files(checkpoint, tmp_path, capsys):
    output = export(checkpoint, tmp_path / "out", format="megatron")
    own = add_own_files(output)
    (output / "config.json").write_bytes(b"edited")
    export(checkpoint, output)
    assert "config.json.kept" in capsys.readouterr().out
    fresh = contents(export(checkpoint, tmp_path / "fresh"))
    # The user's README takes the place of the model card, so the receipt does not list one.
    receipt = json.loads(fresh.pop(".mpt_files.json"))
    del receipt["files"]["README.md"]
    found = contents(output)
    assert json.loads(found.pop(".mpt_files.json")) == receipt
    assert found == fresh | own | {"config.json.kept": b"edited"}


def test_export_checkpoint_keeps_the_users_files(checkpoint, tmp_path):
    own = add_own_files(tmp_path)
    export_checkpoint(checkpoint, tmp_path)
    assert own.items() < contents(tmp_path).items()


def test_an_export_that_lists_only_names_loses_nothing(checkpoint, tmp_path):
    output = export(checkpoint, tmp_path / "out", format="megatron")
    (output / RECEIPT).unlink()
    before = contents(output)
    (output / "mpt_export.json").write_text(json.dumps([*before, "../outside"]))
    (tmp_path / "outside").touch()
    after = contents(export(checkpoint, output))
    assert set(before.values()) <= set(after.values())
    live = {name: content for name, content in after.items() if not name.endswith(".kept")}
    assert live == contents(export(checkpoint, tmp_path / "fresh"))
    assert (tmp_path / "outside").exists()


def test_other_folders_are_refused(run, checkpoint):
    before = contents(run)
    for target in (run / "prompts.jsonl", run / "reference", run / "output" / "hf", checkpoint / "actor"):
        with pytest.raises(UsageError, match=f"output={target} (holds .* did not write|is a file)"):
            export(checkpoint, target, role="critic")
    assert contents(run) == before


def test_an_input_is_never_the_output(checkpoint, tmp_path):
    megatron = export(checkpoint, tmp_path / "megatron", format="megatron")
    earlier = export(checkpoint, tmp_path / "hf")
    (tmp_path / "link").symlink_to(earlier)
    before = contents(tmp_path)
    for key in ("architecture", "tokenizer"):
        with pytest.raises(UsageError, match=f"{key}=.* is an input"):
            export(megatron, tmp_path / "link", **{key: earlier})
    with pytest.raises(UsageError, match=r"source=.* is an input"):
        export(earlier, earlier, format="megatron")
    with pytest.raises(UsageError, match=r"source=.* is an input"):
        export_checkpoint(checkpoint, checkpoint.parent)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format", ["hf", "megatron"])
def test_the_model_that_a_run_started_from_is_never_the_output(format, checkpoint, tmp_path):
    start = export(checkpoint, tmp_path / "start")
    trainer = PPOTrainer(ppo_config(ppo_settings(tmp_path), model__path=str(start), lora__rank=2))
    trainer.save_checkpoint(tmp_path / "adapted")
    before = contents(start)
    with pytest.raises(UsageError, match=r"base=.* is an input"):
        export(tmp_path / "adapted", start, format=format)
    assert contents(start) == before


def test_a_failed_export_changes_nothing(checkpoint, tmp_path):
    output = export(checkpoint, tmp_path / "out")
    before = contents(output)
    with pytest.raises(UsageError, match="no score head"):
        export(checkpoint, output, role="critic", format="megatron")
    assert contents(output) == before
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("actor", {}, "format=megatron"),
        ("actor", {"role": "critic"}, "need an mpt checkpoint"),
        ("actor", {"tokenizer": "x"}, "holds none"),
        ("actor", {"format": "onnx"}, "format=onnx"),
        ("actor", {"dtype": "int8"}, "dtype=int8"),
        ("actor", {"megatron.spec": "local"}, "needs format=megatron"),
        ("absent", {}, "neither a folder"),
        ("output/checkpoints/checkpoint_1", {"role": "judge"}, "role=judge is not one of: actor, critic"),
    ],
)
def test_mistakes_are_named(source, keys, message, run, tmp_path):
    with pytest.raises(UsageError, match=message):
        export(run / source, tmp_path / "out", **keys)
    assert not os.listdir(tmp_path)
