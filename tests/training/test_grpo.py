"""GRPO and its variants, against TRL's own trainer."""

import datasets
import pytest
import torch
import transformers

from mpt import GRPOConfig, GRPOTrainer, PPOTrainer, UsageError, load_config
from tests.ranks import run_ranks
from tests.tiny import PROMPTS, WIDE_VOCAB, ppo_config, ppo_settings, save_model, vowel_share
from tests.training.recording import assert_gradients_close, assert_same_run, record_run
from tests.training.test_layouts import record_on_ranks
from tests.training.test_ppo_oracle import by_transformers_names


def grpo_config(settings, **changes):
    ppo_only = ("critic.", "algorithm.", "reference.")
    settings = {key: value for key, value in settings.items() if not key.startswith(ppo_only)}
    return load_config(None, settings | {key.replace("__", "."): value for key, value in changes.items()}, GRPOConfig)


def trl_updates(config, rows, folder, options, rewards=vowel_share):
    """TRL scores these same samples, forms their advantages, and takes two updates on them."""
    trl = pytest.importorskip("trl")
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.path)
    arguments = trl.GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=len(rows),
        num_generations=config.rollout.samples_per_prompt,
        num_iterations=2,
        temperature=config.rollout.temperature,
        beta=config.algorithm.kl_coef,
        **{"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": "none"} | options,
    )
    trainer = trl.GRPOTrainer(
        model,
        rewards,
        arguments,
        datasets.Dataset.from_dict({"prompt": PROMPTS}),
        rollout_func=lambda *_: {
            name: [row[name] for row in rows] for name in ("prompt_ids", "completion_ids", "logprobs")
        },
    )
    trainer.ref_model.load_state_dict(
        transformers.AutoModelForCausalLM.from_pretrained(config.reference.path).state_dict()
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.eos_token_ids = [*trainer.eos_token_ids, *config.rollout.stop_ids]
    batch = (
        trainer._generate_and_score_completions([{"prompt": row["prompt"]} for row in rows]) if model.train() else None
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.optim.lr, eps=config.optim.eps, weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := trainer.compute_loss(model, batch)).backward()
        yield loss.item(), {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        optimizer.step()


def assert_same_updates(run, expected, config):
    for update, (loss, gradients) in zip(run["updates"]["actor"], expected, strict=True):
        assert update["metrics"]["actor/loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6)
        assert_gradients_close(by_transformers_names(update["gradients"], config.model.path), gradients)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_args": {"mean_of_samples": True}}, {"loss_type": "grpo"}),
        (
            {"loss_args": {"clip_high": 0.28}, "advantage_args": {"scale": False}},
            {"epsilon_high": 0.28, "scale_rewards": "none"},
        ),
        (
            {"loss": "gspo", "loss_args": {"clip": 0.1, "clip_high": 0.15}},
            {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.1, "epsilon_high": 0.15},
        ),
        (
            {"loss": "gspo"},
            {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 3e-4, "epsilon_high": 4e-4},
        ),
        ({"loss": "cispo", "loss_args": {"max_ratio": 1.1}}, {"loss_type": "cispo", "epsilon_high": 1.1}),
        ({"loss": "sapo", "loss_args": {"entropy_coef": 0.1}}, {"loss_type": "sapo", "entropy_coef": 0.1}),
        (
            {"loss": "dr_grpo", "advantage_args": {"scale": False}},
            {"loss_type": "dr_grpo", "scale_rewards": "none", "max_completion_length": 9},
        ),
    ],
    ids=["token mean", "sample mean", "clip-higher", "gspo", "gspo at its default clip", "cispo", "sapo", "dr_grpo"],
)
def test_losses_and_gradients_equal_trls(settings, tmp_path, ours, theirs):
    optim = {"lr": 3e-3, "weight_decay": 0, "clip_norm": None}
    algorithm, reference = {"epochs": 2, "kl_coef": 0.04} | ours, settings["reference.path"]
    config = grpo_config(settings, train__steps=1, optim=optim, algorithm=algorithm, reference__path=reference)
    run = record_run(config)
    # SAPO clips nothing, but its ratios too must have left 1.
    moved = "kl/old" if config.algorithm.loss == "sapo" else "actor/clip_fraction"
    assert run["updates"]["actor"][1]["metrics"][moved] > 1e-3
    assert_same_updates(run, trl_updates(config, run["rollouts"][0], tmp_path / "trl", theirs), config)


def test_a_step_without_a_scoring_pass_still_has_its_time(settings):
    assert "time/forward" in GRPOTrainer(grpo_config(settings, rollout__max_new_tokens=2)).train_step()


def scaled_length(completion_ids, **_):
    """A term of another scale, which some samples lack."""
    return [None if sum(ids) % 5 == 0 else 100.0 * len(ids) for ids in completion_ids]


@pytest.mark.filterwarnings("ignore")
def test_normalising_each_reward_equals_trls(settings, tmp_path):
    optim = {"lr": 3e-3, "weight_decay": 0, "clip_norm": None}
    changes = {"algorithm": {"epochs": 2, "kl_coef": 0.04, "advantage": "gdpo"}, "optim": optim, "train__steps": 1}
    functions = {"tests.tiny:vowel_share": 1, f"{__name__}:scaled_length": 0.3}
    config = grpo_config(settings, reward__function=functions, reference__path=settings["reference.path"], **changes)
    run = record_run(config)
    (rows,) = run["rollouts"]
    assert any(row["rewards"]["scaled_length"] is None for row in rows)

    options = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1, 0.3]}
    assert_same_updates(run, trl_updates(config, rows, tmp_path / "trl", options, [vowel_share, scaled_length]), config)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("mean_of_samples", "loss_type"), [(False, "dapo"), (True, "grpo")])
def test_masking_cut_samples_equals_trls(settings, tmp_path, mean_of_samples, loss_type):
    optim = {"lr": 3e-3, "weight_decay": 0, "clip_norm": None}
    algorithm = {"epochs": 2, "kl_coef": 0.04, "loss_args": {"mean_of_samples": mean_of_samples}}
    algorithm["mask_cut_samples"] = True
    reference = settings["reference.path"]
    config = grpo_config(settings, train__steps=1, optim=optim, algorithm=algorithm, reference__path=reference)
    run = record_run(config)
    assert 0.1 < run["metrics"][0]["rollout/cut_share"] < 0.9
    assert not any("loss_mask" in row for row in run["rollouts"][0])
    options = {"mask_truncated_completions": True, "loss_type": loss_type}
    assert_same_updates(run, trl_updates(config, run["rollouts"][0], tmp_path / "trl", options), config)


def is_long(completion_ids, **_):
    return [float(len(ids) > 3) for ids in completion_ids]


def test_dapo_replaces_uninformative_groups_alike_on_any_layout(tmp_path):
    settings = ppo_settings(tmp_path, vocab=WIDE_VOCAB)
    dapo = {"dynamic_sampling": 5, "length_buffer": 4, "length_penalty": 0.5, "minibatches": 2}
    changes = {"algorithm": dapo, "reward__function": f"{__name__}:is_long", "rollout__samples_per_prompt": 2}
    expected = record_run(grpo_config(settings, **changes))
    assert expected["metrics"][0]["rollout/batches"] > 1
    assert len(expected["rollouts"][0]) == 10 * expected["metrics"][0]["rollout/batches"]
    config = grpo_config(settings, output=tmp_path / "sharded", parallel__tp=2, **changes)
    assert_same_run(run_ranks(4, record_on_ranks, config)[0], expected)

    samples = GRPOTrainer(grpo_config(settings, **changes)).collect().samples
    lengths = [len(sample.completion_ids) for sample in samples]
    assert [(first > 3) != (second > 3) for first, second in zip(lengths[::2], lengths[1::2], strict=True)] == [
        True
    ] * 5
    assert [sample.score for sample in samples] == [(n > 3) - 0.5 * max(0, n - 5) / 4 for n in lengths]


def test_an_excluded_sample_is_left_out_of_its_groups_baseline(settings):
    config = grpo_config(settings, reward__function=None, algorithm__advantage="rloo")
    samples = (
        GRPOTrainer(config, reward_fn=lambda prompts, **_: [1.0, None, 4.0] * (len(prompts) // 3)).collect().samples
    )
    assert [sample.advantages[0] for sample in samples] == [-3, 3] * 5


def test_another_jobs_checkpoint_or_output_is_refused_by_name(settings, tmp_path):
    GRPOTrainer(grpo_config(settings, train__steps=1)).train()
    checkpoint = f"{settings['output']}/checkpoints/checkpoint_1"
    with pytest.raises(UsageError, match="another kind of job"):
        PPOTrainer(ppo_config(settings, output=tmp_path / "ppo", train__init_from=checkpoint)).train()
    PPOTrainer(ppo_config(settings, output=tmp_path / "ppo")).train()
    with pytest.raises(UsageError, match="another kind of run"):
        GRPOTrainer(grpo_config(settings, output=tmp_path / "ppo")).train()


def test_a_retrained_reward_model_is_no_resume(settings, tmp_path):
    settings |= {"reward.model": save_model(tmp_path / "reward", labels=1, max_position_embeddings=12)}
    (row,) = GRPOTrainer(grpo_config(settings, train__steps=1)).train()
    assert 0 < row["reward/logged/model_cut_share"] < 1
    save_model(tmp_path / "reward", seed=1, labels=1)
    with pytest.raises(UsageError, match=r"reward\.model has changed"):
        GRPOTrainer(grpo_config(settings)).train()
