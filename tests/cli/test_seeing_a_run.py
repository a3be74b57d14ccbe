"""The console, the rollout log and the trackers."""

import io
import re
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from mpt import GRPOConfig, GRPOTrainer, PPOTrainer, UsageError, load_config
from mpt.cli.main import build_app
from mpt.data.prompts import Prompt
from mpt.reporting.console import Console
from mpt.rewards.functions import Completion
from mpt.rewards.scores import Scores
from tests.tiny import ppo_config, ppo_settings, read_rows


def mpt(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    settings = ppo_settings(tmp_path_factory.mktemp("run"))
    return settings | {"data.eval": settings["data.train"], "train.microbatch_tokens": 999}


def show_sample(console, prompt, text):
    completion = Completion(Prompt(prompt, np.zeros(1), {}), range(1200), text, "length")
    console.sample([completion], Scores([0.2], {"accuracy": [0.0], "format": [1.0], "judge": [None]}))


@pytest.mark.parametrize("columns", [80, 100, 120, None], ids=str)
def test_the_console_shows_trouble_within_its_width(monkeypatch, columns):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    monkeypatch.setenv("COLUMNS", str(columns or 50))
    screen.isatty = lambda: columns is not None
    console = Console(True)
    metrics = {"reward/mean": 0.5, "rollout/length": 812.4, "rollout/cut_share": 0.125, "actor/entropy": 1.234}
    metrics |= {"reward/zero_signal_share": 0.25, "kl/ref": 0.02, "perf/tokens_per_second": 12345.6, "time/step": 2.0}
    console.step(10, 100, metrics)
    console.evaluation(10, {f"eval/set_{number}/reward": 0.5 for number in range(12)})
    show_sample(console, [{"role": "user", "content": "Count. " * 99}], "One, " + "and so on " * 99 + "the end.")
    printed = screen.getvalue()
    lines = re.split(r"\n|\r\x1b\[K", printed)
    assert max(map(len, lines)) <= (columns - 1 if columns else 120)
    trouble = "reward 0.500  len 812  cut 12%  ent 1.23  no-signal 25%"
    assert any(line.startswith(f"step  10/100  {trouble}") for line in lines)
    assert (trouble in lines[-1]) == bool(columns), "only a terminal ends with the bar"
    for part in ("ETA 0:03:00", "set_11/reward 0.500", "reward 0.2  1,200 tokens, cut at the length limit"):
        assert part in printed
    assert re.search(r"accuracy=0\s+format=1\s+judge=none", printed)
    assert re.search(r"answer 'One, .*\[\.\.\.\].*the end\.'", printed)


def test_the_rollout_log_has_advantages_and_columns(settings, tmp_path):
    rows = [{"prompt": "a cat", "answer": "7", "repository": "x" * 50_000}, {"prompt": "a dog", "answer": "8"}]
    own = {key: value for key, value in settings.items() if not key.startswith(("critic", "data", "reference"))}
    config = load_config(None, own | {"output": tmp_path, "train.steps": 1, "rollout.prompts_per_step": 2}, GRPOConfig)
    (metrics,) = GRPOTrainer(config, prompts=rows).train()
    samples = read_rows(tmp_path / "rollouts" / "step_1.jsonl")
    rewards = np.array([sample["reward"] for sample in samples]).reshape(2, 3)
    assert metrics["reward/std"] == pytest.approx(statistics.stdev(rewards.flat))
    expected = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    assert [sample["advantage"] for sample in samples] == pytest.approx(expected.flatten(), abs=2e-3)
    answers = {(sample["prompt"], sample["columns"]["answer"]) for sample in samples}
    assert answers == {("a cat", "7"), ("a dog", "8")}
    assert 1000 < max(len(sample["columns"]["repository"] or "") for sample in samples) <= 2000


@pytest.mark.parametrize("is_terminal", [False, True])
def test_model_text_never_acts_on_the_terminal(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    monkeypatch.setenv("COLUMNS", "80")
    screen.isatty = lambda: is_terminal
    console = Console(True)
    for step in range(1, 41):
        console.step(step, 40, {"time/step": 2.0, "reward/mean": 0.5, "kl/ref": None})
    show_sample(console, "\x1b]0;title\x07", "[bold]\x1b[2J\x9b1m\r")
    lines = screen.getvalue().replace("\r\x1b[K", "\0").split("\n")
    assert all(line.replace("\0", "").isprintable() for line in lines)
    assert ("\0" in lines[0], len(lines)) == ((True, 16) if is_terminal else (False, 44))
    assert lines[0].endswith("step  1/40  reward 0.500  2.0 s  ETA 0:01:18")


def test_trackers_carry_on_across_a_resume(settings, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path / "cache")}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, row: (logged.append((run.id, row)), log(run, row)))
    settings = settings | {"log": {"tensorboard": True, "wandb": "test"}, "output": tmp_path}
    rows = [row for steps in (1, 2) for row in PPOTrainer(ppo_config(settings, train__steps=steps)).train()]
    wandb.teardown()

    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("reward/mean")] == pytest.approx(
        [row["reward/mean"] for row in rows]
    )
    assert [event.step for event in board.Scalars("eval/reward")] == [0, 1, 2]
    assert len({run for run, _ in logged}) == 1
    assert [row.get("reward/mean") for _, row in logged] == [None, *(row["reward/mean"] for row in rows)]


def test_a_dry_run_checks_everything_and_writes_nothing(settings, tmp_path):
    keys = [f"{key}={settings[key]}" for key in ("model.path", "data.train", "reward.function")] + [
        f"output={tmp_path}/o"
    ]
    assert "It did not generate, score or train." in mpt("ppo", *keys, "--dry-run")
    assert not list(tmp_path.iterdir())
    with pytest.raises(UsageError, match="the prompt has 18 tokens"):
        mpt("ppo", "--dry-run", *keys, "rollout.max_new_tokens=80")


def test_a_recipe_is_copied_out_whole_and_over_nothing(tmp_path):
    assert "mpt ppo sentiment" in mpt("recipes")
    copied = mpt("recipes", "calculator", tmp_path).split()
    assert {Path(path).name for path in copied} >= {"calculator.yaml", "calculator.py", "answers.py"}
    with pytest.raises(UsageError, match="exists already"):
        mpt("recipes", "calculator", tmp_path)
