"""The engine whose generation runs on servers, apart from the trainer."""

import itertools
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from mpt.config.generation import TOKEN_VARIABLE, SamplingConfig
from mpt.config.rollout import RolloutConfig
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.generation.connections import allow_many_connections
from mpt.generation.snapshot import SnapshotWriter
from mpt.models.roles import Actor
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.rollout.chunks import BackgroundLoop, Channel, Chunk, ChunkedEngine, Piece
from mpt.rollout.interface import RolloutBatch, RolloutRequest
from mpt.rollout.partial import PartialRequest, PartialRolloutManager
from mpt.rollout.servers import ServerPool, Weights

POLL_SECONDS = 0.005


class RemoteEngine(ChunkedEngine):
    """Without a model it only generates, with whatever weights the servers have."""

    name = "remote"

    def __init__(self, config: RolloutConfig, model: Actor | None = None, tokenizer: Tokenizer | None = None) -> None:
        if model:
            require(config.weights_dir, "Set rollout.weights_dir to the servers' server.weights_dir.")
            require(os.environ.get(TOKEN_VARIABLE), f"Set {TOKEN_VARIABLE} to the value that the servers have.")
        self.config, self.model, self.pad_id = config, model, tokenizer.pad_id if tokenizer else 0
        self.layout = model.model.layout if model else Layout()
        self.tokenizer = tokenizer
        self.background, self.pool = BackgroundLoop(), ServerPool(config, self.layout.dp)
        self._snapshots = SnapshotWriter(model.model, Path(str(config.weights_dir)).expanduser()) if model else None
        allow_many_connections()
        self._channels = itertools.count()
        self._manager = PartialRolloutManager(self, new_tokens_per_chunk=config.new_tokens_per_chunk)

    def channel(self) -> Channel:
        return _RemoteChannel(self.background, self.layout.replica, partial(self._ask, next(self._channels)))

    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        prompts = request.prompts
        seeds = request.seeds or itertools.repeat(None, len(prompts))
        requests = [PartialRequest(row, prompts[row], sampling, seed) for row, seed in enumerate(seeds)]
        return RolloutBatch.of(request, self._manager.finish(requests), self.pad_id)

    def sync_weights(self, step: int) -> None:
        """Returns once the servers that answer have loaded the weights. They keep generating until then."""
        require(self.model, "A remote engine needs the model to send its weights.")
        assert self._snapshots
        weights = Weights(self._snapshots.write(step), step, self._snapshots.run)
        if self.layout.world.is_first:
            self.background.spawn(self.pool.reload_all(weights)).result()
        self.layout.world.barrier()
        self.pool.weights = weights
        self._snapshots.remove_old()

    def shutdown(self) -> None:
        self.background.close(self.pool.close)

    async def _ask(self, channel: int, chunk: Chunk) -> Piece:
        return await self.pool.generate(replace(chunk, sampling=self._with_end_ids(chunk.sampling)), channel)

    def _with_end_ids(self, sampling: SamplingConfig) -> SamplingConfig:
        """A sample ends where it would in place. The server's own end tokens count only if the run's are unknown."""
        if sampling.ignore_eos:
            return sampling
        stop_ids = set(sampling.stop_ids)
        if self.tokenizer:
            stop_ids.update(self.tokenizer.end_ids)
        if self.model:
            stop_ids.update(self.model.model.config.eos_ids)
        return replace(sampling, stop_ids=sorted(stop_ids), ignore_eos=bool(self.tokenizer and self.model))


class _RemoteChannel(Channel):
    def __init__(self, background: BackgroundLoop, replica: Axis, ask: Callable[[Chunk], Awaitable[Piece]]) -> None:
        super().__init__(background, replica)
        self._ask = ask

    async def generate(self, chunk: Chunk) -> Piece:
        return await self._ask(chunk)

    def advance(self) -> None:
        time.sleep(POLL_SECONDS)
