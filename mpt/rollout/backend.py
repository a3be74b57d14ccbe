"""What mpt's own engines have in common: they sample turns through channels, with no padding."""

import sys
from abc import abstractmethod

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.config.rollout import RolloutConfig
from mpt.data.prompts import Prompt
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError
from mpt.models.gpt import GPTModel
from mpt.parallel.layout import Layout
from mpt.rollout.background import BackgroundLoop
from mpt.rollout.interface import RolloutBatch, RolloutEngine, RolloutRequest
from mpt.rollout.meetings import WorkClock
from mpt.rollout.runner import EpisodeRunner, GroupRequest
from mpt.rollout.turn import Channel
from mpt.seeds import derive_seed


class Backend(RolloutEngine):
    def __init__(self, config: RolloutConfig, model: GPTModel | None, tokenizer: Tokenizer | None) -> None:
        self.config = config
        self.layout = model.layout if model else Layout()
        self.max_positions = model.config.max_positions if model else sys.maxsize
        self.tokenizer = tokenizer
        self._padded_calls = 0

    @abstractmethod
    def channel(self, chunk_size: int, is_replicated: bool = False) -> Channel:
        """`is_replicated` promises that every rank of the replica can work out the same turns by itself."""

    def balanced_channel(self, chunk_size: int) -> Channel:
        """A replicated channel for one rollout of single turns, which may reorder and move them to shorten its tail.

        Every replica must drive one.
        """
        return self.channel(chunk_size, is_replicated=True)

    def work_clock(self) -> WorkClock | None:
        """None if the engine's progress depends on timing."""
        return None

    @abstractmethod
    def background(self) -> BackgroundLoop: ...

    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        """The padded interface, for users' code. Training does not go through it."""
        prompts = [Prompt("", ids.astype(np.int32), {}) for ids in request.prompts]
        self._padded_calls += 1
        rows = range(len(prompts))
        seeds = request.seeds or [derive_seed(self.layout.dp.rank, self._padded_calls, row) for row in rows]
        requests = [GroupRequest(row, prompts[row], sampling, seed) for row, seed in zip(rows, seeds, strict=True)]
        runner = EpisodeRunner(self.channel(self.config.new_tokens_per_chunk, is_replicated=True))
        return RolloutBatch.of(request, runner.run(requests), self.tokenizer.pad_id if self.tokenizer else 0)


def require_backend(engine: RolloutEngine) -> Backend:
    if not isinstance(engine, Backend):
        raise UsageError(f"Partial and multi-turn rollouts need the hybrid or the remote engine, not {engine.name}.")
    return engine
