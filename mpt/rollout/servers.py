"""A client for several `mpt serve` processes: balanced, with time-outs and bounded retries."""

import asyncio
import os
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from mpt.errors import UsageError
from mpt.generation.config import TOKEN_VARIABLE
from mpt.rollout.chunks import Chunk, Piece
from mpt.rollout.config import RolloutConfig

CONNECT_SECONDS = 10
FIRST_BACKOFF_SECONDS = 0.25
# A server that failed gets no new work for this long, while there is another.
REST_SECONDS = 10


class ServerFailure(Exception):
    """Worth another try."""


@dataclass
class Server:
    url: str
    load: int = 0
    resting_until: float = 0
    reloading: asyncio.Lock = field(default_factory=asyncio.Lock)


class ServerPool:
    """All methods run on one event loop."""

    def __init__(self, config: RolloutConfig) -> None:
        self.config, self.servers = config, [Server(url.rstrip("/").removesuffix("/v1")) for url in config.servers]
        self.weights: tuple[str, int] | None = None
        """The folder and the version that the servers must have."""
        self._homes: dict[Any, Server] = {}
        self._name = uuid.uuid4().hex
        self._session: aiohttp.ClientSession | None = None

    async def generate(self, chunk: Chunk, channel: int) -> Piece:
        """A sample stays with the server that holds its cache, and starts on the one that holds its group's prompt."""
        sample, group = (channel, *chunk.key), (channel, chunk.key[0])
        for attempt in range(self.config.retries + 1):
            server = self._choose(self._homes.pop(sample, None) or self._homes.get(group))
            self._homes[group] = server
            server.load += 1
            try:
                piece = await self._complete(server, chunk, f"{self._name}-{sample}")
            except ServerFailure as error:
                failure, server.resting_until = error, time.monotonic() + REST_SECONDS
            else:
                if not piece.has_stopped and len(piece.tokens) < chunk.sampling.max_new_tokens:
                    self._homes[sample] = server
                return piece
            finally:
                server.load -= 1
                self._homes.pop(group, None)
            if attempt < self.config.retries:
                await asyncio.sleep(FIRST_BACKOFF_SECONDS * 2**attempt)
        raise UsageError(f"No generation server answered in {self.config.retries + 1} tries. The last: {failure}")

    async def reload_all(self, weights: tuple[str, int]) -> None:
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

    def _choose(self, home: Server | None) -> Server:
        now = time.monotonic()
        if home and home.resting_until <= now:
            return home
        return min(self.servers, key=lambda server: (max(server.resting_until, now), server.load))

    async def _complete(self, server: Server, chunk: Chunk, session: str) -> Piece:
        sampling, wanted = chunk.sampling, self.weights
        request = {
            "prompt": chunk.ids,
            "max_tokens": chunk.size,
            **{name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "ignore_eos")},
            "stop": list(sampling.stop),
            "stop_token_ids": list(sampling.stop_ids),
            "seed": chunk.seed,
            "sample_index": chunk.index,
            "generated": chunk.generated,
            "session": session,
            "logprobs": 0,
            "return_token_ids": True,
        }
        choice = (await self._request(server, "/v1/completions", request))["choices"][0]
        versions = choice["weight_versions"]
        # A server that restarted or missed a reload has other weights. Another replica may be a version ahead.
        if wanted and self.weights and not wanted[1] <= min(versions) <= max(versions) <= self.weights[1] + 1:
            async with server.reloading:
                if (await self._request(server, "/health"))["weight_version"] != self.weights[1]:
                    await self._reload(server, self.weights)
            raise ServerFailure(f"{server.url} had weights of version {versions[0]}, not {wanted[1]}")
        return Piece(
            choice["token_ids"], choice["logprobs"]["token_logprobs"], versions, choice["finish_reason"] == "stop"
        )

    async def _reload(self, server: Server, weights: tuple[str, int]) -> None:
        headers = {"Authorization": f"Bearer {os.environ.get(TOKEN_VARIABLE, '')}"}
        await self._request(server, "/mpt/reload", {"path": weights[0], "version": weights[1]}, headers)

    async def _request(
        self, server: Server, route: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> Any:
        if self._session is None:
            timeout = aiohttp.ClientTimeout(total=self.config.timeout, sock_connect=CONNECT_SECONDS)
            self._session = aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(limit=0))
        method, url = "POST" if body else "GET", server.url + route
        try:
            async with self._session.request(
                method, url, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status == 200:
                    return await response.json()
                problem = f"{url} answered {response.status}: {(await response.text())[:500]}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerFailure(f"{url}: {str(error) or 'no answer within rollout.timeout'}") from error
        raise ServerFailure(problem) if response.status == 429 or response.status >= 500 else UsageError(problem)
