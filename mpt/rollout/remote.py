"""The engine whose generation runs on servers, apart from the trainer."""

import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from mpt.config.generation import TOKEN_VARIABLE, SamplingConfig
from mpt.config.rollout import RolloutConfig
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.generation.connections import allow_many_connections
from mpt.generation.snapshot import SnapshotWriter
from mpt.models.roles import Actor
from mpt.rollout.backend import Backend
from mpt.rollout.background import BackgroundLoop
from mpt.rollout.servers import ServerPool, Weights
from mpt.rollout.turn import Channel, Turn

T = TypeVar("T")
POLL_SECONDS = 0.005


class RemoteEngine(Backend):
    """Without a model it only generates, with whatever weights the servers have."""

    name = "remote"

    def __init__(self, config: RolloutConfig, model: Actor | None = None, tokenizer: Tokenizer | None = None) -> None:
        if model:
            require(config.weights_dir, "Set rollout.weights_dir to the servers' server.weights_dir.")
            require(os.environ.get(TOKEN_VARIABLE), f"Set {TOKEN_VARIABLE} to the value that the servers have.")
        super().__init__(config, model.model if model else None, tokenizer)
        self.model = model
        self.pool = ServerPool(config, self.layout.dp)
        self._background = BackgroundLoop(clean_up=self.pool.close)
        self._snapshots = SnapshotWriter(model.model, Path(str(config.weights_dir)).expanduser()) if model else None
        allow_many_connections()
        self._channels = itertools.count()

    def channel(self, chunk_size: int, is_replicated: bool = False) -> Channel:
        # Only the first rank of a replica ever asks the servers, so that no sample is generated twice.
        return _RemoteChannel(self, next(self._channels), chunk_size)

    def background(self) -> BackgroundLoop:
        return self._background

    def sync_weights(self, step: int) -> None:
        """Returns once the servers that answer have loaded the weights. They keep generating until then."""
        require(self.model, "A remote engine needs the model to send its weights.")
        assert self._snapshots
        weights = Weights(self._snapshots.write(step), step, self._snapshots.run)
        if self.layout.world.is_first:
            self._background.spawn(self.pool.reload_all(weights)).result()
        self.layout.world.barrier()
        self.pool.weights = weights
        self._snapshots.remove_old()

    def shutdown(self) -> None:
        self._background.close()

    def with_end_ids(self, sampling: SamplingConfig) -> SamplingConfig:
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
    """Its turns run on the background loop, so they go on while the trainer computes."""

    def __init__(self, engine: RemoteEngine, number: int, chunk_size: int) -> None:
        super().__init__(chunk_size)
        self._engine = engine
        self._number = number

    def start(self, turn: Turn) -> Future[None]:
        return self._engine.background().spawn(self._sample(turn))

    def advance(self) -> None:
        time.sleep(POLL_SECONDS)

    def drive(self, work: Callable[[], T]) -> T:
        replica = self._engine.layout.replica
        return replica.broadcast_object(work() if replica.is_first else None)  # type: ignore[return-value]

    async def _sample(self, turn: Turn) -> None:
        turn.sampling = self._engine.with_end_ids(turn.sampling)
        while not turn.output.finish_reason:
            self.chunk_requests += 1
            chunk = turn.next_chunk(self.chunk_size, self.records_routes)
            piece = await self._engine.pool.generate(chunk, self._number)
            self.prefill_tokens += piece.prefill_tokens
            turn.extend(piece)
