"""However an episode function ends, the step ends too."""

import asyncio
import contextlib
import sys
import threading

import pytest

from mpt import Layout
from mpt.errors import UsageError
from tests.rollout.test_scaling import make_stream
from tests.tiny import save_model

RELEASED = threading.Event()


async def spends_its_budget(episode):
    while True:
        await episode.generate(max_new_tokens=2)


async def spends_its_budget_in_a_task_group(episode):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(spends_its_budget(episode))


async def exits(episode):
    await episode.generate(max_new_tokens=2)
    sys.exit(0)


async def exits_in_a_task(episode):
    await asyncio.create_task(exits(episode))


async def is_cancelled(episode):
    raise asyncio.CancelledError


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def take_samples(path, function, staleness, timeout=10):
    keys = {"prompts_per_step": 2, "max_staleness": staleness, "ignore_eos": True, "timeout": timeout}
    stream = make_stream(path, Layout(), function=f"{__name__}:{function.__name__}", **keys)
    RELEASED.clear()
    try:
        return stream.take(0)
    finally:
        RELEASED.set()
        stream.close()


def take(*arguments):
    return [(sample.completion_ids.tolist(), sample.finish_reason) for sample in take_samples(*arguments)]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_budget_spent_in_a_task_group_cuts_the_episode(path, staleness):
    samples = take(path, spends_its_budget_in_a_task_group, staleness)
    assert samples == take(path, spends_its_budget, staleness)
    assert [(len(ids), reason) for ids, reason in samples] == [(4, "length")] * 4


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize(
    ("function", "cause"), [(exits, "SystemExit"), (exits_in_a_task, "SystemExit"), (is_cancelled, "CancelledError")]
)
def test_an_exit_or_a_cancellation_is_a_failure_that_names_it(path, function, cause, staleness):
    for sample in take_samples(path, function, staleness):
        assert f"The episode ended with a {cause}" in sample.episode.failure
        assert (len(sample.completion_ids), sample.finish_reason) == (0, "error")


def exits_in_its_thread(episode):
    sys.exit(0)


def exhausts_an_iterator(episode):
    next(iter(()))


def hangs_in_its_thread(episode):
    RELEASED.wait()


async def hangs(episode):
    await episode.generate(max_new_tokens=2)
    await asyncio.Event().wait()


async def ignores_its_cancellation(episode):
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(999)
    await episode.generate()


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        (exits_in_its_thread, "sys.exit(0)"),
        (exhausts_an_iterator, "next(iter(()))"),
        (hangs_in_its_thread, "RELEASED.wait()"),
        (hangs, "await asyncio.Event().wait()"),
        (ignores_its_cancellation, "await asyncio.sleep(999)"),
    ],
)
def test_a_failure_shows_the_users_line(path, function, shown):
    samples = take_samples(path, function, 0, timeout=1 if "wait" in shown else 60)
    assert all(shown in sample.episode.failure and not len(sample.loss_mask) for sample in samples)


async def blocks_the_loop(episode):
    RELEASED.wait()


def test_an_async_function_that_blocks_all_episodes_is_shown(path):
    with pytest.raises(UsageError, match=r"(?s)blocked all episodes.*RELEASED.wait\(\)"):
        take_samples(path, blocks_the_loop, 0, timeout=1)


async def keeps_notes(episode):
    while True:
        await episode.generate(max_new_tokens=2)
        episode.reward(1.5)
        episode.results["turns"] = episode.results.get("turns", 0) + 1


def test_an_episode_keeps_its_results_and_rewards_when_the_budget_ends_it(path):
    for sample in take_samples(path, keeps_notes, 0):
        assert (sample.columns, sample.episode.rewards) == ({"turns": 2}, {"episode": 3})
        assert sample.turn_rewards.tolist() == [0, 1.5, 0, 1.5]
