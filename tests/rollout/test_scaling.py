"""The host's work per sample must not grow with the number of samples in a step."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from mpt import Actor, Layout, Tokenizer
from mpt.config.parallel import ParallelConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.parallel.axis import Axis
from mpt.rollout import RolloutBatch, RolloutConfig, RolloutRequest, build_rollout
from mpt.rollout.stream import RolloutStream
from tests.ranks import run_ranks
from tests.tiny import save_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


async def two_turns(episode):
    await episode.generate(max_new_tokens=2)
    await episode.generate()


def make_stream(path, layout, **keys):
    config, tokenizer = RolloutConfig(samples_per_prompt=2, max_new_tokens=4, **keys), Tokenizer.load(path)
    engine = build_rollout(config, Actor.from_pretrained(path, layout), tokenizer)

    def prompt_at(position):
        return Prompt("", np.array([1 + position % 90, 1 + position // 90, 5], np.int32), {})

    return RolloutStream(config, engine, layout, ChatRenderer(tokenizer), prompt_at, 0, 64)


def lines_per_prompt(path, prompts, **keys):
    """Counts the lines of Python that the rollouts and the scheduler run, on both threads."""
    stream, lines = make_stream(path, Layout(), prompts_per_step=prompts, max_batch=4, speculation="off", **keys), []
    # The model's share is the same for each sample, and only takes time.
    stream.engine.engine.decoder.decode = lambda rows, steps, *_: np.full((steps, 3, len(rows)), 7.0)

    def trace(frame, event, _):
        lines.append(event)
        return trace if frame.f_globals["__name__"].startswith(("mpt.rollout", "mpt.generation")) else None

    previous = sys.gettrace(), threading.gettrace()
    sys.settrace(trace)
    threading.settrace(trace)
    try:
        assert len(stream.take(0)) == 2 * prompts
    finally:
        sys.settrace(previous[0])
        threading.settrace(previous[1])
        stream.engine.shutdown()
    return lines.count("line") / prompts


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("function", [None, f"{__name__}:two_turns"], ids=["one turn", "two turns"])
def test_work_per_sample_stays_flat(path, monkeypatch, function, staleness):
    monkeypatch.setattr("mpt.generation.prefill.Unread.prefill", lambda *_: None)
    few, many = (lines_per_prompt(path, prompts, function=function, max_staleness=staleness) for prompts in (20, 200))
    assert many < 1.1 * few


def take_without_padding_or_messages(path):
    def refuse(*_):
        raise AssertionError("The default path padded or broadcast its samples.")

    stream = make_stream(path, Layout.create(ParallelConfig(tp=2)), prompts_per_step=3)
    broadcast = Axis.broadcast_object
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RolloutRequest, "__post_init__", refuse)
        patch.setattr(RolloutBatch, "__post_init__", refuse)
        patch.setattr(
            Axis, "broadcast_object", lambda axis, item: broadcast(axis, item) if axis.size == 1 else refuse()
        )
        return [sample.completion_ids.tolist() for sample in stream.take(0)]


def test_every_rank_gets_the_default_samples_unpadded_and_unsent(path):
    expected = [sample.completion_ids.tolist() for sample in make_stream(path, Layout(), prompts_per_step=3).take(0)]
    assert run_ranks(2, take_without_padding_or_messages, path) == [expected, expected]


def test_tasks_that_are_waiting_at_exit_are_cancelled_quietly():
    program = """
import asyncio, gc
from mpt.rollout.background import BackgroundLoop

async def wait():
    try:
        await asyncio.Future()
    except asyncio.CancelledError:
        print("cancelled")

loop = BackgroundLoop()
loop.spawn(wait())
loop.ping().result(10)
gc.collect()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("cancelled\n", "")
