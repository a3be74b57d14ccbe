"""PPO's behaviour as users see it, and the faults that other trainers have had."""

import math
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from mpt import PPOTrainer, UsageError, load_config
from mpt.algorithms import ppo_loss
from mpt.models.scoring import forward_scores, make_microbatches
from mpt.rollout import RolloutBatch, RolloutEngine
from mpt.training.rl.evaluation import pass_at
from tests.ranks import run_ranks
from tests.tiny import EOS, PROMPTS, VOCAB, ppo_config, read_rows, save_model, vowel_share
from tests.training.recording import assert_gradients_close, assert_same_run, record_run
from tests.training.test_layouts import record_on_ranks


class ScriptedEngine(RolloutEngine):
    """Answers of set lengths after a start that differs from row to row, with a masked span and no log-probs."""

    name = "scripted"

    def __init__(self, *_, lengths=(1, 2, 9, 30), masked=slice(3, 6)):
        self.lengths, self.masked, self.synced = lengths, masked, []

    def sync_weights(self, step):
        self.synced.append(step)

    def generate(self, request, sampling):
        rows, starts = [], []
        for prompt, seed in zip(request.prompts, request.seeds, strict=True):
            rng = np.random.default_rng(seed)
            for index in range(sampling.n_samples_per_prompt):
                rows.append(torch.tensor([*prompt, *rng.integers(0, 101, self.lengths[index % len(self.lengths)])]))
                starts.append(len(prompt))
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        loss_mask = torch.ones_like(ids)
        for mask, start in zip(loss_mask, starts, strict=True):
            mask[start:][self.masked] = 0
        return RolloutBatch(ids.clamp(min=0), (ids >= 0).long(), torch.tensor(starts), loss_mask=loss_mask)


SCRIPTED = {
    "rollout.engine": f"{__name__}:ScriptedEngine",
    "rollout.samples_per_prompt": 4,
    "rollout.max_new_tokens": 30,
}


@pytest.mark.parametrize("changes", [{"temperature": 0.5}, {"temperature": 1.5}, {"top_k": 3}, {"top_p": 0.4}], ids=str)
def test_sampler_policy_and_reference_agree_before_the_first_update(fresh, changes):
    (row,) = PPOTrainer(ppo_config(fresh | {"rollout": changes})).train()
    assert abs(row["kl/ref"]) < 1e-4
    assert row["kl/sampler"] < 1e-9
    assert row["actor/clip_fraction"] == 0


def test_dropout_in_the_models_config_stays_off(fresh, tmp_path):
    path = save_model(tmp_path / "model", "gpt2", resid_pdrop=0.5, embd_pdrop=0.5, attn_pdrop=0.5)
    (row,) = PPOTrainer(ppo_config(fresh, model__path=path, critic__path=None)).train()
    assert row["kl/sampler"] < 1e-9


@pytest.mark.hub
@pytest.mark.slow
def test_bf16_rounding_clips_almost_nothing_on_a_real_model(tmp_path):
    changes = {"train.precision": "bf16", "reward.model": None, "reward.model_label": None, "data.eval": None}
    changes |= {"algorithm.kl_coef": 0, "rollout.prompts_per_step": 24}
    trainer = PPOTrainer(load_config("sentiment", changes), reward_fn=vowel_share)
    # The ratio of a later update at weights that have not moved. A backward pass takes minutes on a CPU without bf16.
    samples = trainer.collect().samples
    trained = forward_scores(trainer.actor.model, make_microbatches(samples, 2048, trainer.layout))[:, 0]
    ratios = np.exp(trained - np.concatenate([sample.sampler_logprobs for sample in samples]))
    assert ratios.std() > 0 and np.mean(abs(ratios - 1) > 0.2) < 0.01


def test_samples_differ_within_a_group_and_between_steps(settings):
    trainer = PPOTrainer(ppo_config(settings, rollout__stop_ids=[], rollout__ignore_eos=True), prompts=["same"])
    completions = [tuple(sample.completion_ids) for _ in range(2) for sample in trainer.collect().samples]
    assert len(set(completions)) == len(completions) == 30


def test_training_sees_the_sampled_ids_with_their_closing_eos_and_no_forced_one(fresh):
    config = ppo_config(fresh, rollout__stop_ids=[], rollout__samples_per_prompt=40, rollout__temperature=3.0)
    samples = PPOTrainer(config).collect().samples
    assert {sample.finish_reason for sample in samples} == {"stop", "length"}
    for sample in samples:
        assert (sample.completion_ids[-1] == EOS) == (sample.finish_reason == "stop")
        assert sample.loss_mask.all()
        assert len(sample.advantages) == len(sample.old_logprobs) == len(sample.completion_ids)
    assert any(len(sample.completion_ids) == 1 for sample in samples)


def test_every_return_is_the_score_without_discount_or_kl(fresh):
    engine = ScriptedEngine(lengths=(1, 3, 5, 30))
    config = ppo_config(fresh | SCRIPTED, algorithm__kl_coef=0, algorithm__advantage_args={"lam": 1})
    trainer = PPOTrainer(config, engine=engine)
    for sample in trainer.collect().samples:
        np.testing.assert_allclose(sample.returns, sample.score * sample.loss_mask, atol=1e-5)
    assert trainer.reference is None
    assert engine.synced == [0]


def test_a_users_engine_with_masked_spans_gives_one_gradient_on_any_split(settings, tmp_path):
    config = ppo_config(settings | SCRIPTED, train__steps=1, train__microbatch_tokens=4096)
    expected = record_run(config)
    longest = expected["rollouts"][0][3]
    assert longest["loss_mask"] == [1] * 3 + [0] * 3 + [1] * 24
    assert longest["finish_reason"] == "length"
    ids = torch.tensor(longest["prompt_ids"] + longest["completion_ids"])
    logits = transformers.AutoModelForCausalLM.from_pretrained(config.model.path)(ids[None]).logits[0, -31:-1]
    logprobs = (logits / 0.8).log_softmax(1)[range(30), ids[-30:]] * torch.tensor(longest["loss_mask"])
    torch.testing.assert_close(torch.tensor(longest["logprobs"]), logprobs, atol=2e-5, rtol=0)

    config = ppo_config(settings | SCRIPTED, train__steps=1, parallel__pp=2, output=tmp_path / "split")
    assert_same_run(run_ranks(4, record_on_ranks, config)[0], expected)


def whole_sample_loss(batch, entropy_coef):
    assert batch.logprobs.shape == batch.mask.shape == batch.ref_logprobs.shape
    assert torch.equal(batch.lengths[:, 0], batch.mask.sum(1).float())
    assert not batch.advantages[~batch.mask].any()
    loss, metrics = ppo_loss(batch, entropy_coef=entropy_coef)
    return loss, metrics | {"samples": len(batch.mask) / batch.sample_count}


def centred_scores(batch, factor):
    total, count = batch.sum_over_ranks(torch.tensor([batch.scores.sum(), len(batch.scores)]))
    return factor * (batch.scores - total / count)[:, None] * batch.mask, batch.rewards


def test_a_users_loss_gets_whole_samples_and_can_equal_the_built_in(settings, tmp_path):
    expected = record_run(ppo_config(settings | SCRIPTED, train__steps=1))
    loss = f"{Path(__file__)}:whole_sample_loss"
    actual = record_run(ppo_config(settings | SCRIPTED, train__steps=1, algorithm__loss=loss, output=tmp_path / "own"))
    assert actual["metrics"][0]["actor/samples"] == pytest.approx(1)
    for update, wanted in zip(actual["updates"]["actor"], expected["updates"]["actor"], strict=True):
        assert_gradients_close(update["gradients"], wanted["gradients"])


def test_a_users_advantage(fresh):
    own = {"advantage": f"{__name__}:centred_scores", "advantage_args": {"factor": 2}, "whiten_advantages": False}
    samples = PPOTrainer(ppo_config(fresh | {"algorithm": own})).collect().samples
    mean = np.mean([sample.score for sample in samples])
    for sample in samples:
        np.testing.assert_allclose(sample.advantages, 2 * (sample.score - mean), atol=1e-5)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda count: 1 / 0, ZeroDivisionError, "division"),
        (lambda count: [math.nan] * count, UsageError, "nan"),
        (lambda count: [math.inf] * count, UsageError, "inf"),
        (lambda count: [0.0], UsageError, "15"),
    ],
)
def test_a_failing_reward_stops_the_run_before_any_update(fresh, result, error, message):
    trainer = PPOTrainer(ppo_config(fresh), reward_fn=lambda completions, **_: result(len(completions)))
    with pytest.raises(error, match=message):
        trainer.train()
    assert [learner.optimizer.counters.updates for learner in trainer.learners] == [0, 0]


def test_none_excludes_a_sample_and_is_never_a_score_of_zero(fresh):
    def every_other(completions, **_):
        signal.alarm(0)
        return [None if index % 2 else 5.0 for index in range(len(completions))]

    run = record_run(ppo_config(fresh, reward__function=None), reward_fn=every_other)
    assert (run["metrics"][0]["reward/mean"], run["metrics"][0]["reward/excluded"]) == (5.0, 7)
    assert sum(map(len, run["updates"]["actor"][0]["microbatches"])) == 8
    assert [row["reward"] for row in run["rollouts"][0]][:2] == [5.0, None]


def test_a_step_with_no_reward_at_all_makes_no_update(fresh):
    trainer = PPOTrainer(ppo_config(fresh, reward__function=None), reward_fn=lambda prompts, **_: [None] * len(prompts))
    (row,) = trainer.train()
    assert (row["reward/mean"], row["actor/loss"], row["reward/excluded"]) == (None, None, 15)


def test_a_sharded_reward_model_reads_text_through_its_own_tokenizer(fresh, tmp_path):
    path = save_model(tmp_path / "reward", "gpt2", 5, labels=1, vocab=[VOCAB[0], *reversed(VOCAB[1:])])
    run = record_run(ppo_config(fresh, reward__model=path, reward__model_weight=2.0))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    for row in run["rollouts"][0]:
        score = model(**tokenizer(row["prompt"] + row["completion"], return_tensors="pt")).logits.item()
        assert row["reward"] == pytest.approx(2 * score + vowel_share([row["completion"]])[0], abs=1e-4)


def test_the_kl_coefficient_adapts_and_the_rate_follows_its_schedule(settings):
    schedule = {"optim": {"warmup_steps": 2, "schedule": "linear", "decay_steps": 4, "min_lr_ratio": 0.2}}
    adaptive = {"algorithm": {"kl_target": 0.1, "kl_horizon": 30, "epochs": 1}, "critic.lr": 2e-3, "train.steps": 5}
    rows = PPOTrainer(ppo_config(settings | schedule | adaptive)).train()
    assert [row["kl/coef"] for row in rows] == pytest.approx([0.05 * 1.1**step for step in range(5)])
    assert [row["actor/lr"] for row in rows] == pytest.approx([5e-4, 1e-3, 1e-3, 6e-4, 2e-4])
    assert [row["critic/lr"] for row in rows] == pytest.approx([2 * row["actor/lr"] for row in rows])


def test_a_one_step_run_changes_the_exported_weights(fresh):
    PPOTrainer(ppo_config(fresh)).train()
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(p) for p in (fresh["model.path"], fresh["output"] + "/hf")
    )
    assert all(not torch.equal(a, b) for a, b in zip(before.parameters(), after.parameters(), strict=True))


@pytest.mark.parametrize(
    "changes", [{}, {"critic.on_actor": True}, {"train.precision": "bf16"}, {"train.precision": "fp16"}], ids=str
)
def test_it_learns_from_python_with_chat_prompts(settings, changes):
    def count_dogs(prompts, completions, letter, **_):
        assert prompts[0][0]["role"] == "user"
        return [each[0]["content"].count(wanted) for each, wanted in zip(completions, letter, strict=True)]

    rows = [{"prompt": [{"role": "user", "content": text}], "letter": "d"} for text in PROMPTS]
    quick = {"rollout": {"stop_ids": [], "samples_per_prompt": 8}, "optim.lr": 1e-2, "train.microbatch_tokens": 999}
    plain = {"reward.function": None, "critic.path": None, "reference.path": None, "algorithm.kl_coef": 0.001}
    trainer = PPOTrainer(ppo_config(settings | quick | plain | changes), prompts=rows, reward_fn=count_dogs)
    rewards = [trainer.learn(trainer.collect())["reward/mean"] for _ in range(12)]
    assert rewards[0] < 0.5
    assert rewards[-1] > 4


def test_evaluation_reports_each_set_from_step_0_with_its_own_sampling(settings):
    def shortness(completion_ids, **_):
        return [-len(ids) for ids in completion_ids]

    evaluation = {
        "every": 2,
        "samples_per_prompt": 3,
        "max_new_tokens": 4,
        "pass_reward": 0.3,
        "metric": "eval/b/pass@2",
    }
    config = ppo_config(settings | {"eval": evaluation}, train__steps=3)
    rows = PPOTrainer(config, eval_prompts={"a": PROMPTS[:2], "b": PROMPTS}, metric_fn=shortness).train()
    logged = read_rows(Path(config.output, "eval.jsonl"))
    assert [row["step"] for row in logged] == [0, 2, 3]
    assert ["eval/a/reward" in row for row in rows] == [False, True, True]
    assert read_rows(Path(config.output, "metrics.jsonl")) == rows
    first = logged[0]
    assert 0 < first["eval/b/pass@1"] < first["eval/b/pass@2"] <= first["eval/b/pass@3"] <= 1
    assert first["eval/b/length"] == -first["eval/b/metric/shortness"] <= 4


def test_pass_at_k():
    assert [pass_at(k, [True, False, False, False]) for k in (1, 2, 4)] == [0.25, 0.5, 1.0]
    assert pass_at(2, [False] * 3) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout.max_new_tokens": 80}, r"prompts.jsonl.*3: the prompt has 18 tokens"),
        ({"algorithm.loss_args": {"clap": 1}}, "clap.*It takes clip"),
        ({"algorithm.loss": "pop"}, "algorithm.loss=pop is not ppo"),
        ({"reward.function": None}, "Set reward.function"),
        ({"parallel.tp": 2}, "torchrun"),
        ({"eval.metric": "eval/reward"}, "needs data.eval"),
        ({"rollout.engine": "vllm"}, "Unknown rollout engine"),
    ],
)
def test_mistakes_are_found_before_step_1(settings, changes, message):
    with pytest.raises(UsageError, match=message):
        PPOTrainer(ppo_config(settings | changes))


def test_a_critic_with_another_vocabulary_is_refused(settings, tmp_path):
    path = save_model(tmp_path / "other", vocab=VOCAB[::-1])
    with pytest.raises(UsageError, match=r"critic\.path=.* another vocabulary"):
        PPOTrainer(ppo_config(settings, critic__path=path))
