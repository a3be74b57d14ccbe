"""Whole runs whose rewards are computed during generation."""

import os
import threading
from pathlib import Path

import pytest

from mpt import GRPOConfig, GRPOTrainer, load_config
from mpt.config.parallel import ParallelConfig
from mpt.parallel.layout import Layout
from mpt.rewards.scorer import own_workers
from mpt.rollout.runner import EpisodeRunner
from tests.ranks import run_ranks
from tests.tiny import PROMPTS, read_rows, save_model
from tests.training.recording import results_only

FUNCTIONS = """
import os

def ranked(prompts, completions, trainer_state, log_metric, log_extra):
    with open(os.path.join(os.path.dirname(__file__), "calls"), "a") as file:
        file.write("x" * len(completions))
    scores = []
    for prompt, text in zip(prompts, completions):
        rivals = [other for own, other in zip(prompts, completions) if own == prompt]
        scores.append(sum(len(other) < len(text) for other in rivals))
        log_metric("length", len(text))
    log_extra("step", [trainer_state.global_step] * len(scores))
    return scores

def compute_score(solution_str):
    return {"score": solution_str.count("a") / 4, "step": solution_str[:1]}

async def later(completions, trainer_state):
    return [len(set(text)) * (1 + trainer_state.global_step) / 8 for text in completions]
"""


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    return {
        "output": str(tmp_path / "output"),
        "model.path": save_model(tmp_path / "actor"),
        "reward.function": [f"{tmp_path}/functions.py:{name}" for name in ("ranked", "compute_score", "later")],
        "rollout.prompts_per_step": 3,
        "rollout.samples_per_prompt": 3,
        "rollout.max_new_tokens": 12,
        "rollout.stop_ids": list(range(1, 24)),
        "eval.samples_per_prompt": 2,
        "train.steps": 2,
        "train.precision": "fp32",
    }


def trainer_of(settings, **given):
    prompts = [f"{prompt} {number}" for number in range(4) for prompt in PROMPTS]
    return GRPOTrainer(load_config(None, settings, GRPOConfig), prompts=prompts, **given)


def run(settings):
    """What a run says about its rewards, and how many workers this rank had."""
    trainer = trainer_of(settings, eval_prompts=PROMPTS[:3], metric_fn=lambda completions: map(len, completions))
    rows = trainer.train()
    workers = sum(thread.name == "reward worker" for thread in threading.enumerate())
    trainer.close()
    metrics = [{key: value for key, value in row.items() if key.startswith(("reward/", "eval/"))} for row in rows]
    return metrics, workers


def logged(settings):
    rows = [row for path in sorted(Path(settings["output"], "rollouts").iterdir()) for row in read_rows(path)]
    return [{key: row[key] for key in ("group", "completion", "reward", "rewards", "extras")} for row in rows]


def test_groups_are_scored_while_others_still_generate(settings, monkeypatch):
    """The engine may not go on after a group has ended until that group's function has been called."""
    called, overlaps = threading.Semaphore(0), []
    finished_groups = EpisodeRunner.finished_groups

    def watched(runner):
        for reply in finished_groups(runner):
            yield reply
            assert called.acquire(timeout=30)
            overlaps.append(not runner.is_idle)

    async def reward(completions):
        called.release()
        return list(map(len, completions))

    monkeypatch.setattr(EpisodeRunner, "finished_groups", watched)
    changes = {"reward.function": None, "train.steps": 1, "rollout.max_batch": 3}
    (row,) = trainer_of(settings | changes, eval_prompts=PROMPTS[:2], reward_fn=reward).train()
    assert overlaps == [True, False, True, True, False, True, False] and not called.acquire(blocking=False)
    phases = [value for key, value in row.items() if key.startswith("time/") and key not in ("time/step", "time/eval")]
    assert sum(phases) == pytest.approx(row["time/step"])


def test_groups_that_wait_for_a_later_step_resume_bit_for_bit(settings, tmp_path):
    settings |= {"rollout.max_staleness": 2, "train.steps": 5}
    trainer = trainer_of(settings)
    expected = trainer.train()
    assert len(trainer.source._scoring._started) == len(trainer.source.stream._backlog.finished) <= 6
    steps = [row["extras"]["step"] for row in logged(settings)]
    assert any(seen < place // 9 for place, seen in enumerate(steps)), "No group has waited."
    assert (tmp_path / "calls").stat().st_size == 5 * 9

    resumed = settings | {"output": str(tmp_path / "resumed")}
    rows = [row for steps in (1, 3, 5) for row in trainer_of(resumed | {"train.steps": steps}).train()]
    assert results_only(rows) == results_only(expected) and logged(resumed) == logged(settings)


def test_the_console_names_the_key_when_rewards_are_slow(settings, monkeypatch, capsys):
    monkeypatch.setattr("mpt.reporting.notices.SLOW_SECONDS", 0)
    monkeypatch.setattr("mpt.reporting.notices.SLOW_SHARE", 0)
    trainer_of(settings | {"reward.function": settings["reward.function"][0]}).train()
    assert "".join(capsys.readouterr()).count("Set reward.workers") == 1


def run_on_ranks(runs):
    results = list(map(run, runs))
    layout = Layout.create(ParallelConfig())
    shares = [own_workers(5, layout), own_workers(1, layout)]
    os.environ["GROUP_RANK"] = os.environ["RANK"]
    return results, [*shares, own_workers(5, layout)]


@pytest.mark.slow
def test_workers_and_layouts_change_no_result_and_score_each_sample_once(settings, tmp_path):
    variants = [{"reward.workers": 2, "parallel.tp": 2}, {"reward.workers": 2}, {"parallel.pp": 2}]
    runs = [settings | changes | {"output": str(tmp_path / str(index))} for index, changes in enumerate(variants)]
    expected, _ = run(settings)
    (first, first_shares), (second, second_shares) = run_ranks(2, run_on_ranks, runs)
    assert first == [(expected, 2), (expected, 1), (expected, 0)]
    assert second == [(expected, 0), (expected, 1), (expected, 0)]
    assert all(logged(each) == logged(settings) for each in runs)
    assert (first_shares, second_shares) == ([3, 1, 5], [2, 1, 5])
    # Each run has two steps of nine samples, and two evaluations of six.
    assert (tmp_path / "calls").stat().st_size == 4 * (2 * 9 + 2 * 6)
