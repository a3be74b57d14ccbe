"""Groups without advantage get no backward pass, and nothing else changes."""

import pytest
import torch

from mpt import GRPOTrainer, Layout
from mpt.algorithms.losses import LOSSES
from tests.ranks import rank_device, run_ranks
from tests.tiny import ppo_settings, vowel_share
from tests.training.recording import assert_same_run, record_run
from tests.training.test_grpo import grpo_config


def flat_for_long_prompts(prompts, completions, **_):
    scores = vowel_share(completions)
    return [score if len(prompt) < 8 else 0.3 for prompt, score in zip(prompts, scores, strict=True)]


def flat_after_first_step(completions, trainer_state, **_):
    return [1.0] * len(completions) if trainer_state.global_step else vowel_share(completions)


def likelihood_loss(batch):
    return -batch.logprobs.sum() / batch.token_count, {}


def config_of(settings, output, reward=flat_for_long_prompts, **changes):
    changes |= {"algorithm__epochs": 2, "algorithm__minibatches": 2}
    return grpo_config(settings, output=str(output), reward__function=f"{__name__}:{reward.__name__}", **changes)


def record_on_ranks(config):
    return record_run(config, layout=Layout.create(config.parallel, rank_device()))


def assert_only_skips(run, unskipped):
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
