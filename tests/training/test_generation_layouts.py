"""Generation on a layout of its own, or on ranks of its own, gives one process's samples and gradients."""

import contextlib
import os
import time
import uuid
from itertools import chain
from pathlib import Path
from unittest import mock

import pytest
import torch

from mpt import GRPOConfig, GRPOTrainer, ParallelConfig, PPOTrainer, UsageError, load_config
from mpt.checkpoint import rollout_log
from mpt.config.rollout import RolloutConfig
from mpt.parallel import relay, rendezvous
from tests.ranks import has_gpus, run_ranks
from tests.supervised.runs import write_rows
from tests.tiny import WIDE_VOCAB, ppo_config, ppo_settings, read_rows, vowel_share
from tests.training.recording import assert_same_run, record_run

SHORT = {"algorithm.epochs": 1, "algorithm.minibatches": 1, "rollout.max_new_tokens": 5, "eval.every": 1}
# For each run: its family, its own keys, and the keys of its first step and of its resumed second step.
RUNS = {
    "dense": (
        "llama",
        {"reward.model": "{critic}", "rollout.speculation": 2, "rollout.top_k": 9, "rollout.top_p": 0.9},
        {"parallel.pp": 2, "parallel.virtual_stages": 2, "rollout.tp": 4, "train.offload": True},
        {"parallel.tp": 2, "rollout.ranks": 2, "rollout.pp": 2},
    ),
    "experts": (
        "glm4_moe",
        {"critic.on_actor": True, "critic.path": None, "algorithm.kl_coef": 0.0, "reference.path": None}
        | {"data.skip_solved_after": 1, "data.solved_reward": 0.3},
        {"parallel.ep": 4, "rollout.tp": 2, "rollout.ep": 2},
        {"parallel.tp": 2, "rollout.ranks": 2, "rollout.ep": 2},
    ),
    "agents with LoRA": (
        "qwen3_5_text",
        {"lora.rank": 2, "rollout.function": "tests.combinations.inputs:chat_episode", "data.as_chat": True},
        {"rollout.ranks": 1},
        {"critic.ranks": 2, "parallel.tp": 2, "rollout.pp": 2},
    ),
}


def settings_of(folder, family, keys):
    settings = ppo_settings(folder, family, WIDE_VOCAB) | SHORT
    settings["data.eval"] = write_rows(folder / "eval.jsonl", [{"prompt": "why?"}])
    filled = {key: settings["critic.path"] if value == "{critic}" else value for key, value in keys.items()}
    return settings | filled


def record_in_two_parts(settings, first_keys, second_keys):
    first = record_run(ppo_config(settings | first_keys, train__steps=1))
    second = record_run(ppo_config(settings | second_keys))
    joined = {key: first[key] + second[key] for key in ("metrics", "rollouts")}
    return joined | {"updates": {role: each + second["updates"][role] for role, each in first["updates"].items()}}


def sizes_of_copy(settings, keys):
    """The bytes of the copy's frozen and other weights: during generation, and afterwards. Then the bytes received."""
    sizes = []

    def measure():
        weights = dict(trainer.sampler.module.named_parameters())
        kinds = [[weight for name, weight in weights.items() if ("lora" in name) == lora] for lora in (False, True)]
        sizes.append([sum(weight.untyped_storage().nbytes() for weight in kind) for kind in kinds])

    trainer = PPOTrainer(ppo_config(settings | keys, reward__model=None, parallel__tp=2, rollout__tp=1))
    with trainer.sampler.active(trainer.source.free_engine):
        measure()
    measure()
    trainer.close()
    return sizes, sum(message.nbytes for message in chain(*trainer.sampler.transfer.rounds) if not message.is_outgoing)


def asynchronous_config(settings, steps, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    kept = {
        key: value for key, value in settings.items() if key.startswith(("model", "data.train", "rollout", "optim"))
    }
    kept |= {"output": settings["output"] + "_ahead", "train.precision": "fp32", "checkpoint.keep": None}
    kept |= {"rollout.max_staleness": 1, "rollout.new_tokens_per_chunk": 2, "train.steps": steps}
    return load_config(None, kept | {"checkpoint.every": 1} | keys, GRPOConfig)


def train_slowly(config, marks):
    """Each update waits until the next step's groups have been scored, which needs generation to run meanwhile."""

    async def reward(completions, **_):
        Path(marks, uuid.uuid4().hex).touch()
        return vowel_share(completions)

    trainer = GRPOTrainer(config, reward_fn=reward)
    for learner in trainer.learners:
        update = learner.update

        def late_update(*arguments, update=update):
            while len(list(marks.iterdir())) < (trainer.step + 2) * config.rollout.prompts_per_step:
                time.sleep(0.01)
            return update(*arguments)

        learner.update = late_update
    trainer.train()
    trainer.close()


@contextlib.contextmanager
def as_a_large_job():
    """Four ranks then relay their messages, connect lazily, and have several writers of the rollout log."""
    with (
        mock.patch.object(relay, "RADIX", 2),
        mock.patch.object(rendezvous, "MOST_MESHED_RANKS", 2),
        mock.patch.object(rollout_log, "REPLICAS_PER_WRITER", 1),
        mock.patch.dict(os.environ),
    ):
        yield


def four_rank_checks(settings, marks):
    with as_a_large_job():
        runs = {name: record_in_two_parts(settings[name], *RUNS[name][2:]) for name in RUNS}
    dense = settings["dense"]
    sizes = [sizes_of_copy(dense, keys) for keys in ({}, {"lora.rank": 2}, {"lora.rank": 2, "train.offload": True})]
    train_slowly(asynchronous_config(dense, 3, rollout__ranks=2), marks)
    # This resumes the samples in flight on one replica of two stages, at whatever pace the two sides have.
    trainer = GRPOTrainer(asynchronous_config(dense, 5, rollout__ranks=2, rollout__pp=2), reward_fn=vowel_share)
    trainer.train()
    trainer.close()
    return runs, sizes


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    if torch.cuda.device_count() and not has_gpus(4):
        pytest.skip("these ranks would share a GPU")
    settings = {name: settings_of(tmp_path_factory.mktemp("run"), *run[:2]) for name, run in RUNS.items()}
    return settings, *run_ranks(4, four_rank_checks, settings, tmp_path_factory.mktemp("marks"), timeout=400)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_other_layouts_and_generator_ranks_equal_one_process(four_ranks, name, tmp_path):
    settings, runs, _ = four_ranks
    expected = record_run(ppo_config(settings[name], output=tmp_path))
    assert_same_run(runs[name], expected)
    assert expected["metrics"][-1].get("data/skipped") != 0
    advantages = ([row["advantage"] for row in chain(*run["rollouts"])] for run in (runs[name], expected))
    torch.testing.assert_close(*advantages, rtol=0, atol=1e-4)
    export = Path(settings[name]["output"], "hf")
    for file in (tmp_path / "hf").rglob("*.json"):
        if not file.name.startswith("."):
            assert (export / file.relative_to(tmp_path / "hf")).read_text() == file.read_text()


@pytest.mark.slow
def test_the_copy_holds_memory_only_for_a_rollout_and_gets_only_what_trains(four_ranks):
    (full, _), (lora, received), (offloaded, _) = four_ranks[2]
    base, adapter = lora[0]
    assert full == [[base, 0], [0, 0]]
    assert lora == [[base, adapter], [base, adapter]]
    assert offloaded == [[base, adapter], [0, 0]]
    assert 0 < received <= adapter < base


@pytest.mark.slow
def test_generator_ranks_sample_the_next_step_during_an_update(four_ranks):
    config = asynchronous_config(four_ranks[0]["dense"], 5)
    output = Path(config.output)
    steps = [read_rows(output / "rollouts" / f"step_{step}.jsonl") for step in range(1, 6)]
    groups = sorted(row["group"] for rows in steps for row in rows)
    assert groups == sorted(list(range(5 * 5)) * 3)
    staleness = [row["rollout/staleness"] for row in read_rows(output / "metrics.jsonl")]
    assert staleness[:4] == [0, 1, 1, 1] and staleness[4] <= 1
    # Step 4 has the samples that were in flight at the checkpoint of step 3, and that the weights of step 2 drew.
    trainer = GRPOTrainer(config, reward_fn=vowel_share)
    for step in (3, 4):
        trainer.load_checkpoint(output / "checkpoints" / f"checkpoint_{step - 2}")
        for row in steps[step - 1]:
            ids = torch.tensor([row["prompt_ids"] + row["completion_ids"]])
            with torch.no_grad():
                logprobs = (trainer.actor(ids)[0, :-1].cpu() / config.rollout.temperature).log_softmax(1)
            expected = logprobs.gather(1, ids[0, 1:, None])[-len(row["logprobs"]) :, 0]
            torch.testing.assert_close(torch.tensor(row["logprobs"]), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [
        ({}, None),
        ({"tp": 4, "pp": 2}, None),
        ({"pp": 1}, (4, 1, 1)),
        ({"tp": 16}, (16, 1, 1)),
        ({"tp": 2, "ep": 4}, (2, 2, 4)),
        ({"ranks": 2}, (2, 1, 1)),
        ({"ranks": 3}, (1, 1, 1)),
        ({"ranks": 8, "pp": 4}, (2, 4, 1)),
    ],
    ids=str,
)
def test_sizes_that_are_not_given_follow_training_as_far_as_the_ranks_allow(keys, sizes):
    found = RolloutConfig(**keys).own_layout(ParallelConfig(tp=4, pp=2), 16)
    assert (found and (found.tp, found.pp, found.ep)) == sizes


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rollout.tp": 2}, r"rollout.tp=2 needs a multiple of 2 ranks that generate, but has 1"),
        ({"rollout.ranks": 3, "rollout.pp": 2}, r"rollout.pp=2 needs a multiple of 2 ranks that generate, but has 3"),
        ({"rollout.ranks": 1}, r"but have 0 besides rollout.ranks=1"),
        ({"rollout.ranks": 1, "critic.ranks": 1}, "both ask for the last ranks"),
        ({"rollout.ranks": 1, "reward.model": "m", "reward.tp": 1}, "the reward model is on those ranks"),
        ({"rollout.ranks": 1, "rollout.engine": "a.py:b"}, "has no effect with rollout.engine=a.py:b"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(settings, keys, message):
    with pytest.raises(UsageError, match=message):
        PPOTrainer(ppo_config(settings | keys))
