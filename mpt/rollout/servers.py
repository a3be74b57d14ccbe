"""A client for several `mpt serve` processes: balanced, with time-outs and bounded retries."""

import asyncio
import math
import os
import random
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp

from mpt import heartbeat
from mpt.config.generation import TOKEN_HEADER, TOKEN_VARIABLE
from mpt.config.rollout import RolloutConfig
from mpt.data.routes import routes_from_text
from mpt.errors import UsageError
from mpt.generation.server.protocol.requests import sampling_fields
from mpt.parallel.axis import Axis
from mpt.rollout.turn import Chunk, Piece

CONNECT_SECONDS = 10
FIRST_BACKOFF_SECONDS = 0.25
LONGEST_BUSY_PAUSE_SECONDS = 4
# A server that failed gets no new work for this long, while there is another.
REST_SECONDS = 10
SHOWN_ERROR_BYTES = 500
# Nothing says when an episode has ended, so the samples that have been silent longest are forgotten.
REMEMBERED_SAMPLES = 1 << 17


class ServerFailure(Exception):
    """Worth another try."""


class ServerBusy(ServerFailure):
    """The server works, but its queue is full."""


class Weights(NamedTuple):
    folder: str
    version: int
    run: str


@dataclass
class Server:
    url: str
    load: int = 0
    resting_until: float = 0
    reloading: asyncio.Lock = field(default_factory=asyncio.Lock)


def preference_order(servers: int, dp: Axis) -> list[int]:
    """The order in which a replica takes servers that it has loaded equally.

    A replica knows only its own load. So the first groups of all replicas go round the servers, then the second
    groups, and so on. The shift keeps a replica from returning to one server before it has used the others.
    """
    period = servers // math.gcd(servers, dp.size)
    return [(dp.rank + turn * dp.size + turn // period) % servers for turn in range(servers)]


class ServerPool:
    """All methods run on one event loop."""

    def __init__(self, config: RolloutConfig, dp: Axis) -> None:
        self.config = config
        urls = [url.rstrip("/").removesuffix("/v1") for url in config.servers]
        self.servers = [Server(urls[index]) for index in preference_order(len(urls), dp)]
        self.weights: Weights | None = None
        """What the servers must have."""
        self._group_homes: dict[tuple[int, int], Server] = {}
        self._sample_homes: OrderedDict[tuple[int, int, int], Server] = OrderedDict()
        self._session: aiohttp.ClientSession | None = None
        # Not the global generator, whose state belongs to the user's code.
        self._jitter = random.Random()

    async def generate(self, chunk: Chunk, channel: int) -> Piece:
        """A sample starts on the server that has its group's prompt, and its chunks and turns stay with its cache."""
        group_number, index, turn = chunk.key
        group, sample = (channel, group_number), (channel, group_number, index)
        is_continued = turn > 0 or chunk.generated > 0
        for attempt in range(self.config.retries + 1):
            home = self._sample_homes.get(sample) if is_continued else None
            server = self._choose(home or self._group_homes.get(group))
            self._group_homes[group] = server
            server.load += 1
            try:
                piece = await self._complete_when_free(server, chunk)
            except ServerFailure as error:
                failure, server.resting_until = error, time.monotonic() + REST_SECONDS
            else:
                heartbeat.beat()
                self._remember(sample, server)
                return piece
            finally:
                server.load -= 1
                self._group_homes.pop(group, None)
            if attempt < self.config.retries:
                await asyncio.sleep(FIRST_BACKOFF_SECONDS * 2**attempt)
        raise UsageError(f"No generation server answered in {self.config.retries + 1} tries. The last: {failure}")

    async def reload_all(self, weights: Weights) -> None:
        """A server that fails now is brought up to date when it is next used."""

        async def reload(server: Server) -> None:
            try:
                await self._reload(server, weights)
            except ServerFailure:
                server.resting_until = time.monotonic() + REST_SECONDS

        await asyncio.gather(*map(reload, self.servers))

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _remember(self, sample: tuple[int, int, int], server: Server) -> None:
        self._sample_homes[sample] = server
        self._sample_homes.move_to_end(sample)
        if len(self._sample_homes) > REMEMBERED_SAMPLES:
            self._sample_homes.popitem(last=False)

    def _choose(self, home: Server | None) -> Server:
        now = time.monotonic()
        if home and home.resting_until <= now:
            return home
        return min(self.servers, key=lambda server: (max(server.resting_until, now), server.load))

    async def _complete_when_free(self, server: Server, chunk: Chunk) -> Piece:
        """Waiting for room in a server's queue counts toward `rollout.timeout`, and uses up no retry."""
        deadline, pause = time.monotonic() + self.config.timeout, FIRST_BACKOFF_SECONDS
        while True:
            try:
                return await self._complete(server, chunk)
            except ServerBusy:
                if time.monotonic() > deadline:
                    raise
            # Requests that were refused together should not return together.
            await asyncio.sleep(self._jitter.uniform(pause / 2, pause))
            pause = min(2 * pause, LONGEST_BUSY_PAUSE_SECONDS)

    async def _complete(self, server: Server, chunk: Chunk) -> Piece:
        wanted = self.weights
        request = {
            "prompt": chunk.ids.tolist(),
            "max_tokens": chunk.size,
            **sampling_fields(chunk.sampling),
            "seed": chunk.seed,
            "sample_index": chunk.index,
            "generated": chunk.generated,
            "logprobs": 0,
            "return_token_ids": True,
        }
        if chunk.routes_from is not None:
            request["routes_from"] = chunk.routes_from
        reply = await self._request(server, "/v1/completions", request)
        piece = _read_piece(server, chunk, reply)
        if wanted and self.weights:
            # A server that restarted or missed a reload has other weights. Another replica may be a version ahead.
            is_current = wanted.version <= min(piece.versions) <= max(piece.versions) <= self.weights.version + 1
            if not is_current or reply.get("system_fingerprint") != wanted.run:
                await self._bring_up_to_date(server)
                raise ServerFailure(f"{server.url} had other weights than this run's version {wanted.version}")
        return piece

    async def _bring_up_to_date(self, server: Server) -> None:
        async with server.reloading:
            health = await self._request(server, "/health")
            assert self.weights
            if (health["weight_version"], health.get("weight_run")) != (self.weights.version, self.weights.run):
                await self._reload(server, self.weights)

    async def _reload(self, server: Server, weights: Weights) -> None:
        headers = {TOKEN_HEADER: os.environ.get(TOKEN_VARIABLE, "")}
        await self._request(server, "/mpt/reload", {"path": weights.folder, "version": weights.version}, headers)

    async def _request(
        self, server: Server, route: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> Any:
        if self._session is None:
            timeout = aiohttp.ClientTimeout(total=self.config.timeout, sock_connect=CONNECT_SECONDS)
            self._session = aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(limit=0))
        method = "POST" if body else "GET"
        try:
            async with self._session.request(
                method, server.url + route, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status == HTTPStatus.OK:
                    return await response.json()
                text = (await response.content.read(SHOWN_ERROR_BYTES)).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerFailure(f"{server.url}{route}: {str(error) or 'no answer within rollout.timeout'}") from error
        problem = f"{server.url}{route} answered {response.status}: {text}"
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise ServerBusy(problem)
        if response.status == HTTPStatus.REQUEST_TIMEOUT or response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ServerFailure(problem)
        raise UsageError(problem)


def _read_piece(server: Server, chunk: Chunk, reply: Any) -> Piece:
    try:
        choice = reply["choices"][0]
        logprobs, has_stopped = choice["logprobs"]["token_logprobs"], choice["finish_reason"] == "stop"
        prefill_tokens = choice.get("prefill_tokens", 0)
        tokens = choice["token_ids"]
        routes = None
        if chunk.routes_from is not None:
            rows = len(chunk.ids) + len(tokens) - 1 - chunk.routes_from
            routes = routes_from_text(choice["routes"], rows)
        return Piece(tokens, logprobs, choice["weight_versions"], has_stopped, prefill_tokens, routes)
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{server.url} does not answer as `mpt serve` does ({error!r}).") from None
