"""The engine that generates on the training weights, in place."""

import functools

from mpt.config.generation import SamplingConfig
from mpt.config.rollout import RolloutConfig
from mpt.data.tokenizer import Tokenizer
from mpt.generation.engine import Engine
from mpt.models.roles import Actor
from mpt.rollout.chunks import BackgroundLoop, Channel, ChunkedEngine
from mpt.rollout.episode import Progress
from mpt.rollout.interface import RolloutBatch, RolloutRequest
from mpt.rollout.local_channel import LocalChannel
from mpt.seeds import derive_seed


class HybridEngine(ChunkedEngine):
    name = "hybrid_engine"

    def __init__(self, config: RolloutConfig, model: Actor, tokenizer: Tokenizer) -> None:
        self.config, self.engine, self.pad_id = config, Engine(model.model, tokenizer, config), tokenizer.pad_id
        self._calls, self._has_rested = 0, False

    def channel(self) -> Channel:
        return LocalChannel(self.engine, self._background, self.config.timeout, self._rest)

    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        prompts, replica = request.prompts, self.engine.model.layout.dp.rank
        self._calls += 1
        seeds = request.seeds or [derive_seed(replica, self._calls, row) for row in range(len(prompts))]
        samples = [
            Progress(each.tokens, each.logprobs, each.versions, [True] * len(each.tokens), each.finish_reason).sample(
                each.prompt_ids, 0
            )
            for each in self.engine.generate(prompts, sampling, seeds)
        ]
        self._rest()
        return RolloutBatch.of(request, samples, self.pad_id)

    def sync_weights(self, step: int) -> None:
        if step > self.engine.version and self._has_rested:
            self.engine.cache.note_training_peak()
        self.engine.weights_changed(step)

    def shutdown(self) -> None:
        self.engine.free_memory()
        if background := vars(self).pop("_background", None):
            background.close()

    @functools.cached_property
    def _background(self) -> BackgroundLoop:
        return BackgroundLoop()

    def _rest(self) -> None:
        self._has_rested = True
        self.engine.cache.note_rollout_peak()
        if not self.engine.cache.fits_beside_training:
            self.engine.free_memory()
