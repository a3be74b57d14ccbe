"""Changes and files that are easy to overlook."""

import functools
import json

import numpy as np
import pytest

from mpt import Actor, PPOTrainer, UsageError
from mpt.checkpoint.best import lower_is_better
from mpt.checkpoint.run_inputs import code_fingerprints
from mpt.config.data import CorpusConfig
from mpt.config.rl import PPOConfig, SampledEvalConfig
from mpt.data.corpus import Corpus, SequenceFormat
from mpt.data.indexed import write_indexed
from tests.tiny import make_model, ppo_config, ppo_settings, read_rows, save_model

TARGET = 2


def test_save_pretrained_loses_no_file_and_leaves_the_tokenizer(tmp_path):
    actor = Actor.from_pretrained(save_model(tmp_path / "start"))
    other = tmp_path / "other"
    save_model(other, seed=1)
    before = {path.name: path.read_bytes() for path in other.iterdir()}
    with pytest.warns(UserWarning, match="kept"):
        actor.save_pretrained(other)
    assert set(before.values()) <= {path.read_bytes() for path in other.iterdir()}
    assert (other / "chat_template.jinja").read_bytes() == before["chat_template.jinja"]

    names = sorted(path.name for path in other.iterdir())
    Actor.from_pretrained(other).save_pretrained(other)
    assert sorted(path.name for path in other.iterdir()) == names
    with pytest.raises(UsageError, match="where the model came from"):
        actor.save_pretrained(tmp_path / "start")


def test_a_python_rewards_bound_values_are_part_of_it(monkeypatch):
    def near(completions, target=0):
        return [-abs(len(text) - target - TARGET) for text in completions]

    def closure(target):
        calls = 0

        def reward(completions):
            nonlocal calls
            calls += 1
            return near(completions, target)

        return reward

    def fingerprint(function):
        return code_fingerprints(PPOConfig(), {"reward_fn": function})["reward_fn"]

    functions = [near, functools.partial(near, target=2), functools.partial(near, target=9), closure(2), closure(9)]
    prints = list(map(fingerprint, functions))
    functions[-1](["a"])
    assert len(set(prints)) == len(prints) and fingerprint(functions[-1]) == prints[-1]
    monkeypatch.setitem(globals(), "TARGET", 3)
    assert fingerprint(near) != prints[0]


def test_one_changed_token_deep_in_a_document_changes_a_corpus(tmp_path):
    tokens, prints = np.ones(9000, np.int64), []
    for token in (1, 2):
        tokens[8000] = token
        write_indexed(tmp_path / "tokens", [(tokens, [9000])], 9)
        form = SequenceFormat(CorpusConfig(), 8, 0, 9)
        prints.append(Corpus([(str(tmp_path / "tokens"), None)], [0, 1], form, 0).fingerprint)
    assert prints[0] != prints[1]


@pytest.mark.parametrize("name", ["rmse", "kl_divergence", "loss_mean", "edit_distance", "no_errors", "pass_rate"])
def test_the_direction_follows_the_words_of_a_name(name):
    assert lower_is_better(SampledEvalConfig(metric=f"eval/metric/{name}")) == (name not in ("no_errors", "pass_rate"))


def test_a_users_rows_stay_and_changed_end_tokens_are_refused(tmp_path):
    settings = ppo_settings(tmp_path)
    PPOTrainer(ppo_config(settings, train__steps=1)).train()
    own, log = {"step": 100, "my_benchmark": 0.7}, tmp_path / "output" / "metrics.jsonl"
    log.write_text(log.read_text() + json.dumps(own) + "\n")
    PPOTrainer(ppo_config(settings)).train()
    assert own in read_rows(log)

    generation = make_model().generation_config
    generation.eos_token_id = [0, 20]
    generation.save_pretrained(settings["model.path"])
    with pytest.raises(UsageError, match=r"config or the tokenizer of model\.path has changed"):
        PPOTrainer(ppo_config(settings, train__steps=3)).train()
