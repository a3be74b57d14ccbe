"""The rollout interface, and partial and multi-turn rollouts on the training shards."""

import asyncio
import queue
import random

import numpy as np
import pytest
import torch

from mpt import Actor, PPOTrainer, Tokenizer, UsageError
from mpt.generation import Engine
from mpt.recipes.calculator import run as calculator
from mpt.rollout import (
    PartialRolloutManager,
    RolloutBatch,
    RolloutConfig,
    RolloutRequest,
    SamplingConfig,
    build_rollout,
)
from mpt.rollout.backlog import Backlog, deliveries
from mpt_kernels.packed import can_pack
from tests.ranks import run_ranks
from tests.tiny import EOS, ppo_config, ppo_settings, save_model
from tests.training.recording import assert_same_run, record_run, results_only
from tests.training.test_layouts import record_on_ranks


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=160)


@pytest.fixture
def engine(path):
    engine = build_rollout(RolloutConfig(engine="hybrid_engine"), Actor.from_pretrained(path), Tokenizer.load(path))
    yield engine
    engine.shutdown()


def test_the_hybrid_engine_returns_adjacent_right_padded_samples(engine):
    request = RolloutRequest(torch.tensor([[0, 0, 5], [6, 7, 8]]), torch.tensor([[0, 0, 1], [1, 1, 1]]))
    sampling = SamplingConfig(max_new_tokens=6, n_samples_per_prompt=3, stop_ids=range(30))
    batch = engine.generate(request, sampling)
    assert (engine.name, batch.batch_size) == ("hybrid_engine", 6)
    assert batch.input_ids[:, :3].tolist() == [[0, 0, 5]] * 3 + [[6, 7, 8]] * 3
    assert batch.response_start_idx.tolist() == [3] * 6
    lengths = batch.attention_mask[:, 3:].sum(1)
    assert len(set(lengths.tolist())) > 1
    assert torch.equal(batch.attention_mask[:, 3:].bool(), torch.arange(batch.seq_len - 3) < lengths[:, None])
    assert torch.equal(batch.logprobs[:, 3:] < 0, batch.attention_mask[:, 3:].bool())
    assert not torch.equal(engine.generate(request, sampling).input_ids, batch.input_ids)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: RolloutRequest(torch.zeros(3), torch.zeros(3)), "must be 2-D"),
        (lambda: RolloutRequest(torch.zeros(2, 3), torch.zeros(2, 4)), "does not match"),
        (lambda: RolloutBatch(torch.zeros(3), torch.zeros(3), torch.zeros(3)), "must be 2-D"),
        (lambda: RolloutBatch(torch.zeros(2, 3), torch.zeros(2, 2), torch.zeros(2)), "does not match"),
        (lambda: RolloutBatch(torch.zeros(2, 3), torch.zeros(2, 3), torch.zeros(3)), "1-D of length 2"),
        (lambda: build_rollout(RolloutConfig(engine="other")), "Unknown rollout engine"),
        (lambda: build_rollout(RolloutConfig(engine="hybrid_engine")), "needs both"),
    ],
)
def test_mistakes_are_value_errors(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_whole_groups_take_exactly_their_chunks(engine):
    requests, replies = queue.Queue(), queue.Queue()
    manager = PartialRolloutManager(engine, requests, replies, new_tokens_per_chunk=16)
    for number in range(8):
        requests.put((f"q{number}", [number + 1] * 5, SamplingConfig(128, n_samples_per_prompt=10, ignore_eos=True)))
    while not manager.is_idle:
        manager.run_step()
    groups = dict(replies.get() for _ in range(8))
    assert replies.empty()
    assert {name: [len(each.completion_ids) for each in samples] for name, samples in groups.items()} == {
        f"q{number}": [128] * 10 for number in range(8)
    }
    assert manager.chunk_requests == 640


def test_chunks_change_no_sample_and_a_stop_string_may_span_them(engine):
    prompt, plain = np.array([3, 4, 5]), SamplingConfig(40, n_samples_per_prompt=4)
    text = engine.engine.tokenizer.ids_to_text(engine.engine.generate([prompt], plain, [7])[0].tokens[5:9])
    sampling = SamplingConfig(40, n_samples_per_prompt=4, stop=[text])
    expected = engine.engine.generate([prompt], sampling, [7])
    manager = PartialRolloutManager(engine, new_tokens_per_chunk=3)
    manager.request_queue.put((0, prompt, sampling, 7))
    while not manager.is_idle:
        manager.drive(manager.run_step)  # Each drive ends by dropping the cache.
    samples = manager.reply_queue.get().samples
    assert [(each.completion_ids.tolist(), each.finish_reason) for each in samples] == [
        (each.tokens, each.finish_reason) for each in expected
    ]
    assert len(samples[0].completion_ids) <= 9


def test_each_token_keeps_the_logprob_and_version_of_the_weights_that_sampled_it(engine, path):
    manager, model = PartialRolloutManager(engine, new_tokens_per_chunk=4), engine.engine.model
    manager.request_queue.put((0, [1, 2], SamplingConfig(40, ignore_eos=True)))
    manager.run_step()
    model.layers["0"].attention.qkv.weight.data.mul_(2)
    engine.sync_weights(1)
    while not manager.is_idle:
        manager.run_step()
    (sample,) = manager.reply_queue.get().samples
    ids = torch.tensor([[1, 2, *sample.completion_ids]])
    by_version = [
        each(ids)[0, 1:-1, :101].log_softmax(1)[range(40), ids[0, 2:]] for each in (Actor.from_pretrained(path), model)
    ]
    assert sample.versions.tolist() == sorted(sample.versions) and set(sample.versions) == {0, 1}
    expected = torch.stack(by_version)[sample.versions, range(40)]
    torch.testing.assert_close(torch.from_numpy(sample.sampler_logprobs), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("seed", range(10))
def test_no_group_misses_its_deadline_whatever_order_they_finish_in(seed):
    rng, size, staleness = random.Random(seed), 3, 2
    backlogs, deadlines, owners, running = [Backlog() for _ in range(1 + seed % 3)], [], [], []

    def finish_one():
        group = running.pop(-1 if rng.random() < 0.7 else rng.randrange(len(running)))
        owners[group].finish(group, [])

    for step in range(12):
        while len(deadlines) < (step + staleness + 1) * size:
            running.append(len(deadlines))
            deadlines.append(step + staleness)
            owners.append(rng.choice(backlogs))
            owners[-1].add(running[-1], deadlines[-1])
        while (given := deliveries([each.counts(step, staleness) for each in backlogs], size)) is None:
            finish_one()
        # The counts are read some time after they were taken.
        if running and rng.random() < 0.5:
            finish_one()
        chosen = [group for backlog, count in zip(backlogs, given, strict=True) for group in backlog.take(count)]
        assert len(chosen) == size
        assert all(deadlines[group] >= step for group in chosen)


def test_partial_rollouts_carry_over_resume_bit_for_bit_and_survive_a_change_of_layout(tmp_path):
    partial = {"rollout": {"max_staleness": 2, "new_tokens_per_chunk": 4, "max_new_tokens": 40}, "train.steps": 4}
    settings = ppo_settings(tmp_path) | partial | {"algorithm.epochs": 1, "train.microbatch_tokens": 999}
    expected = record_run(ppo_config(settings, output=tmp_path / "whole"))
    groups = [[row["group"] for row in rows[::3]] for rows in expected["rollouts"]]
    assert groups[0] != list(range(5))
    assert 0 < expected["metrics"][-1]["rollout/staleness"] <= 2
    assert expected["metrics"][-1]["kl/sampler"] > 1e-6

    parts = [record_run(ppo_config(settings, train__steps=steps)) for steps in (1, 3, 4)]
    assert results_only([row for part in parts for row in part["metrics"]]) == results_only(expected["metrics"])
    assert [rows for part in parts for rows in part["rollouts"]] == expected["rollouts"]

    later = run_ranks(4, record_on_ranks, ppo_config(settings, train__steps=7, parallel__pp=2))[0]
    groups += [[row["group"] for row in rows[::3]] for rows in later["rollouts"]]
    trained = [group for step in groups for group in step]
    assert len(trained) == len(set(trained)) == 35
    assert set(trained) >= set(range(25))


def test_stale_samples_are_clipped_against_the_current_policy_and_not_the_sampler(tmp_path):
    partial = {"rollout": {"max_staleness": 2, "new_tokens_per_chunk": 4, "max_new_tokens": 40}, "train.steps": 3}
    one_update = {"algorithm.epochs": 1, "algorithm.minibatches": 1, "train.microbatch_tokens": 999}
    rows = PPOTrainer(ppo_config(ppo_settings(tmp_path) | partial | one_update)).train()
    stalest = max(rows[1:], key=lambda row: row["rollout/staleness"])
    assert stalest["kl/old"] < 1e-9 < stalest["kl/sampler"]


async def two_turns(episode):
    await episode.generate(max_new_tokens=3)
    await asyncio.sleep(0.001 * (len(episode.prompt) % 3))
    episode.append("[tool]")
    return {"second": await episode.generate()}


def second_turn_length(second, **_):
    return [len(text) / 10 for text in second]


TWO_TURNS = {
    "rollout.function": f"{__name__}:two_turns",
    "reward.function": f"{__name__}:second_turn_length",
    "rollout.max_new_tokens": 16,
}


@pytest.mark.slow
def test_a_tools_tokens_are_read_but_not_trained_on_at_any_layout(tmp_path):
    settings = ppo_settings(tmp_path) | TWO_TURNS
    trainer = PPOTrainer(ppo_config(settings))
    for sample in trainer.collect().samples:
        assert trainer.loader.tokenizer.ids_to_text(sample.completion_ids[~sample.loss_mask]) == "[tool]"
        assert not sample.advantages[~sample.loss_mask].any()

    expected = record_run(ppo_config(settings))
    assert all(row["kl/sampler"] < 1e-9 for row in expected["metrics"])
    config = ppo_config(settings, output=tmp_path / "sharded", parallel__tp=2, parallel__pp=2)
    sharded = run_ranks(4, record_on_ranks, config)[0]
    assert all(row["kl/sampler"] < 1e-9 for row in sharded["metrics"])
    assert_same_run(sharded, expected)


def test_packed_weights_serve_one_rollout_and_agree_with_the_model(tmp_path):
    actor = Actor.from_pretrained(save_model(tmp_path, "gpt2", vocab_size=2500), dtype=torch.bfloat16)
    if not can_pack(actor.model.head_weight):
        pytest.skip("this CPU has no bf16")
    inner = Engine(actor.model)
    for factor in (1, 2):
        actor.model.layers["0"].mlp.up.weight.data.mul_(factor)
        (generation,) = inner.add([5, 6], SamplingConfig(20, ignore_eos=True), 0)
        inner.step()
        assert actor.model.head_weight in inner._packed and not hasattr(actor.model.head_weight, "packed")
        while not inner.is_idle:
            inner.step()
        ids = torch.tensor([[5, 6, *generation.tokens]])
        losses = actor.model(ids[:, :-1], labels=ids[:, 1:])[0, 1:]
        torch.testing.assert_close(torch.tensor(generation.logprobs), -losses, atol=0.05, rtol=0)


def run_episode(engine, function, sampling, timeout=600):
    manager = PartialRolloutManager(engine, function=function, tokenizer=engine.engine.tokenizer, timeout=timeout)
    return manager.finish([(0, [1, 2], sampling)])[0]


def test_appended_messages_follow_the_chat_template_and_the_budget_ends_an_endless_episode(engine):
    async def chatter(episode):
        while True:
            await episode.generate(max_new_tokens=1)
            episode.append_messages([{"role": "tool", "content": "42"}])

    sample = run_episode(engine, chatter, SamplingConfig(20, temperature=0))
    assert sample.completion_ids[0] != EOS
    assert engine.engine.tokenizer.ids_to_text(sample.completion_ids[1:9]) == "<eos>t:42<eos>a:"
    assert (len(sample.completion_ids), sample.finish_reason) == (20, "length")


def test_an_episode_that_fails_or_hangs_stops_the_run(engine):
    async def fails(episode):
        raise KeyError("no such tool")

    async def hangs(episode):
        await asyncio.sleep(60)

    with pytest.raises(KeyError, match="no such tool"):
        run_episode(engine, fails, SamplingConfig(4))
    with pytest.raises(UsageError, match=r"rollout\.timeout"):
        run_episode(engine, hangs, SamplingConfig(4), timeout=0.5)


def test_the_calculator_example():
    class Scripted:
        turns, appended = iter([" <calc>37 * 12</calc>", " <calc>x</calc>", " So it is 444\n"]), ""

        async def generate(self, stop):
            return next(self.turns)

        def append(self, text):
            self.appended += text

    episode = Scripted()
    assert asyncio.run(calculator(episode)) == {"calls": 2}
    assert episode.appended == " 444. error."


def test_an_episode_cannot_change_the_data_and_may_end_without_its_columns(tmp_path):
    def calls_made(calls, **_):
        return [float(each is None) for each in calls]

    rows = [{"prompt": [{"role": "user", "content": "hi"}], "notes": []}]
    settings = ppo_settings(tmp_path) | {"rollout.function": f"{__name__}:meddles", "reward.function": None}
    trainer = PPOTrainer(ppo_config(settings), prompts=rows, reward_fn=calls_made)
    assert [sample.score for sample in trainer.collect().samples] == [1] * 15
    assert (len(trainer.source.task.prompts[0].content), trainer.source.task.prompts[0].columns) == (1, {"notes": []})


async def meddles(episode):
    while True:
        episode.prompt.append({"role": "assistant", "content": await episode.generate()})
        episode.columns["notes"].append(1)


def test_a_cancelled_turn_does_not_answer_the_next(engine):
    async def impatient(episode):
        turn = asyncio.ensure_future(episode.generate())
        await asyncio.sleep(0.02)
        turn.cancel()
        await asyncio.gather(turn, return_exceptions=True)
        episode.append("[late]")
        await episode.generate(max_new_tokens=5)

    sample = run_episode(engine, impatient, SamplingConfig(150, ignore_eos=True))
    ids = torch.tensor([[1, 2, *sample.completion_ids]])
    logprobs = engine.engine.model(ids)[0, -6:-1, :101].log_softmax(1)[range(5), ids[0, -5:]]
    torch.testing.assert_close(torch.from_numpy(sample.sampler_logprobs[-5:]), logprobs, atol=2e-5, rtol=0)


def test_stale_episodes_with_dynamic_sampling_train_each_group_once_across_a_resume(tmp_path):
    changes = {"rollout.max_staleness": 1, "algorithm.dynamic_sampling": 1, "algorithm.epochs": 1}
    settings = ppo_settings(tmp_path) | TWO_TURNS | changes
    runs = [record_run(ppo_config(settings, train__steps=steps)) for steps in (2, 4)]
    groups = [row["group"] for run in runs for rows in run["rollouts"] for row in rows[::3]]
    assert len(groups) == len(set(groups))
    assert set(groups) >= set(range(15))
    assert all(row["rollout/staleness"] <= 1 for run in runs for row in run["metrics"])


def test_a_group_shares_its_prompt_again_after_new_weights(engine):
    inner, prompt = engine.engine, np.arange(1, 66)
    sampling = SamplingConfig(40, n_samples_per_prompt=4, ignore_eos=True)
    expected = [each.tokens for each in inner.generate([prompt], sampling, [3])]
    group = inner.add(prompt, sampling, 3)
    inner.step()
    inner.weights_changed(1)
    inner.step()
    assert inner.cache.capacity - len(inner.cache.free) == 4 + sum(len(each.pages) for each in group) <= 12
    while not inner.is_idle:
        inner.step()
    assert [each.tokens for each in group] == expected


async def fails_at_once(episode):
    raise KeyError("no such column")


def test_an_episode_that_fails_before_generating_hangs_no_other_rank(tmp_path):
    config = ppo_config(ppo_settings(tmp_path), rollout__function=f"{__name__}:fails_at_once", parallel__tp=2)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="no such column"):
        run_ranks(2, record_on_ranks, config, timeout=40)
