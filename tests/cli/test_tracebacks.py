"""The traceback of an error in the user's code starts there."""

import os
import re
import traceback
from pathlib import Path

import pytest

import mpt
from mpt.cli.failure import ending_the_job_on_failure
from mpt.cli.main import build_app
from mpt.tracebacks import start_at_users_code
from tests.tiny import ppo_config, ppo_settings

CODE = """
import json

def helper():
    json.loads("{")

def reward(completions, **_):
    helper()

async def async_reward(completions, **_):
    helper()

def loss(batch, entropy_coef):
    helper()

def advantage(batch):
    helper()
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    settings = ppo_settings(tmp_path_factory.mktemp("run"), num_hidden_layers=1)
    return settings | {"rollout.max_new_tokens": 2, "rollout.prompts_per_step": 2}


@pytest.fixture
def fail(settings, tmp_path, capsys, monkeypatch):
    """Runs the command line on the user's file, and returns what it printed and the frames in that."""
    monkeypatch.setattr(os, "_exit", lambda code: None)

    def run(*keys, code=CODE):
        (tmp_path / "mine.py").write_text(code)
        names = ("model.path", "data.train", "reward.function", "rollout.max_new_tokens", "rollout.prompts_per_step")
        words = [f"{name}={settings[name]}" for name in names] + [
            key.replace("@", f"{tmp_path}/mine.py:") for key in keys
        ]
        app = build_app()
        try:
            app(["ppo", f"output={tmp_path}/output", *words], standalone_mode=False)
        except Exception as error:
            # The real command has no frame of a test at its top.
            error.__traceback__ = error.__traceback__.tb_next
            failure = error
        ending = ending_the_job_on_failure()
        ending.__enter__()
        ending.__exit__(type(failure), failure, failure.__traceback__)
        printed = capsys.readouterr().err
        return printed, [
            (Path(file).name, name) for file, name in re.findall(r'File "(.+)", line \d+, in (.+)', printed)
        ]

    return run


@pytest.mark.parametrize(
    "keys",
    [
        ["reward.function=@reward"],
        ["reward.function=@async_reward"],
        ["algorithm.loss=@loss", "algorithm.loss_args.entropy_coef=0"],
        ["algorithm.advantage=@advantage"],
        pytest.param(["reward.function=@reward", "reward.workers=1"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_the_command_line_shows_only_the_users_frames_and_what_they_called(fail, keys):
    printed, frames = fail(*keys)
    assert frames[:3] == [("mine.py", keys[0].partition("@")[2]), ("mine.py", "helper"), ("__init__.py", "loads")]
    assert {file for file, _ in frames[3:]} == {"decoder.py"}
    assert "mpt: error: JSONDecodeError" in printed


def test_a_syntax_error_shows_only_its_line(fail):
    printed, frames = fail("reward.function=@reward", code="def reward(:\n")
    assert not frames
    assert 'mine.py", line 1' in printed


def test_a_variable_brings_back_all_frames(fail, monkeypatch):
    monkeypatch.setenv("MPT_FULL_TRACEBACK", "1")
    _, frames = fail("reward.function=@reward")
    assert frames.index(("run.py", "execute")) < frames.index(("mine.py", "reward"))


def test_an_error_outside_the_users_code_keeps_its_frames():
    with pytest.raises(TypeError) as raised:
        mpt.load_config(None, (), int)
    error = raised.value.with_traceback(raised.tb.tb_next)
    before = traceback.extract_tb(error.__traceback__)
    assert not start_at_users_code(error)
    assert len(before) > 2
    assert traceback.extract_tb(error.__traceback__) == before


def test_in_python_the_frames_inside_train_are_left_out(settings, tmp_path):
    class Failing(mpt.Callback):
        def on_step(self, event):
            raise KeyError("mine")

    with pytest.raises(KeyError) as raised:
        mpt.PPOTrainer(ppo_config(settings, output=tmp_path)).train(callbacks=[Failing()])
    assert [frame.name for frame in traceback.extract_tb(raised.tb)][1:] in (["train", "on_step"], ["on_step"])
