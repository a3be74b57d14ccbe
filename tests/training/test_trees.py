"""Gradients on branching samples equal those of their root-to-leaf paths in transformers, in fp64."""

import numpy as np
import peft
import pytest
import torch
import transformers

from mpt import Layout, PPOConfig
from mpt.config.algorithm import AlgorithmConfig
from mpt.data.sample import Sample
from mpt.parallel.axis import Axis
from mpt.training.rl.estimation import Estimator
from tests.ranks import rank_device, run_ranks
from tests.tiny import WIDE_VOCAB, make_model, ppo_config, ppo_settings
from tests.training.recording import TRAINERS, assemble, assert_gradients_close
from tests.training.test_grpo import grpo_config
from tests.training.test_ppo_oracle import by_transformers_names
from tests.training.trees import GivenSamples, context_of, random_trees

GAMMA, LAM, KL_COEF = 0.9, 0.8, 0.05
CLIP, SCALE = 1.0, 2.0


def make_config(job, settings, **changes):
    """One update, from a reference unlike the actor."""
    changes |= {"algorithm.epochs": 1, "algorithm.minibatches": 1, "algorithm.kl_coef": KL_COEF}
    changes |= {"optim.clip_norm": None, "reference.path": settings["reference.path"]}
    if job == "grpo":
        return grpo_config(settings, **changes)
    changes |= {"algorithm.advantage_args": {"gamma": GAMMA, "lam": LAM}}
    changes |= {"algorithm.reward_clip": CLIP, "algorithm.reward_scale": SCALE}
    return ppo_config({key: value for key, value in settings.items() if key != "algorithm.loss_args"}, **changes)


def trainer_on(config, samples, layout=None):
    trainer = TRAINERS[type(config)](config, layout=layout)
    if trainer.source:
        trainer.source.close()
        trainer.source = GivenSamples(samples, trainer.layout.dp, trainer.source.curriculum)
    return trainer


def gradients_of_a_step(config, samples, layout=None):
    trainer, found = trainer_on(config, samples, layout), {}

    def watch(learner):
        finish = learner.optimizer.finish_gradients

        def finish_and_record():
            norm = finish()
            found[learner.name] = assemble(learner.optimizer.shards("gradient"), trainer.layout.world)
            return norm

        learner.optimizer.finish_gradients = finish_and_record

    for learner in trainer.learners:
        watch(learner)
    trainer.learn(trainer.collect())
    return {name: each for share in trainer.layout.job.gather_objects(found) for name, each in share.items()}


def load(path, auto=transformers.AutoModelForCausalLM):
    return auto.from_pretrained(path, dtype=torch.float64, attn_implementation="eager").eval()


def along_paths(sample, outputs_of):
    """An output for each trained token, from a separate pass over the first path to a leaf that has the token."""
    start, count = len(sample.prompt_ids), len(sample.completion_ids)
    parents = (np.arange(count) + start - 1 if sample.parents is None else sample.parents) - start
    found = {}
    for leaf in sorted(set(range(count)) - set(parents.tolist())):
        path = [*context_of(sample, leaf), int(sample.completion_ids[leaf])]
        outputs, token, depth = outputs_of(torch.tensor([path])), leaf, len(path) - 1
        while token >= 0:
            if sample.loss_mask[token]:
                found.setdefault(token, outputs[depth - 1])
            token, depth = parents[token], depth - 1
    return torch.stack([found[token] for token in sorted(found)]) if found else torch.zeros(0, dtype=torch.float64)


def logprobs_of(model, samples, temperature):
    def of_path(ids):
        return (model(ids).logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    return [along_paths(sample, of_path) for sample in samples]


def plain_grpo_loss(samples, logprobs, reference):
    losses = []
    for sample, own, theirs in zip(samples, logprobs, reference, strict=True):
        scores = [each.score for each in samples if each.group == sample.group]
        advantage = (sample.score - np.mean(scores)) / (np.std(scores, ddof=1) + 1e-4)
        kl = (theirs - own).exp() - (theirs - own) - 1
        losses.append((own - own.detach()).exp() * (KL_COEF * kl - advantage))
    return torch.cat(losses).mean()


def plain_ppo_loss(samples, logprobs, reference, values):
    """The actor's plus the critic's. GAE runs through a sample's trained tokens in the order of time."""
    advantages = []
    for sample, own, theirs, own_values in zip(samples, logprobs, reference, values, strict=True):
        rewards = -KL_COEF * (own - theirs).detach()
        by_turn = np.zeros(len(own)) if sample.turn_rewards is None else sample.turn_rewards[sample.loss_mask]
        rewards += torch.from_numpy(by_turn) / SCALE
        rewards[-1:] += (np.clip(sample.score, -CLIP, CLIP) - by_turn.sum()) / SCALE
        running, next_value, backwards = 0, 0, []
        for reward, value in zip(rewards.tolist()[::-1], own_values.tolist()[::-1], strict=True):
            running = reward + GAMMA * next_value - value + GAMMA * LAM * running
            next_value = value
            backwards.append(running)
        advantages += backwards[::-1]
    advantages, values = torch.tensor(advantages, dtype=torch.float64), torch.cat(values)
    whitened = (advantages - advantages.mean()) / advantages.std(correction=0)
    return -(whitened * torch.cat(logprobs)).mean() + (values - values.detach() - advantages).square().mean() / 2


def plain_gradients(config, samples):
    models, temperature = {"actor": load(config.model.path)}, config.rollout.temperature
    if config.lora.path:
        models["actor"] = peft.PeftModel.from_pretrained(models["actor"], config.lora.path, is_trainable=True).double()
    logprobs = logprobs_of(models["actor"], samples, temperature)
    with torch.no_grad():
        reference = logprobs_of(load(config.reference.path), samples, temperature)
    if isinstance(config, PPOConfig):
        critic = models["critic"] = load(config.critic.path, transformers.AutoModelForSequenceClassification)
        values = [along_paths(each, lambda ids: critic.score(critic.base_model(ids)[0])[0, :, 0]) for each in samples]
        plain_ppo_loss(samples, logprobs, reference, values).backward()
    else:
        plain_grpo_loss(samples, logprobs, reference).backward()
    return {
        role: {
            name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }
        for role, model in models.items()
    }


def assert_equal_to_plain(found, expected, config):
    assert found.keys() == expected.keys()
    for role, gradients in found.items():
        assert_gradients_close(by_transformers_names(gradients, config.model.path), expected[role])


@pytest.mark.parametrize(
    ("job", "family", "changes"),
    [
        ("ppo", "gpt2", {}),
        ("grpo", "bloom", {"train.microbatch_tokens": 512}),
        ("grpo", "mistral", {"train.recompute": True}),
    ],
    ids=["learned positions", "ALiBi", "a window"],
)
def test_a_tree_trains_as_its_paths_do(tmp_path, job, family, changes):
    config = make_config(job, ppo_settings(tmp_path, family), **changes)
    samples = random_trees(len(family), vocabulary=101)
    assert_equal_to_plain(gradients_of_a_step(config, samples), plain_gradients(config, samples), config)


def gradients_on_ranks(configs, samples):
    return [gradients_of_a_step(each, samples, Layout.create(each.parallel, rank_device())) for each in configs]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "parallel"), [(2, {}), (4, {"tp": 2, "pp": 2})], ids=["DP 2", "TP 2 x PP 2"])
def test_a_tree_trains_as_its_paths_do_on_any_layout(tmp_path, ranks, parallel):
    settings = ppo_settings(tmp_path, vocab=WIDE_VOCAB) | {"parallel": parallel}
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, target_modules="all-linear")
    peft.get_peft_model(make_model(vocab_size=len(WIDE_VOCAB)), adapter).save_pretrained(tmp_path / "adapter")
    tuning = {"lora.path": str(tmp_path / "adapter"), "train.recompute": True}
    configs = [make_config("ppo", settings), make_config("grpo", settings, **tuning)]
    samples = random_trees(ranks, vocabulary=len(WIDE_VOCAB))
    for config, found in zip(configs, run_ranks(ranks, gradients_on_ranks, configs, samples)[0], strict=True):
        assert_equal_to_plain(found, plain_gradients(config, samples), config)


def test_a_step_in_which_no_token_is_trained_makes_no_update(settings):
    samples = [sample for sample in random_trees(0) if not sample.loss_mask.any()]
    for kept in (samples, [sample for sample in samples if not len(sample.loss_mask)]):
        trainer = trainer_on(make_config("ppo", settings), kept)
        metrics = trainer.learn(trainer.collect())
        assert metrics["actor/loss"] is metrics["critic/loss"] is metrics["kl/ref"] is None


@pytest.mark.parametrize("advantage", ["grpo", "rloo"])
def test_turn_rewards_leave_equal_scores_without_advantages(advantage):
    samples = random_trees(2)
    for sample in samples:
        sample.score = 0.0
    config = AlgorithmConfig(advantage=advantage, whiten_advantages=False)
    Estimator(config, Axis(), "fp32").estimate(samples, False, False, False)
    assert not any(sample.advantages.any() for sample in samples)


def test_a_turn_reward_counts_only_for_the_tokens_up_to_it():
    # The third token is not trained, so its reward joins the rest of the score.
    mask, by_turn = np.array([1, 1, 0, 1, 1, 0], bool), np.array([0, 2, 1, 4, 0, 0], np.float32)
    sample = Sample(np.zeros(1, int), np.zeros(6, int), mask, 0, score=15.0, turn_rewards=by_turn)
    config = AlgorithmConfig(advantage="reinforce_pp", reward_scale=2.0)
    Estimator(config, Axis(), "fp32").estimate([sample], False, False, False)
    assert sample.returns.tolist() == [7.5, 7.5, 0, 6.5, 4.5, 0]


def test_trees_train_in_bf16(settings):
    samples = random_trees(1, vocabulary=101)
    exact, rounded = (
        gradients_of_a_step(make_config("grpo", settings, **{"train.precision": precision}), samples)["actor"]
        for precision in ("fp32", "bf16")
    )
    errors = torch.cat([(rounded[name] - exact[name]).flatten() for name in exact])
    assert errors.norm() < 0.05 * torch.cat([each.flatten() for each in exact.values()]).norm()
