"""`release_runs/` holds two one-step GRPO runs as version 0.1 wrote them. Never write it anew.

Both have a reference, a reward model and a token without a row. One also has an imported adapter.
"""

import shutil
from pathlib import Path

import pytest
import torch

from mpt import GRPOConfig, GRPOTrainer, UsageError, load_config
from mpt.checkpoint.export import export_checkpoint
from mpt.checkpoint.reading import Checkpoint
from tests.models.test_fingerprints import change_one_weight
from tests.models.test_tuning import load_hf
from tests.training.recording import assemble


@pytest.fixture(autouse=True)
def inside_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("release_runs"), tmp_path / "runs"))


def make_trainer(run):
    return GRPOTrainer(load_config(f"{run}/config.yaml", ["train.steps=2"], GRPOConfig))


@pytest.mark.parametrize("run", ["full", "lora"])
def test_it_resumes_whole_and_gains_the_missing_row(run):
    trainer, checkpoint = make_trainer(run), Path(run, "checkpoints/checkpoint_1")
    trainer.load_checkpoint(checkpoint)
    for group, shards in trainer.learners[0].tensors().items():
        saved, held = Checkpoint(checkpoint).tensors(group), assemble(shards, trainer.layout.world)
        assert all(torch.equal(held[name][: shape[0]], saved.whole(name)) for name, shape in saved.shapes.items())
    assert [row["step"] for row in make_trainer(run).train()] == [2]
    assert load_hf(f"{run}/hf").get_input_embeddings().num_embeddings == 102


def test_its_short_fingerprint_still_guards_the_base():
    checkpoint = Path("lora/checkpoints/checkpoint_1")
    export_checkpoint(checkpoint, Path("export"), base="model")
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(load_hf("export").get_parameter(name), load_hf("model").get_parameter(name))
    change_one_weight("model", name, 0)
    with pytest.raises(UsageError, match="not the ones that it was trained on"):
        export_checkpoint(checkpoint, Path("export"), base="model")
