"""Which server a chunk is sent to."""

import asyncio
import collections

import numpy as np

from mpt.parallel.axis import Axis
from mpt.rollout import RolloutConfig, SamplingConfig, servers
from mpt.rollout.turn import Chunk, Piece


def test_the_turns_of_an_episode_stay_with_the_server_that_has_its_tokens(monkeypatch):
    monkeypatch.setattr(servers, "REMEMBERED_SAMPLES", 12)
    urls = [f"http://127.0.0.1:{port}" for port in (1, 2, 3)]
    pool, used = servers.ServerPool(RolloutConfig(engine="remote", servers=urls), Axis()), collections.defaultdict(set)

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
