"""A turn is one run of sampled tokens. A channel samples it on an engine, one chunk at a time."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.sample import Appended, Sample

T = TypeVar("T")
Key = tuple[int, int, int]
"""Names a turn by the numbers of its group, of the sample in that group and of the turn in that sample."""


@dataclass(frozen=True)
class Chunk:
    """Asks for up to `size` more tokens after `ids`. `sampling.max_new_tokens` is all that the turn has left."""

    ids: np.ndarray
    generated: int
    """How many of the last ids this turn sampled. A stop string may begin in them."""
    size: int
    sampling: SamplingConfig
    seed: int
    key: Key

    @property
    def index(self) -> int:
        """The sample's place in its group, which with `seed` decides its random numbers."""
        return self.key[1]


@dataclass(frozen=True)
class Piece:
    """Tokens to add to a completion, such as the answer to a chunk."""

    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    has_stopped: bool


@dataclass
class Progress:
    """A completion so far. Checkpoints store these fields as JSON, under these names."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    finish_reason: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    appended: list[Appended] = field(default_factory=list)

    @staticmethod
    def of(sample: Sample) -> "Progress":
        assert sample.versions is not None and sample.sampler_logprobs is not None
        return Progress(
            tokens=sample.completion_ids.tolist(),
            logprobs=sample.sampler_logprobs.tolist(),
            versions=sample.versions.tolist(),
            sampled=sample.loss_mask.tolist(),
            finish_reason=sample.finish_reason,
            columns=sample.columns,
            appended=list(sample.appended),
        )

    def snapshot(self) -> "Progress":
        """Returns a copy that later tokens do not change."""
        return Progress(**{name: copy.copy(value) for name, value in vars(self).items()})

    def extend(self, piece: Piece, sampled: bool) -> None:
        self.tokens += piece.tokens
        self.logprobs += piece.logprobs
        self.versions += piece.versions
        self.sampled += [sampled] * len(piece.tokens)

    def sample(self, prompt_ids: np.ndarray, group: int) -> Sample:
        return Sample(
            prompt_ids=prompt_ids,
            completion_ids=np.array(self.tokens, np.int32),
            loss_mask=np.array(self.sampled, bool),
            group=group,
            finish_reason=self.finish_reason or "length",
            versions=np.array(self.versions, np.int32),
            sampler_logprobs=np.array(self.logprobs, np.float32),
            columns=self.columns,
            appended=self.appended,
        )


@dataclass(eq=False)
class Turn:
    """Continues `context` until an end token, a stop string or `sampling.max_new_tokens`."""

    key: Key
    context: np.ndarray
    sampling: SamplingConfig
    seed: int
    output: Progress = field(default_factory=Progress)
    """What the turn has sampled so far. It has a finish reason once the turn is over."""

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_new_tokens - len(self.output.tokens)

    def next_chunk(self, size: int) -> Chunk:
        ids = self.context
        sampling = self.sampling
        if tokens := self.output.tokens:
            ids = np.concatenate((ids, np.array(tokens, np.int32)))
            sampling = replace(sampling, max_new_tokens=self.tokens_left)
        return Chunk(ids, len(tokens), min(size, self.tokens_left), sampling, self.seed, self.key)

    def extend(self, piece: Piece) -> None:
        self.output.extend(piece, sampled=True)
        if piece.has_stopped:
            self.output.finish_reason = "stop"
        elif self.tokens_left <= 0:
            self.output.finish_reason = "length"


class Channel(ABC):
    """One runner's way to an engine."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self.chunk_requests = 0

    @abstractmethod
    def start(self, turn: Turn) -> Future[None]:
        """Any thread may call this. The future is done when the turn is over, and cancelling it abandons the turn."""

    @abstractmethod
    def advance(self) -> None:
        """Lets generation make some progress."""

    @abstractmethod
    def drive(self, work: Callable[[], T]) -> T:
        """All ranks of the replica call this. The first runs `work`, and all get its result."""
