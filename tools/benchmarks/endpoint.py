"""Measures the endpoint of episodes alone: its CPU time per request, and its memory over waves of episodes.

python -m tools.benchmarks.endpoint --episodes 5000
"""

import argparse
import asyncio
import resource
import time

import aiohttp

from mpt.data.chat.renderer import ChatRenderer
from mpt.data.tokenizer import Tokenizer
from mpt.rollout.answer import Answer
from mpt.rollout.endpoint import EpisodeEndpoint
from tests.tiny import make_tokenizer

TEXT = "word " * 100
CHAT = [{"role": role, "content": TEXT} for role in ["user", "assistant"] * 4 + ["user"]]
BODIES = {"chat/completions": {"messages": CHAT}, "responses": {"input": CHAT}}


class Wave:
    """Stands in for the model. It answers only once every episode's request is in flight."""

    def __init__(self, episodes: int) -> None:
        self.all_waiting = asyncio.Barrier(episodes)

    async def chat(self, *_: object, **__: object) -> Answer:
        await self.all_waiting.wait()
        return Answer({"role": "assistant", "content": TEXT}, [1] * 100, [0.0] * 100, 900, "stop")


async def run_wave(endpoint: EpisodeEndpoint, route: str, episodes: int) -> None:
    wave = Wave(episodes)

    async def episode(session: aiohttp.ClientSession) -> None:
        key = endpoint.open(wave)
        headers = {"Authorization": f"Bearer {key}"}
        async with session.post(f"{endpoint.base_url}/{route}", json=BODIES[route], headers=headers) as response:
            await response.read()
        endpoint.close_key(key)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
        await asyncio.gather(*(episode(session) for _ in range(episodes)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, default=5000, help="at the same time")
    parser.add_argument("--waves", type=int, default=4, help="for each of the two APIs")
    options = parser.parse_args()
    endpoint = EpisodeEndpoint(ChatRenderer(Tokenizer(make_tokenizer())))
    for route in list(BODIES) * options.waves:
        # The clients run on this thread, so the rest of the process's time is the endpoint's.
        start = time.process_time() - time.thread_time()
        asyncio.run(run_wave(endpoint, route, options.episodes))
        seconds = time.process_time() - time.thread_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{route}: {1000 * seconds / options.episodes:.2f} ms of CPU per request, peak memory {peak:.0f} MiB")
    endpoint.close()


if __name__ == "__main__":
    main()
