"""The engine that generates in this process: on the training weights, or on a copy of them in another layout."""

from mpt.config.rollout import RolloutConfig
from mpt.data.tokenizer import Tokenizer
from mpt.generation.engine import Engine
from mpt.generation.scheduler import Generation
from mpt.models.roles import Actor
from mpt.parallel.axis import Axis
from mpt.rollout.backend import Backend
from mpt.rollout.background import BackgroundLoop
from mpt.rollout.local_channel import LocalChannel, Order
from mpt.rollout.longest_first import LongestFirstChannel
from mpt.rollout.meetings import WorkClock
from mpt.rollout.sharing import SharingChannel
from mpt.rollout.turn import Channel


class HybridEngine(Backend):
    name = "hybrid_engine"

    def __init__(self, config: RolloutConfig, model: Actor, tokenizer: Tokenizer) -> None:
        super().__init__(config, model.model, tokenizer)
        self.engine = Engine(model.model, tokenizer, config)
        self._running: dict[Generation, Order] = {}
        self._background: BackgroundLoop | None = None
        self._has_rested = False

    def channel(self, chunk_size: int, is_replicated: bool = False) -> Channel:
        # Ranks that all know the turns need no leader, so neither orders nor samples travel between them.
        ranks = Axis() if is_replicated else self.layout.replica
        return LocalChannel(self.engine, ranks, chunk_size, self._running, self._rest)

    def balanced_channel(self, chunk_size: int) -> Channel:
        kind = SharingChannel if self.layout.neighbours.size > 1 else LongestFirstChannel
        return kind(self.engine, chunk_size, self._running, self._rest)

    def work_clock(self) -> WorkClock:
        return WorkClock(self.engine)

    def background(self) -> BackgroundLoop:
        if self._background is None:
            self._background = BackgroundLoop()
        return self._background

    def sync_weights(self, step: int) -> None:
        if step > self.engine.version and self._has_rested:
            self.engine.cache.note_training_peak()
        self.engine.weights_changed(step)

    def shutdown(self) -> None:
        self.engine.free_memory()
        if self._background:
            self._background.close()
            self._background = None

    def _rest(self) -> None:
        # On ranks that only generate, no training needs the cache's memory.
        if self.layout.placement:
            return
        self._has_rested = True
        self.engine.cache.note_rollout_peak()
        if not self.engine.cache.fits_beside_training:
            self.engine.free_cache()
