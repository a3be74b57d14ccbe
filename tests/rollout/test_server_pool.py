"""How the remote engine spreads its requests, ends its samples and waits for a busy server."""

import asyncio
import collections
import contextlib
import itertools
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from mpt import Actor, Layout, Tokenizer, UsageError
from mpt.parallel.axis import Axis
from mpt.rollout import RolloutBatch, RolloutConfig, RolloutRequest, SamplingConfig, build_rollout
from mpt.rollout.servers import ServerPool, preference_order
from mpt.rollout.turn import Chunk, Piece
from tests.generation.oracle import make_engine
from tests.generation.serving import TOKEN, serving_here
from tests.tiny import save_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("MPT_SERVER_TOKEN", TOKEN)


def request_of(count):
    return RolloutRequest.of([np.array([5, 6 + row]) for row in range(count)], 0, seeds=range(count))


def generate(config, request, sampling, actor=None, tokenizer=None):
    engine = build_rollout(config, actor, tokenizer)
    try:
        return engine.generate(request, sampling)
    finally:
        engine.shutdown()


def test_eight_replicas_load_four_servers_evenly(tiny, tmp_path):
    with contextlib.ExitStack() as stack:
        engines = [make_engine(tiny) for _ in range(4)]
        for engine in engines:
            engine.add = Mock(wraps=engine.add)
        servers = [stack.enter_context(serving_here(engine)) for engine in engines]
        config = RolloutConfig(engine="remote", servers=[each.url for each in servers], weights_dir=str(tmp_path))
        for rank in range(8):
            actor = Actor.from_pretrained(tiny, Layout(dp=Axis(8, rank)))
            generate(config, request_of(1), SamplingConfig(1, n_samples_per_prompt=3, ignore_eos=True), actor)
        assert [engine.add.call_count for engine in engines] == [6, 6, 6, 6]


def test_any_number_of_groups_is_spread_to_within_one():
    for replicas, servers in itertools.product(range(1, 13), range(1, 9)):
        axes = [Axis(replicas, rank) for rank in range(replicas)]
        orders = [preference_order(servers, axis) for axis in axes]
        assert all(sorted(order) == list(range(servers)) for order in orders)
        for groups in range(1, 50):
            loads = collections.Counter(
                order[turn % servers]
                for axis, order in zip(axes, orders, strict=True)
                for turn in range(len(axis.share(groups)))
            )
            assert max(loads.values()) - min(loads[server] for server in range(servers)) <= 1


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_samples_end_at_the_runs_end_tokens_and_not_at_the_servers(tiny, tmp_path, ignore_eos):
    actor, tokenizer, served = Actor.from_pretrained(tiny), Tokenizer.load(tiny), make_engine(tiny)
    tokenizer.end_ids.update(range(1, 12))
    served.eos_ids |= set(range(50, 101))
    request, sampling = request_of(4), SamplingConfig(12, n_samples_per_prompt=2, ignore_eos=ignore_eos)
    expected = generate(RolloutConfig(), request, sampling, actor, tokenizer)
    with serving_here(served) as server:
        config = RolloutConfig(engine="remote", servers=[server.url], weights_dir=str(tmp_path))
        actual = generate(config, request, sampling, actor, tokenizer)
    assert ("stop" in actual.finish_reasons) != ignore_eos
    assert actual.input_ids.equal(expected.input_ids)


@pytest.mark.parametrize(("end_ids", "reason"), [({0, 9}, "stop"), (9, "stop"), ({0}, "length"), (None, "length")])
def test_a_full_length_response_that_closes_with_any_end_token_has_stopped(end_ids, reason):
    batch = RolloutBatch(torch.tensor([[5, 6, 9]]), torch.ones(1, 3), torch.tensor([1]))
    assert batch.samples([0], 2, end_ids)[0].finish_reason == reason


def test_a_full_queue_delays_samples_without_using_up_retries(tiny):
    request, sampling = request_of(3), SamplingConfig(6, n_samples_per_prompt=2)
    expected = generate(RolloutConfig(), request, sampling, Actor.from_pretrained(tiny), Tokenizer.load(tiny))
    with serving_here(make_engine(tiny), max_sequences=2) as server:
        config = RolloutConfig(engine="remote", servers=[server.url], retries=0)
        assert generate(config, request, sampling).input_ids.equal(expected.input_ids)

        config = RolloutConfig(engine="remote", servers=[server.url], retries=0, timeout=1)
        with server.routes._sequences.holding(2), pytest.raises(UsageError, match=r"server\.max_sequences"):
            generate(config, request, sampling)


def test_an_error_shows_no_password(tiny):
    with serving_here(make_engine(tiny)) as server:
        config = RolloutConfig(engine="remote", servers=[server.url.replace("//", "//user:hunter2@")])
        with pytest.raises(UsageError, match="answered 400") as error:
            generate(config, request_of(1), SamplingConfig(4000))
    assert "hunter2" not in str(error.value)
    with pytest.raises(UsageError, match=r"unlike item 1\.$"):
        RolloutConfig(engine="remote", servers=["user:hunter2@127.0.0.1"])


def test_the_turns_of_an_episode_stay_with_the_server_that_has_its_tokens(monkeypatch):
    monkeypatch.setattr("mpt.rollout.servers.REMEMBERED_SAMPLES", 12)
    urls = [f"http://127.0.0.1:{port}" for port in (1, 2, 3)]
    pool, used = ServerPool(RolloutConfig(engine="remote", servers=urls), Axis()), collections.defaultdict(set)

    async def complete(server, chunk):
        used[chunk.key[0]].add(server.url)
        await asyncio.sleep(0)
        return Piece([1], [0.0], [0], has_stopped=True)

    def sample(group, turn):
        return pool.generate(Chunk(np.array([1]), 0, 4, SamplingConfig(4), 0, (group, 0, turn)), channel=0)

    async def run():
        for first in (0, 12):
            await asyncio.gather(*(sample(group, 0) for group in range(first, first + 12)))
            # One at a time, these would all find the first server least loaded.
            for group in range(first, first + 12):
                await sample(group, 1)

    monkeypatch.setattr(pool, "_complete", complete)
    asyncio.run(run())
    assert all(len(homes) == 1 for homes in used.values())
    assert collections.Counter(home for (home,) in used.values()) == dict.fromkeys(urls, 8)
    assert len(pool._sample_homes) == 12


def test_a_piece_says_what_the_server_had_to_read(tiny):
    async def two_turns(url):
        pool, sampling = ServerPool(RolloutConfig(engine="remote", servers=[url]), Axis()), SamplingConfig(1)
        chunks = [Chunk(np.arange(length), 0, 1, sampling, 0, (0, 0, turn)) for turn, length in enumerate([33, 81])]
        pieces = [await pool.generate(chunk, channel=0) for chunk in chunks]
        await pool.close()
        return [piece.prefill_tokens for piece in pieces]

    with serving_here(make_engine(tiny)) as server:
        first, second = asyncio.run(two_turns(server.url))
    assert first == 32
    assert 47 <= second <= 48
