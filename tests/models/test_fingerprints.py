"""Any change to the weights that a checkpoint depends on is noticed."""

import json
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from mpt import PPOTrainer, UsageError
from mpt.checkpoint.export import export_checkpoint
from mpt.models import files
from mpt.models.pretrained import Pretrained
from tests.tiny import make_model, ppo_config, ppo_settings, save_model


def change_one_weight(folder, name="model.layers.1.mlp.up_proj.weight", index=-1):
    file = f"{folder}/model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors[name].view(-1)[index] += 1e-3
    save_file(tensors, file, {"format": "pt"})


def test_every_weight_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_ELEMENTS", 100)
    origin, rng = Pretrained(save_model(tmp_path)), random.Random(0)
    seen, shapes = [origin.fingerprint()], origin.files.shapes
    for name in rng.sample(sorted(shapes), 20):
        change_one_weight(tmp_path, name, rng.randrange(shapes[name][0] * shapes[name][-1] ** (len(shapes[name]) - 1)))
        fingerprint = Pretrained(tmp_path).fingerprint()
        assert fingerprint not in json.loads(json.dumps(seen))
        seen.append(fingerprint)


def test_the_split_into_files_does_not_count(tmp_path):
    make_model().save_pretrained(tmp_path / "split", max_shard_size="30KB")
    assert Pretrained(tmp_path / "split").fingerprint() == Pretrained(save_model(tmp_path / "one")).fingerprint()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fingerprints")
    settings = ppo_settings(folder) | {"lora.rank": 2, "reward.model": save_model(folder / "reward", labels=1)}
    PPOTrainer(ppo_config(settings, train__steps=1)).train()
    return folder, settings


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.path", "not the ones that it was trained on|reference model"),
        ("critic.path", "not the ones that it was trained on"),
        ("reference.path", "reference model"),
        ("reward.model", "reward.model"),
    ],
)
def test_a_changed_last_row_is_refused(saved, tmp_path, key, message):
    folder, settings = saved
    original = shutil.copy(f"{settings[key]}/model.safetensors", tmp_path)
    change_one_weight(settings[key])
    try:
        with pytest.raises(UsageError, match=message):
            PPOTrainer(ppo_config(settings)).train()
        if key == "model.path":
            with pytest.raises(UsageError, match=message):
                export_checkpoint(folder / "output/checkpoints/checkpoint_1", tmp_path / "hf")
    finally:
        shutil.copy(original, settings[key])


def test_a_changed_config_is_refused(saved):
    file = saved[0] / "actor/config.json"
    original = file.read_text()
    file.write_text(json.dumps(json.loads(original) | {"rms_norm_eps": 0.1}))
    try:
        with pytest.raises(UsageError, match=r"config\.json has changed since the checkpoint, in layers\.norm\.eps"):
            PPOTrainer(ppo_config(saved[1])).train()
    finally:
        file.write_text(original)
