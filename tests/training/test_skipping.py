"""Groups without advantage get no backward pass, or no pass at all, and nothing else changes."""

import pytest
import torch

from mpt import GRPOTrainer, Layout
from mpt.algorithms.losses import LOSSES
from mpt.models.gpt import GPTModel
from tests.ranks import rank_device, run_ranks
from tests.tiny import ppo_settings, vowel_share
from tests.training.recording import assert_same_run, record_run
from tests.training.test_grpo import grpo_config

ONE_UPDATE = {"algorithm__epochs": 1, "algorithm__minibatches": 1}


async def two_turns(episode):
    await episode.generate(max_new_tokens=3)
    episode.append("ab")
    await episode.generate(max_new_tokens=3)


def flat_for_long_prompts(prompts, completions, **_):
    scores = vowel_share(completions)
    return [score if len(prompt) < 8 else 0.3 for prompt, score in zip(prompts, scores, strict=True)]


def flat_after_first_step(completions, trainer_state, **_):
    return [1.0] * len(completions) if trainer_state.global_step else vowel_share(completions)


def likelihood_loss(batch):
    return -batch.logprobs.sum() / batch.token_count, {}


def config_of(settings, output, reward=flat_for_long_prompts, **changes):
    changes = {"algorithm__epochs": 2, "algorithm__minibatches": 2} | changes
    return grpo_config(settings, output=str(output), reward__function=f"{__name__}:{reward.__name__}", **changes)


def record_on_ranks(config):
    return record_run(config, layout=Layout.create(config.parallel, rank_device()))


def assert_only_skips(run, unskipped):
    # The sampler's entropy joins the metrics after the learner has returned them. The steps' rows still have it.
    for update in (*run["updates"]["actor"], *unskipped["updates"]["actor"]):
        update["metrics"].pop("actor/entropy", None)
    assert_same_run(run, unskipped, may_be_zero=True)
    assert all(0 < row["perf/skipped_share"] < 1 for row in run["metrics"])
    assert not any(row["perf/skipped_share"] for row in unskipped["metrics"])


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return ppo_settings(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_and_metrics_are_those_of_all_samples(settings, tmp_path, loss):
    changes = {"algorithm__loss": loss, "train__steps": 1}
    run = record_run(config_of(settings, tmp_path / "on", **changes))
    unskipped = record_run(config_of(settings, tmp_path / "off", algorithm__skip_zero_advantage=False, **changes))
    assert_only_skips(run, unskipped)


def count_scoring_passes(monkeypatch):
    passes = []
    run_batches = GPTModel.run_batches

    def counted(model, batches, *others, **options):
        passes.extend(batch for batch in batches if not batch.cache)
        return run_batches(model, batches, *others, **options)

    monkeypatch.setattr(GPTModel, "run_batches", counted)
    return passes


@pytest.mark.parametrize(
    "changes",
    [{}, {"rollout__temperature": 0.6, "rollout__top_p": 0.8}, {"rollout__function": f"{__name__}:two_turns"}],
    ids=["plain", "filtered", "episodes"],
)
def test_in_a_single_update_they_get_no_pass_at_all(settings, tmp_path, monkeypatch, changes):
    changes = changes | ONE_UPDATE
    unskipped = record_run(config_of(settings, tmp_path / "off", algorithm__skip_zero_advantage=False, **changes))
    passes = count_scoring_passes(monkeypatch)
    assert_only_skips(record_run(config_of(settings, tmp_path / "on", **changes)), unskipped)
    assert not passes


def test_a_single_update_on_stale_samples_needs_no_pass_for_the_old_policy(settings, tmp_path, monkeypatch):
    changes = ONE_UPDATE | {"rollout__max_staleness": 2, "train__steps": 4, "algorithm__skip_zero_advantage": False}
    passes = count_scoring_passes(monkeypatch)
    run = record_run(config_of(settings, tmp_path / "without", **changes))
    assert not passes and any(row["rollout/staleness"] for row in run["metrics"])
    monkeypatch.setattr("mpt.training.rl.trainer.reads_old_logprobs", lambda _: True)
    assert_same_run(run, record_run(config_of(settings, tmp_path / "with", **changes)), may_be_zero=True)
    assert passes


def test_the_optimizer_steps_when_every_group_is_skipped(settings, tmp_path):
    states = []
    for skips in (True, False):
        trainer = GRPOTrainer(
            config_of(settings, tmp_path, flat_after_first_step, algorithm__skip_zero_advantage=skips)
        )
        shares = [trainer.train_step()["perf/skipped_share"] for _ in range(2)]
        assert shares[0] == 0 and (shares[1] > 0.8) == skips
        (learner,) = trainer.learners
        kinds = ("weight", "exp_avg", "exp_avg_sq")
        states.append([shard.data.clone() for kind in kinds for shard in learner.optimizer.shards(kind)])
        assert learner.optimizer.counters.updates == 8
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm__kl_coef": 0.1},
        {"algorithm__loss_args": {"entropy_coef": 0.01}},
        {"algorithm__loss": f"{__name__}:likelihood_loss"},
    ],
    ids=["KL", "entropy", "own loss"],
)
def test_nothing_is_skipped_if_another_term_may_have_a_gradient(settings, tmp_path, changes):
    assert GRPOTrainer(config_of(settings, tmp_path, **changes)).train_step()["perf/skipped_share"] == 0


@pytest.mark.slow
def test_a_mixture_on_eight_ranks_equals_one_process_that_skips_nothing(tmp_path):
    settings = ppo_settings(tmp_path, "qwen3_moe") | {"train.steps": 1}
    plain = {"algorithm__skip_zero_advantage": False}
    unskipped = record_run(config_of(settings, tmp_path / "off", **plain))
    config = config_of(settings, tmp_path / "on", parallel__tp=2, parallel__pp=2, parallel__ep=2)
    assert_only_skips(run_ranks(8, record_on_ranks, config)[0], unskipped)


@pytest.mark.slow
def test_the_samplers_entropy_stands_in_on_eight_ranks(settings, tmp_path):
    changes = ONE_UPDATE | {"train__steps": 1}
    unskipped = record_run(config_of(settings, tmp_path / "off", algorithm__skip_zero_advantage=False, **changes))
    config = config_of(settings, tmp_path / "on", parallel__tp=2, parallel__pp=2, **changes)
    assert_only_skips(run_ranks(8, record_on_ranks, config)[0], unskipped)
