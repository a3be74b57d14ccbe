"""An export stops where the trained model stopped."""

import json

import pytest
import torch
import transformers

from mpt.models.roles import Actor
from mpt.parallel.layout import Layout
from mpt.training.loader import ModelLoader
from tests.tiny import EOS, ppo_config, ppo_settings


def described(settings, folder, end_ids):
    loader = ModelLoader(ppo_config(settings), Layout(torch.device("cpu")))
    loader.tokenizer.end_ids |= end_ids
    actor, _ = loader.trained("actor", Actor, loader.origin, None)
    actor.save_pretrained(folder / "direct")
    loader.describe(folder)
    return folder / "actor"


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        (None, [EOS, 7]),
        ({"eos_token_id": [9, EOS], "top_k": 3, "do_sample": True}, [9, EOS, 7]),
        ({"do_sample": True}, [EOS, 7]),
    ],
)
def test_an_end_of_turn_is_saved_as_an_eos(original, expected, tmp_path):
    settings = ppo_settings(tmp_path)
    file = tmp_path / "actor" / "generation_config.json"
    file.unlink()
    if original:
        file.write_text(json.dumps(original))
    saved = transformers.GenerationConfig.from_pretrained(described(settings, tmp_path / "saved", {7}))
    assert saved.eos_token_id == expected
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "saved/direct").eos_token_id == expected
    assert saved.top_k == transformers.GenerationConfig(**original or {}).top_k


def test_the_settings_stay_as_they_were_if_no_end_token_is_new(tmp_path):
    folder = described(ppo_settings(tmp_path), tmp_path / "saved", set())
    before, after = (json.loads((each / "generation_config.json").read_text()) for each in (tmp_path / "actor", folder))
    assert after == before
