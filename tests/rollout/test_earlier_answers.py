"""The engine drafts from the answers of a prompt's last visit."""

import json

import pytest

from mpt import PPOTrainer
from mpt.training.rl import answers
from tests.tiny import ppo_config, ppo_settings
from tests.training.recording import assert_same_run, record_run


@pytest.fixture
def settings(tmp_path):
    """Every step visits both prompts. Sampling is so cold that a prompt's answers are much alike."""
    settings = ppo_settings(tmp_path, num_hidden_layers=1, tie_word_embeddings=False)
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in ("why?", "dog")))
    settings |= {"rollout.prompts_per_step": 2, "rollout.samples_per_prompt": 1, "rollout.max_new_tokens": 12}
    settings |= {"rollout.temperature": 0.001, "rollout.stop_ids": [], "rollout.speculation": 4, "optim.lr": 1e-5}
    return settings | {"algorithm.epochs": 1, "algorithm.minibatches": 1, "train.microbatch_tokens": 999}


def tokens_per_pass(rows):
    return [row["rollout/tokens_per_pass"] for row in rows]


def test_a_second_visit_takes_fewer_passes_for_the_same_samples_and_gradients(settings, tmp_path, monkeypatch):
    drafted = record_run(ppo_config(settings))
    assert_same_run(drafted, record_run(ppo_config(settings, output=tmp_path / "off", rollout__speculation="off")))
    assert not list((tmp_path / "off").rglob(f"{answers.FILES}*"))

    monkeypatch.setattr(answers, "MOST_TOKENS", 0)
    trainer = PPOTrainer(ppo_config(settings))
    first, second = tokens_per_pass(trainer.train_step() for _ in range(2))
    assert tokens_per_pass(drafted["metrics"])[0] == first
    assert tokens_per_pass(drafted["metrics"])[1] > 1.3 * second


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_resumed_run_drafts_as_the_first_did(settings, tmp_path, staleness):
    settings |= {"rollout.max_staleness": staleness, "train.steps": 3}
    whole = PPOTrainer(ppo_config(settings, output=tmp_path / "whole")).train()
    parts = [row for steps in (1, 3) for row in PPOTrainer(ppo_config(settings, train__steps=steps)).train()]
    for name in ("rollout/tokens_per_pass", "actor/grad_norm"):
        assert [row[name] for row in parts] == [row[name] for row in whole]
    assert max(tokens_per_pass(whole[1:])) > 1.3 * tokens_per_pass(whole)[0]


def test_a_step_that_is_tried_again_does_not_draft_from_its_own_answers(settings, monkeypatch):
    monkeypatch.setattr(answers, "MOST_PROMPTS", 1)
    trainer = PPOTrainer(ppo_config(settings, rollout__temperature=1.0))
    source = trainer.source

    def stored():
        return {group: [each.tolist() for each in own] for group, own in source.answers.fetch([0, 1]).items()}

    first, _ = trainer.collect().samples
    state = source.state()
    assert stored() == {0: [first.completion_ids.tolist()]}
    trainer.collect()
    assert stored() != {0: [first.completion_ids.tolist()]}
    source.restore(state, is_resume=True)
    assert stored() == {0: [first.completion_ids.tolist()]}
