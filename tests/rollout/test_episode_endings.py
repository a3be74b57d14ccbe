"""However an episode function ends, the step ends too."""

import asyncio
import sys

import pytest

from mpt import Layout
from mpt.errors import UsageError
from tests.rollout.test_scaling import make_stream
from tests.tiny import save_model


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


def take(path, function, staleness):
    keys = {"prompts_per_step": 2, "max_staleness": staleness, "ignore_eos": True, "timeout": 10}
    stream = make_stream(path, Layout(), function=f"{__name__}:{function.__name__}", **keys)
    try:
        return [(sample.completion_ids.tolist(), sample.finish_reason) for sample in stream.take(0)]
    finally:
        stream.engine.shutdown()


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_budget_spent_in_a_task_group_cuts_the_episode(path, staleness):
    samples = take(path, spends_its_budget_in_a_task_group, staleness)
    assert samples == take(path, spends_its_budget, staleness)
    assert [(len(ids), reason) for ids, reason in samples] == [(4, "length")] * 4


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize(
    ("function", "cause"), [(exits, "SystemExit"), (exits_in_a_task, "SystemExit"), (is_cancelled, "CancelledError")]
)
def test_an_exit_or_a_cancellation_is_an_error_that_names_it(path, function, cause, staleness):
    with pytest.raises(UsageError, match=f"rollout.function ended with a {cause}"):
        take(path, function, staleness)
