"""Episodes that fail are excluded, counted and logged, until there are too many."""

import asyncio
import sys

import pytest

from mpt import GRPOTrainer, UsageError
from tests.ranks import run_ranks
from tests.tiny import ppo_settings, read_rows, vowel_share
from tests.training.recording import assert_same_run, record_run
from tests.training.test_grpo import grpo_config

ROWS = [{"prompt": f"row {number}", "fate": fate} for number, fate in enumerate(["", "raise", "", "exit", "hang", ""])]


async def meets_its_fate(episode):
    """In a row that has a fate, about half of the samples meet it."""
    text = await episode.generate(max_new_tokens=4)
    if sum(map(ord, text)) % 2:
        if episode.columns["fate"] == "raise":
            raise KeyError("no sandbox")
        if episode.columns["fate"] == "exit":
            sys.exit(0)
        if episode.columns["fate"] == "hang":
            await asyncio.Event().wait()
    await episode.generate()


def failing_config(folder, **changes):
    keys = {"rollout__function": f"{__name__}:meets_its_fate", "rollout__timeout": 2, "rollout__prompts_per_step": 6}
    keys |= {"rollout__samples_per_prompt": 4, "rollout__max_failure_share": 0.5, "train__steps": 1}
    return grpo_config(ppo_settings(folder), data__shuffle=False, **keys | changes)


def record_rows(config):
    return record_run(config, prompts=ROWS)


def test_failed_episodes_are_logged_and_reach_neither_rewards_nor_the_update(tmp_path, capsys):
    scored = []

    def reward(completions, **_):
        scored.extend(completions)
        return vowel_share(completions)

    config = failing_config(tmp_path, reward__function=None, eval__samples_per_prompt=4)
    run = record_run(config, prompts=ROWS, eval_prompts=ROWS[:2], reward_fn=reward)
    (rows,), (metrics,) = run["rollouts"], run["metrics"]
    failed = [row for row in rows if row["finish_reason"] == "error"]
    log = read_rows(tmp_path / "output" / "failures.jsonl")
    in_training = [entry for entry in log if entry["set"] == "data.train"]
    assert metrics["rollout/failed"] == len(failed) == len(in_training) and all(row["reward"] is None for row in failed)
    assert metrics["eval/failed"] == sum(entry["set"] == "data.eval" and entry["step"] == 1 for entry in log) > 0
    assert len(scored) == 24 + 2 * 8 - len(log)
    assert sum(map(len, run["updates"]["actor"][0]["microbatches"])) == 24 - len(failed)
    shown = {"raise": "KeyError: 'no sandbox'", "exit": "sys.exit(0)", "hang": "await asyncio.Event().wait()"}
    assert {entry["columns"]["fate"] for entry in in_training} == shown.keys()
    for entry in log:
        assert shown[entry["columns"]["fate"]] in entry["traceback"]
        assert entry["prompt"] == ROWS[entry["row"] - 1]["prompt"]
    assert capsys.readouterr().out.count("KeyError: 'no sandbox'") == 1
    phases = [
        seconds for name, seconds in metrics.items() if name.startswith("time/") and name[5:] not in ("step", "eval")
    ]
    assert metrics["time/tools"] > 0 and sum(phases) == pytest.approx(metrics["time/step"])


def test_too_many_failures_save_the_last_step_and_a_higher_limit_carries_on(tmp_path):
    keys = {"rollout__prompts_per_step": 1, "train__steps": 3}
    trainer = GRPOTrainer(failing_config(tmp_path, rollout__max_failure_share=0.1, **keys), prompts=ROWS)
    with pytest.raises(UsageError, match=r"(?s)of 4 episodes failed.*max_failure_share=0.1.*prompt 2 .*no sandbox"):
        trainer.train()
    trainer.close()
    assert (tmp_path / "output" / "checkpoints" / "checkpoint_1").is_dir()
    logged = read_rows(tmp_path / "output" / "failures.jsonl")
    run = record_rows(failing_config(tmp_path, rollout__max_failure_share=1, **keys))
    assert [row["step"] for row in run["metrics"]] == [2, 3]
    assert read_rows(tmp_path / "output" / "failures.jsonl") == logged != []


def survive_and_then_stop(config, strict):
    run = record_rows(config)
    with pytest.raises(UsageError, match="episodes failed"):
        GRPOTrainer(strict, prompts=ROWS).collect()
    return run


@pytest.mark.slow
def test_all_ranks_exclude_the_same_episodes_and_stop_together(tmp_path):
    expected = record_rows(failing_config(tmp_path / "alone"))
    config = failing_config(tmp_path / "ranks", parallel__tp=2)
    strict = failing_config(tmp_path / "strict", parallel__tp=2, rollout__max_failure_share=0)
    assert_same_run(run_ranks(4, survive_and_then_stop, config, strict)[0], expected)
