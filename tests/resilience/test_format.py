"""`format_1/` is a two-step run at TP 2, as the first release wrote it. Never write it anew: users have such runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mpt import PPOTrainer, load_config
from mpt.checkpoint.reading import Checkpoint
from mpt.errors import UsageError
from tests.resilience.runs import GROUPS
from tests.tiny import read_rows
from tests.training.recording import assemble

SAVED = Path("output/checkpoints/checkpoint_2")


@pytest.fixture(autouse=True)
def inside_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run"))


def test_format_1_loads_exactly():
    trainer = PPOTrainer(load_config("output/config.yaml"))
    trainer.load_checkpoint(SAVED)
    held = {group: shards for learner in trainer.learners for group, shards in learner.tensors().items()}
    for group in GROUPS:
        whole, compared = assemble(held[group], trainer.layout.world), 0
        for path in SAVED.glob(f"{group}.*.safetensors"):
            for key, stored in load_file(path).items():
                name, offset = key.split("@")
                corner = whole[name][tuple(slice(int(start), None) for start in offset.split(","))]
                assert torch.equal(corner[tuple(map(slice, stored.shape))], stored)
                compared += stored.numel()
        assert compared == sum(tensor.numel() for tensor in whole.values())


def test_format_1_continues():
    trainer = PPOTrainer(load_config("output/config.yaml", ["train.steps=3"]))
    (row,) = trainer.train()
    assert row["kl/coef"] == pytest.approx(0.05 * 0.96**2)
    assert trainer.job_state()["data_position"] == 6
    assert [learner.optimizer.counters.updates for learner in trainer.learners] == [12, 12]
    assert [row["step"] for row in read_rows(Path("output/metrics.jsonl"))] == [1, 2, 3]
    assert transformers.AutoModelForCausalLM.from_pretrained("output/hf").config.hidden_size == 8


def test_a_later_format_is_not_taken_for_damage():
    manifest = SAVED / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(UsageError, match=r"format 2.*Upgrade mpt") as refusal:
        Checkpoint(SAVED)
    assert type(refusal.value) is UsageError
