"""`mpt export` on the checkpoints of a real run."""

import os

import pytest
import torch
import transformers
from typer.testing import CliRunner

from mpt import PPOTrainer
from mpt.cli.main import build_app
from mpt.errors import UsageError
from mpt.training.checkpoint import Checkpoint
from tests.interop.test_megatron import export, read_tensors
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


def test_a_checkpoint_survives_the_way_through_megatron(run, checkpoint, tmp_path):
    folder = export(checkpoint, tmp_path / "megatron", format="megatron", megatron__vocab_multiple=50)
    assert read_tensors(folder)["embedding.word_embeddings.weight"].shape == (150, 32)
    back = read_tensors(export(folder, tmp_path / "back"))
    torch.testing.assert_close(back, read_tensors(run / "output" / "hf"), rtol=0, atol=0)


def test_only_an_earlier_export_is_replaced(run, checkpoint, tmp_path):
    output = export(checkpoint, tmp_path / "out", format="megatron")
    with pytest.raises(UsageError, match="holds the source"):
        export(output, output)
    export(checkpoint, output)
    assert not list(output.glob("megatron*"))
    (output / "notes.txt").write_text("mine")
    before = read_tensors(output)
    for target in (output, output / "notes.txt", run / "actor", run / "output" / "hf", checkpoint / "actor"):
        with pytest.raises(UsageError, match=f"output={target} (holds .* did not write|is a file)"):
            export(checkpoint, target, role="critic")
    assert (output / "notes.txt").read_text() == "mine"
    (output / "notes.txt").unlink()
    with pytest.raises(UsageError, match="no score head"):
        export(checkpoint, output, role="critic", format="megatron")
    torch.testing.assert_close(read_tensors(output), before, rtol=0, atol=0)
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("output", {}, "is a whole run"),
        ("actor", {}, "format=megatron"),
        ("actor", {"role": "critic"}, "need an mpt checkpoint"),
        ("actor", {"tokenizer": "x"}, "holds none"),
        ("actor", {"format": "onnx"}, "format=onnx"),
        ("actor", {"megatron.spec": "local"}, "needs format=megatron"),
        ("absent", {}, "neither a folder"),
        ("output/checkpoints/checkpoint_1", {"role": "judge"}, "role=judge is not one of: actor, critic"),
    ],
)
def test_mistakes_are_named(source, keys, message, run, tmp_path):
    with pytest.raises(UsageError, match=message):
        export(run / source, tmp_path / "out", **keys)
    assert not os.listdir(tmp_path)
