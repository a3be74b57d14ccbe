"""The console, the trackers and the report."""

import io
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

from mpt import PPOTrainer, UsageError
from mpt.cli.main import build_app
from mpt.reporting.console import Console
from tests.tiny import ppo_config, ppo_settings


def mpt(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    settings = ppo_settings(tmp_path_factory.mktemp("run"))
    return settings | {"data.eval": settings["data.train"], "train.microbatch_tokens": 999}


@pytest.mark.parametrize("is_terminal", [False, True])
def test_model_text_never_acts_on_the_terminal(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    console = Console(True)
    for step in range(1, 41):
        console.step(step, 40, {"time/step": 2.0, "reward/mean": 0.5, "kl/ref": None})
    console.sample("\x1b]0;title\x07", "[bold]\x1b[2J\x9b1m\r")
    lines = screen.getvalue().replace("\r\x1b[K", "\0").split("\n")
    assert all(line.replace("\0", "").isprintable() for line in lines)
    assert ("\0" in lines[0], len(lines)) == ((True, 13) if is_terminal else (False, 42))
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


def test_the_report_compares_runs(settings, tmp_path, monkeypatch):
    runs = {
        name: PPOTrainer(ppo_config(settings, output=tmp_path / name, train__seed=len(name))).train()
        for name in ("a", "bb")
    }
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: (figures.append(figure), save(figure, *a, **k)))
    mpt("report", tmp_path / "a", tmp_path / "bb")
    assert (tmp_path / "a" / "report.png").read_bytes().startswith(b"\x89PNG")
    panels = {axes.get_title(): axes for axes in figures[0].axes}
    drawn = [list(line.get_ydata()) for line in panels["reward/mean"].lines]
    assert drawn == [[row["reward/mean"] for row in rows] for rows in runs.values()]
    assert list(panels["eval/reward"].lines[0].get_xdata()) == [0, 2]
    with pytest.raises(UsageError, match=r"no metrics\.jsonl"):
        mpt("report", tmp_path)


def test_a_dry_run_checks_everything_and_writes_nothing(settings, tmp_path):
    keys = [f"{key}={settings[key]}" for key in ("model.path", "data.train", "reward.function")] + [
        f"output={tmp_path}/o"
    ]
    assert "Nothing is wrong" in mpt("ppo", *keys, "--dry-run")
    assert not list(tmp_path.iterdir())
    with pytest.raises(UsageError, match="the prompt has 18 tokens"):
        mpt("ppo", "--dry-run", *keys, "rollout.max_new_tokens=80")


def test_a_recipe_is_copied_out_whole_and_over_nothing(tmp_path):
    assert "mpt ppo sentiment" in mpt("recipes")
    copied = mpt("recipes", "calculator", tmp_path).split()
    assert {Path(path).name for path in copied} >= {"calculator.yaml", "calculator.py", "answers.py"}
    with pytest.raises(UsageError, match="exists already"):
        mpt("recipes", "calculator", tmp_path)
