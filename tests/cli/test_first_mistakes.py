"""What new users get wrong about paths and reward functions."""

import pytest

from mpt import GRPOConfig, GRPOTrainer, UsageError, load_config
from mpt.models.files import fetch
from tests.tiny import save_model

REWARDS = "def length(completions, **_):\n    return [len(reply[0]['content']) for reply in completions]\n"


def test_paths_may_start_with_a_tilde_and_a_chat_reward_on_text_names_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_model(tmp_path / "my model")
    (tmp_path / "rewards.py").write_text(REWARDS)
    keys = ["model.path=~/my model", "reward.function=~/rewards.py:length", "rollout.max_new_tokens=2"]
    trainer = GRPOTrainer(load_config(None, keys, GRPOConfig), prompts=["a", "b"])
    trainer.save_checkpoint(tmp_path / "saved")
    trainer.load_checkpoint("~/saved")
    with pytest.raises(TypeError, match=r"data\.as_chat=true"):
        trainer.train_step()
    trainer.close()


def test_a_wrong_model_path_is_not_explained_by_the_rules_for_hub_ids(tmp_path):
    with pytest.raises(UsageError, match=r"neither a folder .* \(looked from"):
        fetch(str(tmp_path / "absent"), "config.json")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UsageError, match="Name the model's folder"):
        fetch(str(tmp_path / "model.safetensors"), "config.json")
