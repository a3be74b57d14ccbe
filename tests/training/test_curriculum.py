"""RL on several sources, and passing over the prompts that are always solved."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from mpt import GRPOTrainer, PPOTrainer, UsageError
from tests.ranks import run_ranks
from tests.supervised.runs import write_rows
from tests.tiny import ppo_config, read_rows, save_model
from tests.training.recording import assert_same_run, record_run, results_only
from tests.training.test_callbacks import Script
from tests.training.test_grpo import grpo_config


def marked(completion_ids, level, **_):
    """Level 1 is always solved and level 0 never, though its rewards differ."""
    return [own + sum(ids) % 7 / 10 for ids, own in zip(completion_ids, level, strict=True)]


async def sized(completion_ids, size, data_source, **_):
    assert set(data_source) == {"code"} and None not in size
    return [len(ids) % 3 / 10 for ids in completion_ids]


def size_of_all(completion_ids, **_):
    return [len(ids) / 100 for ids in completion_ids]


@pytest.fixture
def mixed(settings, tmp_path):
    math = [{"prompt": f"m{number}", "level": int(number < 4)} for number in range(6)]
    code = [{"prompt": f"c{number}", "size": 3} for number in range(2)]
    files = {"math": write_rows(tmp_path / "math.jsonl", math), "code": write_rows(tmp_path / "code.jsonl", code)}
    keys = {"data.train": files, "data.weights": {"math": 3, "code": 1}, "rollout.prompts_per_step": 4}
    keys["reward.function"] = f"{__name__}:size_of_all"
    keys["reward.by_source"] = {
        "math": f"{__name__}:marked",
        "code": {f"{__name__}:sized": 2, keys["reward.function"]: 5},
    }
    return settings | keys | {"rollout.max_new_tokens": 3, "rollout.samples_per_prompt": 2}


@pytest.fixture
def skipping(mixed):
    keys = {"train.epochs": 3, "data.skip_solved_after": 1, "optim.schedule": "linear"}
    return {key: value for key, value in mixed.items() if key != "train.steps"} | keys


def logged_rollouts(output):
    steps = len(read_rows(Path(output, "metrics.jsonl")))
    return [read_rows(Path(output, "rollouts", f"step_{step}.jsonl")) for step in range(1, steps + 1)]


def test_each_source_has_its_weight_its_rewards_and_its_metrics(mixed, tmp_path):
    rows = [{"prompt": "m", "level": 1, "data_source": "math"}, {"prompt": "c", "size": 1, "data_source": "code"}]
    mixed["data.eval"] = {"code": mixed["data.train"]["code"], "both": write_rows(tmp_path / "both.jsonl", rows)}
    mixed |= {"reward.model": save_model(tmp_path / "reward", labels=1), "reward.model_sources": ["code"]}
    config = grpo_config(mixed, train__steps=1, eval__metric="eval/both/source/math/reward")
    (metrics,) = GRPOTrainer(config).train()
    (samples,) = logged_rollouts(config.output)
    assert Counter(row["source"] for row in samples) == {"math": 6, "code": 2}
    weights = {"math": {"size_of_all": 1, "marked": 1}, "code": {"size_of_all": 5, "sized": 2, "model": 1}}
    for source, own in weights.items():
        rows = [row for row in samples if row["source"] == source]
        for row in rows:
            assert row["prompt"][0] == source[0]
            assert {name for name, term in row["rewards"].items() if term is not None} == own.keys()
            assert row["reward"] == pytest.approx(sum(own[name] * row["rewards"][name] for name in own))
        assert metrics[f"source/{source}/reward"] == pytest.approx(np.mean([row["reward"] for row in rows]))
        assert metrics[f"source/{source}/share"] == len(rows) / 8
    assert metrics["eval/both/source/math/pass@1"] == 1
    assert metrics["eval/code/reward/marked"] is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward.by_source.maths": f"{__name__}:marked"}, "Did you mean math"),
        ({"reward.function": None, "reward.by_source.code": None}, r"nothing scores the source code"),
        ({"data.columns.other": "level"}, "source math: .* marked needs the argument 'level'"),
    ],
)
def test_rewards_that_do_not_fit_the_sources_are_refused(mixed, changes, message):
    with pytest.raises(UsageError, match=message):
        GRPOTrainer(grpo_config(mixed | changes))


@pytest.mark.parametrize("staleness", [0, 1])
def test_solved_prompts_are_passed_over_and_a_resume_knows_them(skipping, tmp_path, staleness):
    skipping |= {"rollout.max_staleness": staleness, "rollout.ignore_eos": True, "rollout.stop_ids": []}
    whole = GRPOTrainer(grpo_config(skipping, output=tmp_path / "whole"))
    rows = whole.train()
    rollouts = logged_rollouts(tmp_path / "whole")
    visits = Counter(row["prompt"] for step in rollouts for row in step[::2])
    assert all(visits[prompt] >= 3 for prompt in ("m4", "m5", "c0", "c1"))
    # A prompt that is already being sampled again when it is solved has one more visit.
    assert all(1 <= visits[f"m{number}"] <= 1 + staleness for number in range(4))
    assert len(rows) < 6 and rows[-2]["train/epoch"] < 3 <= rows[-1]["train/epoch"]
    assert rows[-1]["data/solved_share"] == 0.5 and sum(row["data/skipped"] for row in rows) > 0
    rates = [row["actor/lr"] / 1e-3 for row in rows]
    assert rates == sorted(rates, reverse=True) and rates[-1] < 0.99 * (1 - (len(rows) - 1) / 6)
    history = whole.source.curriculum.history
    assert (history[4].visits, history[4].longest) == (visits["m4"], 3)

    def fail_in_step_4(trainer_state, prompts, **_):
        assert trainer_state.global_step < 3 or not failing, "the judge is down"
        return [None] * len(prompts)

    failing = True
    with pytest.raises(AssertionError, match="the judge is down"):
        GRPOTrainer(grpo_config(skipping), reward_fn=fail_in_step_4).train()
    failing = False
    resumed = GRPOTrainer(grpo_config(skipping), reward_fn=fail_in_step_4)
    later = results_only(resumed.train())
    assert later[-1].pop("reward/function/fail_in_step_4") is None
    assert later[-1] == results_only(rows)[-1]
    assert [resumed.source.curriculum.history[row] for row in range(8)] == [history[row] for row in range(8)]


def test_the_run_ends_cleanly_when_every_prompt_is_solved(mixed, capsys):
    config = grpo_config(mixed, train__steps=50, data__skip_solved_after=2, data__solved_reward=0)
    rows = GRPOTrainer(config).train()
    assert [row["data/solved_share"] for row in rows] == [0, 0, 0.5, 1]
    assert "so the run ends at step 4" in capsys.readouterr().out
    assert Path(config.output, "hf", "model.safetensors").exists()
    again = GRPOTrainer(config)
    assert again.train() == []
    with pytest.raises(UsageError, match="Every prompt is solved"):
        again.collect()


def record_all(configs, with_critic_apart):
    return list(map(record_run, configs)), len(PPOTrainer(with_critic_apart).train())


@pytest.mark.slow
def test_sources_skipping_and_losses_are_the_same_on_two_ranks(skipping, tmp_path):
    def configs(name, spreads):
        cases = zip(("cispo", "sapo", "dr_grpo"), ("gdpo", "grpo", "gdpo"), spreads, strict=True)
        return [
            grpo_config(
                skipping | spread,
                output=tmp_path / name / loss,
                algorithm={"loss": loss, "advantage": advantage, "epochs": 2, "length_buffer": 2},
            )
            for loss, advantage, spread in cases
        ]

    expected = list(map(record_run, configs("one", [{}] * 3)))
    spreads = [{"train.microbatch_tokens": 1}, {"parallel.tp": 2}, {"rollout.ranks": 1}]
    runs, steps = run_ranks(2, record_all, configs("two", spreads), ppo_config(skipping, critic__ranks=1))[0]
    for run, wanted in zip(runs, expected, strict=True):
        assert_same_run(run, wanted)
    assert steps == len(expected[0]["metrics"])


def stop_and_resume(config):
    """Only the rank that generates asks to stop."""
    script = Script({("step", 2): "stop"} if dist.get_rank() == 2 else {})
    steps = [[row["step"] for row in GRPOTrainer(config).train(callbacks=script)] for _ in range(2)]
    return steps, script.calls


@pytest.mark.slow
def test_skipping_and_callbacks_with_a_pipeline_and_an_asynchronous_generator(skipping):
    keys = {"parallel.pp": 2, "rollout.ranks": 1, "rollout.pp": 1, "rollout.max_staleness": 1}
    config = grpo_config(skipping | keys)
    first, *others = run_ranks(3, stop_and_resume, config)
    assert others == [first, first]
    rows = read_rows(Path(config.output, "metrics.jsonl"))
    assert first[0] == [[1, 2], list(range(3, len(rows) + 1))]
    assert rows[-2]["train/epoch"] < 3 <= rows[-1]["train/epoch"]
    assert rows[-1]["data/solved_share"] == 0.5
    visits = Counter(row["prompt"] for step in logged_rollouts(config.output) for row in step[::2])
    assert all(1 <= visits[f"m{number}"] <= 2 for number in range(4))
