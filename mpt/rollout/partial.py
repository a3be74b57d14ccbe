"""`PartialRolloutManager`: the episode runner behind two queues, for users' own loops."""

import itertools
from collections.abc import Hashable, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.data.sample import Sample
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.rollout.backend import require_backend
from mpt.rollout.episode import SharedByEpisodes
from mpt.rollout.interface import RolloutEngine
from mpt.rollout.player import EpisodeFunction, Player
from mpt.rollout.runner import EpisodeRunner, GroupRequest
from mpt.seeds import derive_seed


class PartialRolloutManager:
    """Put requests on `request_queue`, and call `run_step` until their replies are on `reply_queue`.

    A request is `(id, prompt_ids, sampling)`, with a seed as an optional fourth item. A reply is `(id, samples)`.
    With `function`, each sample is an episode that it runs, and `run_step` raises the error of one that fails.
    """

    def __init__(
        self,
        engine: RolloutEngine,
        request_queue: Any = None,
        reply_queue: Any = None,
        new_tokens_per_chunk: int = 256,
        *,
        function: EpisodeFunction | None = None,
        tokenizer: Tokenizer | None = None,
        timeout: float = 600,
    ) -> None:
        backend = require_backend(engine)
        require(new_tokens_per_chunk >= 1, "new_tokens_per_chunk must be at least 1.")
        self.request_queue = SimpleQueue() if request_queue is None else request_queue
        self.reply_queue = SimpleQueue() if reply_queue is None else reply_queue
        channel = backend.channel(new_tokens_per_chunk)
        shared = SharedByEpisodes(ChatRenderer(tokenizer) if tokenizer else None, backend.max_positions)
        player = Player(function, shared, channel, backend.background, timeout) if function else None
        self._runner = EpisodeRunner(channel, player)
        self._serials = itertools.count()
        self.drive = channel.drive

    @property
    def is_idle(self) -> bool:
        return self._runner.is_idle and self.request_queue.empty()

    @property
    def chunk_requests(self) -> int:
        return self._runner.channel.chunk_requests

    def run_step(self) -> None:
        """Starts the queued requests, lets the engine work, and queues a reply for each group that is whole."""
        requests = []
        while not self.request_queue.empty():
            requests.append(self._read_request(*self.request_queue.get()))
        self._runner.start(requests)
        self._runner.advance()
        for reply in self._runner.finished_groups():
            self.reply_queue.put(reply)

    def finish(self, requests: Sequence[tuple[Any, ...]]) -> list[Sample]:
        """Returns the samples of these requests, in their order. Every rank of the replica calls this."""
        return self._runner.run([self._read_request(*request) for request in requests])

    def _read_request(
        self, id: Hashable, prompt_ids: Sequence[int] | np.ndarray, sampling: SamplingConfig, seed: int | None = None
    ) -> GroupRequest:
        serial = next(self._serials)
        if seed is None:
            seed = derive_seed(repr(id), serial)
        return GroupRequest(id, Prompt("", np.asarray(prompt_ids, np.int32), {}), sampling, seed)
