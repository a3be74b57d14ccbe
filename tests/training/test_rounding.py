"""Rounding never decides an update, and small real signals still do."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from mpt import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer, load_config
from mpt.algorithms.losses import gspo_loss
from mpt.training import roles
from mpt.training.rl import trainer as rl_trainer
from tests import other_packages
from tests.interop import extensions
from tests.ranks import run_ranks
from tests.supervised.runs import watch_gradients
from tests.tiny import PROMPTS, save_model, vowel_share

JOBS = {"ppo": (PPOConfig, PPOTrainer), "grpo": (GRPOConfig, GRPOTrainer)}
SMALL = {"rollout.prompts_per_step": 4, "rollout.samples_per_prompt": 4, "rollout.max_new_tokens": 8}
SEVERAL_UPDATES = {"algorithm.minibatches": 2, "algorithm.epochs": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def make_trainer(model, job, changes, reward=vowel_share):
    """A trainer with the job's default algorithm, in bf16."""
    schema, trainer = JOBS[job]
    config = load_config(None, {"model.path": model, "train.precision": "bf16"} | SMALL | changes, schema)
    return trainer(config, prompts=PROMPTS, reward_fn=reward)


@pytest.fixture
def build(model):
    return functools.partial(make_trainer, model)


def repeating(*rewards):
    return lambda completions, **_: [rewards[index % len(rewards)] for index in range(len(completions))]


def master_weights(trainer):
    return torch.cat([shard.data.flatten().cpu() for shard in trainer.learners[0].optimizer.shards("weight")])


def own_gspo(batch):
    return gspo_loss(batch)


def test_gspo_in_bf16_clips_nothing_and_has_the_unclipped_gradient(build):
    clipped = build("grpo", {"algorithm.loss": "gspo"})
    unclipped = build("grpo", {"algorithm.loss": "gspo", "algorithm.loss_args": {"clip": 1, "clip_high": 9}})
    gradients = [watch_gradients(trainer) for trainer in (clipped, unclipped)]
    row = clipped.train_step()
    unclipped.train_step()
    assert row["kl/sampler"] > 0
    assert row["actor/clip_fraction"] == 0
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("job", "changes"),
    [
        ("grpo", {"algorithm.loss": "gspo"}),
        ("ppo", {"algorithm.loss": "gspo", "train.precision": "fp16", "train.recompute": True}),
        ("grpo", {"algorithm.loss": "gspo", "rollout.max_staleness": 1, "lora.rank": 2}),
        ("ppo", {"algorithm.loss_args.clip": 1e-4, "critic.on_actor": True}),
        ("grpo", {"algorithm.loss_args.clip_high": 1e-4}),
        ("grpo", {"algorithm.loss_args.clip": 1e-7, "train.precision": "fp32"}),
        ("grpo", {"algorithm.loss": f"{Path(__file__)}:own_gspo"}),
    ],
    ids=str,
)
def test_weights_that_stand_still_are_never_clipped(build, job, changes):
    trainer = build(job, SEVERAL_UPDATES | {"optim.lr": 0, "train.microbatch_tokens": 40} | changes)
    for _ in range(2):
        row = trainer.train_step()
        assert row["actor/clip_fraction"] == 0


def test_a_real_change_is_still_clipped(build):
    row = build("grpo", SEVERAL_UPDATES | {"algorithm.loss": "gspo", "optim.lr": 1e-3}).train_step()
    assert 0.5 < row["actor/clip_fraction"] <= 0.75  # Three of the four updates follow a change.


def steps_in_fp8(engine, model):
    extensions.load_engine(engine)
    changes = SEVERAL_UPDATES | {"train.fp8": True, "optim.lr": 0, "train.microbatch_tokens": 64}
    rows = [make_trainer(model, "grpo", changes | {"algorithm.loss": loss}).train_step() for loss in ("ppo", "gspo")]
    # Groups without advantage get a pass of their own.
    flat = make_trainer(model, "grpo", changes | {"algorithm.kl_coef": 0})
    experience = flat.collect()
    for sample in experience.samples:
        sample.advantages = 0 * sample.advantages
    rows.append(flat.learn(experience))
    assert rows[-1]["perf/skipped_share"] == 1
    return rows


def test_fp8_rounding_moves_no_ratio(tmp_path):
    engine = other_packages.install(*extensions.ENGINE_PACKAGES)
    for row in run_ranks(1, steps_in_fp8, engine, save_model(tmp_path, intermediate_size=64))[0]:
        assert row["kl/sampler"] > 1e-4
        assert row["kl/old"] < 1e-12
        assert row["actor/clip_fraction"] == 0


@pytest.mark.parametrize(
    ("job", "changes"),
    [
        ("ppo", {}),
        ("grpo", SEVERAL_UPDATES),
        ("grpo", {"algorithm.loss": "gspo"}),
        ("grpo", SEVERAL_UPDATES | {"algorithm.loss": "gspo", "train.precision": "fp32"}),
    ],
    ids=str,
)
def test_steps_that_need_no_further_pass_make_none(build, monkeypatch, job, changes):
    trainer, scored = build(job, changes), []
    forward_scores = roles.forward_scores
    monkeypatch.setattr(rl_trainer, "with_exact_old_logprobs", lambda batch, actor, *_: scored.append(actor) or batch)
    monkeypatch.setattr(roles, "forward_scores", lambda *each: scored.append(each[0]) or forward_scores(*each))
    trainer.train_step()
    assert trainer.actor.model not in scored


def test_experience_from_an_earlier_step_keeps_its_old_policy(build):
    trainer = build("grpo", {"optim.lr": 1e-2})
    experience = trainer.collect()
    assert trainer.learn(experience)["actor/clip_fraction"] == 0
    assert trainer.learn(experience)["actor/clip_fraction"] > 0.2


KL_IN_REWARD = {"algorithm.kl_in": "reward", "algorithm.kl_coef": 0.05}
ALMOST_EQUAL = (0.1 + 0.2, 0.3, float(np.nextafter(np.float32(0.3), np.float32(1))))
ALMOST_ZERO = (0.1 + 0.2 - 0.3, 0.0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("job", "changes", "rewards"),
    [
        ("ppo", {}, [0.0]),
        ("ppo", {"lora.rank": 2, "train.offload": True}, [0.0]),
        ("ppo", {"critic.on_actor": True, "algorithm.kl_in": "loss"}, [0.0]),
        ("ppo", {"algorithm.reward_scale": "running"}, ALMOST_ZERO),
        ("grpo", {"algorithm.reward_scale": "running"}, ALMOST_EQUAL),
        ("grpo", {"algorithm.kl_coef": 0.04} | SEVERAL_UPDATES, [1.0]),
        ("grpo", KL_IN_REWARD, [1000 * each for each in ALMOST_EQUAL]),
        ("grpo", KL_IN_REWARD | {"algorithm.advantage": "rloo"}, ALMOST_EQUAL),
        ("grpo", KL_IN_REWARD | {"algorithm.advantage": "reinforce_pp"}, ALMOST_EQUAL),
    ],
    ids=str,
)
def test_equal_rewards_leave_the_actor_as_it_was(build, job, changes, rewards, precision):
    trainer = build(job, changes | {"train.precision": precision}, repeating(*rewards))
    start = master_weights(trainer)
    assert [trainer.train_step()["actor/grad_norm"] for _ in range(2)] == [0, 0]
    assert torch.equal(master_weights(trainer), start)


def test_the_references_weights_settle_it_however_large_the_rounding(build, tmp_path, monkeypatch):
    monkeypatch.setattr("mpt.training.rl.estimation.LOGPROB_ROUNDING", {"bf16": 0})
    settings = {"output": tmp_path / "run", "reference.path": save_model(tmp_path / "copy")}
    for steps in (1, 2):
        (row,) = build("ppo", settings | {"train.steps": steps}, repeating(0.0)).train()
        assert row["kl/ref"] != 0
        assert row["actor/grad_norm"] == 0


@pytest.mark.parametrize("kl_in", ["reward", "loss"])
@pytest.mark.parametrize(("lr", "kl_is_real"), [(1e-6, False), (1e-2, True)])
def test_after_an_update_only_a_real_kl_trains(build, kl_in, lr, kl_is_real):
    def only_in_step_1(completions, **_):
        return vowel_share(completions) if trainer.step == 0 else [0.0] * len(completions)

    trainer = build("grpo", {"algorithm.kl_in": kl_in, "algorithm.kl_coef": 0.05, "optim.lr": lr}, only_in_step_1)
    assert trainer.train_step()["actor/grad_norm"] > 0
    assert (trainer.train_step()["actor/grad_norm"] > 0) == kl_is_real


@pytest.mark.parametrize(
    ("job", "changes", "offset"),
    [
        ("ppo", {}, 0),
        ("grpo", KL_IN_REWARD, 1),
        ("grpo", KL_IN_REWARD | {"algorithm.advantage": "reinforce_pp", "algorithm.reward_scale": "running"}, 1),
    ],
    ids=str,
)
def test_rewards_of_1e_4_train_as_large_ones_do(build, job, changes, offset):
    gradients = []
    for size in (1e-4, 1):
        trainer = build(job, changes, repeating(offset, offset + size))
        found = watch_gradients(trainer)
        trainer.train_step()
        gradients.append(torch.cat([gradient.flatten() for gradient in found[0].values()]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.999
    assert gradients[0].norm() > 0.2 * gradients[1].norm()
