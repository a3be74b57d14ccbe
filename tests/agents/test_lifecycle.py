"""How episodes start, end and are saved when something around them goes wrong."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future

import numpy as np
import pytest

from mpt import Actor, GRPOTrainer, Tokenizer, UsageError
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.rollout import RolloutConfig, SamplingConfig, build_rollout
from mpt.rollout.answer import PromptTooLong
from mpt.rollout.episode import SharedByEpisodes
from mpt.rollout.player import Player
from mpt.rollout.runner import EpisodeRunner, GroupRequest
from mpt.threads import new_event_loop
from tests.agents.scripted import Script
from tests.data.templates import tokenizer_of
from tests.data.test_chats import tool
from tests.data.tiny import tiny_tokenizer, user
from tests.tiny import ppo_settings, save_model
from tests.training.test_grpo import grpo_config

SAID = []


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    path = save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=600)
    backend = build_rollout(RolloutConfig(), Actor.from_pretrained(path), Tokenizer.load(path))
    yield backend
    backend.shutdown()


def runner_of(backend, function, max_running=None):
    SAID.clear()
    channel = backend.channel(4)
    shared = SharedByEpisodes(ChatRenderer(backend.tokenizer, None, {}), 600, SAID.append)
    return EpisodeRunner(channel, Player(function, shared, channel, backend.background, 60, max_running), True)


def request(samples=1, budget=4):
    prompt = Prompt("a", np.array([1, 2], np.int32), {"answer": 1})
    return GroupRequest(0, prompt, SamplingConfig(budget, n_samples_per_prompt=samples, ignore_eos=True), 0)


def test_only_so_many_episodes_run_at_once_and_the_samples_stay_the_same(backend):
    running, counts = set(), []

    async def counted(episode):
        running.add(episode)
        counts.append(len(running))
        await episode.generate()
        running.remove(episode)

    limited = runner_of(backend, counted, max_running=2).run([request(5)])
    assert max(counts) == 2
    free = runner_of(backend, counted).run([request(5)])
    assert [each.completion_ids.tolist() for each in limited] == [each.completion_ids.tolist() for each in free]


def test_a_checkpoint_restarts_episodes_that_failed_or_ended_unseen(backend):
    fates, may_end, has_ended = iter(["done", "fails", "late"]), threading.Event(), threading.Event()

    async def function(episode):
        fate = next(fates)
        await episode.generate(max_new_tokens=2)
        assert fate != "fails"
        if fate == "late":
            await asyncio.to_thread(may_end.wait)
            asyncio.get_running_loop().call_soon(has_ended.set)

    runner = runner_of(backend, function)

    def until_two_have_ended():
        runner.start([request(3)])
        while len(runner._groups[0].unfinished) > 1:
            runner.advance()
            assert not list(runner.finished_groups())

    runner.channel.drive(until_two_have_ended)
    may_end.set()
    has_ended.wait()
    assert [len(each["tokens"]) for each in runner.progress()[0]] == [2, 0, 0]
    assert [each["finish_reason"] for each in runner.progress()[0]] == ["stop", None, None]


def test_an_error_of_the_engine_stops_the_run_whatever_the_agent_catches(backend):
    async def catches_all(episode):
        with contextlib.suppress(Exception):
            await episode.generate()

    runner = runner_of(backend, catches_all)
    failed = Future()
    failed.set_exception(UsageError("No server answers."))
    runner.channel.start = lambda turn: failed
    with pytest.raises(UsageError, match="No server answers"):
        runner.run([request()])


def test_an_abandoned_turn_leaves_the_engine_and_cuts_nothing(backend):
    async def impatient(episode):
        turn = asyncio.ensure_future(episode.generate())
        while backend.engine.is_idle:
            await asyncio.sleep(0)
        turn.cancel()
        await asyncio.gather(turn, return_exceptions=True)
        await episode.generate(max_new_tokens=2)
        return {"is_idle": backend.engine.is_idle}

    (sample,) = runner_of(backend, impatient).run([request(budget=590)])
    assert (sample.columns, sample.finish_reason) == ({"is_idle": True}, "stop")


def test_an_error_after_the_budget_is_no_failure(backend):
    async def parses(episode):
        raise ValueError(await episode.generate())

    (sample,) = runner_of(backend, parses).run([request()])
    assert (sample.finish_reason, len(sample.completion_ids)) == ("length", 4)


def test_mistakes_are_named_once(backend):
    runner_of(backend, lambda episode: {"answer": 2}).run([request(3)])
    no_turn, shadow = SAID
    assert "without a turn" in no_turn and "'answer'" in shadow


def test_calls_that_hang_in_threads_starve_no_later_one():
    release = threading.Event()

    async def run():
        hung = [asyncio.ensure_future(asyncio.to_thread(release.wait)) for _ in range(50)]
        await asyncio.sleep(0)
        is_daemon = await asyncio.wait_for(asyncio.to_thread(lambda: threading.current_thread().daemon), 30)
        release.set()
        await asyncio.gather(*hung)
        return is_daemon

    with contextlib.closing(new_event_loop()) as loop:
        assert loop.run_until_complete(run())


def test_requests_that_cannot_work_are_refused():
    with pytest.raises(UsageError, match="does not show tools"):
        Script(tiny_tokenizer(), ["a"]).chat([user("Go.")], [tool("tide", "port")])
    with pytest.raises(PromptTooLong):
        Script(tokenizer_of("qwen2_5"), ["a"], positions=3).chat([user("Go.")])


async def rewards_at_its_end(episode):
    for _ in range(episode.columns["turns"]):
        await episode.generate(max_new_tokens=2)
    episode.reward(1)


def test_an_episode_that_is_cut_before_its_reward_scores_zero(tmp_path):
    keys = {"rollout__function": f"{__name__}:rewards_at_its_end", "rollout__ignore_eos": True, "rollout__stop_ids": []}
    keys |= {"reward__function": None, "rollout__prompts_per_step": 2, "rollout__max_new_tokens": 4}
    rows = [{"prompt": "a", "turns": turns} for turns in (1, 9)]
    trainer = GRPOTrainer(grpo_config(ppo_settings(tmp_path), **keys), prompts=rows)
    metrics = trainer.collect().metrics
    trainer.close()
    assert (metrics["reward/mean"], metrics["reward/excluded"]) == (0.5, 0)
