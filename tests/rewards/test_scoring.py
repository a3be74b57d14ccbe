"""Retries, episodes and the advice about slow rewards, without worker processes."""

import asyncio
import collections
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mpt.config.reward import RewardConfig
from mpt.errors import UsageError
from mpt.reporting.notices import SlowRewardNotice
from mpt.rewards.function import Place
from tests.rollout.test_rewards import group, rewards, score, score_with


def as_async(function):
    async def reward(completions, log_metric):
        return function(completions, log_metric)

    return reward


def as_awaitable(function):
    return lambda completions, log_metric: as_async(function)(completions, log_metric)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("mpt.rewards.pending.FIRST_PAUSE_SECONDS", 0)


@pytest.mark.parametrize("wrap", [lambda function: function, as_async, as_awaitable])
def test_a_retry_starts_afresh_and_the_last_error_stops_the_run(wrap):
    attempts = []

    def flaky(completions, log_metric):
        attempts.append(completions.pop())
        log_metric("attempt", len(attempts))
        if len(attempts) < 3:
            raise ConnectionError(f"attempt {len(attempts)}")
        return [1, 2]

    scores = score(wrap(flaky), retries=2)
    assert (scores.total, scores.metrics, scores.retries, attempts) == ([1, 2], {"attempt": [3]}, 2, ["no"] * 3)
    attempts.clear()
    with pytest.raises(ConnectionError, match="attempt 2"):
        score(wrap(flaky), retries=1)
    calls = []
    with pytest.raises(UsageError, match="1 scores for 2"):
        score(wrap(lambda *_: calls.append(1) or [0]), retries=2)
    assert calls == [1]


def test_only_the_sample_that_failed_is_tried_again():
    calls = collections.Counter()

    def compute_score(solution_str):
        calls[solution_str] += 1
        assert calls != {"yes": 1, "no": 1}
        return len(solution_str)

    assert (score(compute_score, retries=1).total, calls) == ([3, 2], {"yes": 1, "no": 2})


def test_an_async_call_that_times_out_is_cancelled_and_tried_again():
    events = []

    async def hangs_once():
        try:
            await asyncio.sleep(0 if events else 60)
        finally:
            events.append("ended")
        return [1, 2]

    assert (score(hangs_once, timeout=0.2, retries=1).total, events) == ([1, 2], ["ended"] * 2)


def test_groups_are_split_only_on_a_promise():
    def plain(completions):
        return [len(completions)] * len(completions)

    async def later(completions):
        return plain(completions)

    assert score_with(rewards(plain, later), group(), group()).terms == {"plain": [4] * 4, "later": [2] * 4}
    assert score_with(rewards(plain, later, per_sample=True), group()).terms == {"plain": [2, 2], "later": [1, 1]}


def test_the_order_in_which_calls_end_changes_nothing():
    def scores(is_reversed):
        ended = [asyncio.Event() for _ in range(3)]

        async def reward(number, log_metric, log_extra):
            turn = 2 - number[0] if is_reversed else number[0]
            if turn:
                await ended[turn - 1].wait()
            log_metric("number", number[0])
            log_extra("ab"[number[0] % 2], number)
            ended[turn].set()
            return number

        return score_with(rewards(reward), *(group(number=number) for number in range(3)))

    forward, backward = scores(False), scores(True)
    assert forward == backward and list(forward.extras) == list(backward.extras)
    assert forward.extras == {"a": [0, 0, None, None, 2, 2], "b": [None, None, 1, 1, None, None]}


def test_failed_episodes_are_not_scored_and_episodes_add_terms():
    seen = []

    def episode(completions, log_extra):
        seen.append(completions)
        log_extra("text", completions)
        return [1] * len(completions)

    async def later(completions):
        seen.append(completions)
        return [10] * len(completions)

    yes, no = group()
    failed = replace(yes, has_failed=True, episode_rewards={"lost": 5.0})
    groups = (
        [failed, replace(no, episode_rewards={"episode": 0.5})],
        [failed, failed],
        [replace(yes, episode_rewards={"Maze": 2.0, "episode": None}), failed],
    )
    scores = score_with(rewards(episode, later), *groups)
    assert sorted(seen) == [["no"], ["no", "yes"], ["yes"]]
    assert scores.total == [None, 11.5, None, None, 13, None]
    assert scores.extras == {"text": [None, "no", None, None, "yes", None]}
    assert scores.terms_of(0) == {"episode": None, "later": None}
    assert scores.terms_of(1) == {"episode": 1, "later": 10, "episode_2": 0.5}
    assert score_with(rewards(), *groups).total == [None, 0.5, None, None, 2, None]


def test_a_column_of_episodes_may_be_missing_from_a_group_but_not_from_all():
    async def reward(calls):
        return calls

    functions = rewards(reward)
    functions.episodes_add_columns = True
    assert score_with(functions, group(), group(calls=2)).total == [None, None, 2, 2]
    with pytest.raises(UsageError, match="needs the argument 'calls'"):
        score_with(functions, group(), group(call=2))


def test_functions_get_the_live_environments():
    completions = [replace(each, environment=SimpleNamespace(lock=threading.Lock())) for each in group()]

    def compare(found):
        return [each is completion.environment for each, completion in zip(found, completions, strict=True)]

    async def alone(environments):
        return [any(environments[0] is each.environment for each in completions)]

    functions = rewards(lambda environments: compare(environments), alone, workers=1, per_sample=True)
    functions.has_environments = True
    assert score_with(functions, completions).total == [2, 2]
    functions = rewards(lambda **others: compare(others["environments"]))
    functions.has_environments = True
    assert score_with(functions, completions).total == [1, 1]
    assert score(lambda **others: ["environments" in others] * 2).total == [0, 0]


@pytest.mark.parametrize(
    ("keys", "place", "advice"),
    [
        ({}, Place.MAIN_THREAD, "Set reward.workers"),
        ({"workers": 2}, Place.WORKER, "Raise reward.workers above 2. If each"),
        ({}, Place.EVENT_LOOP, "reward.per_sample=true"),
        ({"per_sample": True}, Place.EVENT_LOOP, None),
    ],
)
def test_slow_rewards_are_named_once_with_the_key_that_helps(keys, place, advice):
    said = []
    notice = SlowRewardNotice(RewardConfig(**keys), SimpleNamespace(say=said.append))
    for step, (generation, waited) in enumerate([(0.1, 0.5), (60, 6.5), (0.4, 6.5), (0.4, 6.5)], 1):
        notice.observe(step, generation, {place: waited})
    assert [("step 3 waited 6.5 s" in line, advice in line) for line in said] == ([(True, True)] if advice else [])
