"""A turn is one run of sampled tokens. A channel samples it on an engine, one chunk at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.routes import ROUTE_FIELDS, RouteLog, blank_routes
from mpt.data.sample import EpisodeRecord, Sample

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
    routes_from: int | None = None
    """Asks for the routes from this position on, too."""
    earlier_answers: Sequence[np.ndarray] = ()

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
    prefill_tokens: int = 0
    """How many tokens a server had to read for it."""
    routes: np.ndarray | None = None
    """The routes of these tokens. They may start with those of some tokens before the piece."""
    entropy: float = math.nan
    """The sum over its sampled tokens, or NaN if the engine does not report it."""

    @staticmethod
    def unsampled(tokens: list[int]) -> "Piece":
        return Piece(tokens, [0.0] * len(tokens), [-1] * len(tokens), has_stopped=False, entropy=0)


@dataclass
class Progress:
    """A completion so far. Checkpoints store its fields under these names, as JSON but for the routes."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    finish_reason: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    prompt_ids: np.ndarray | None = None
    """Of an episode's first request, which takes the place of the row's prompt."""
    branches: list[tuple[int, int]] = field(default_factory=list)
    """Each token that does not follow the one before it, with its parent as in `Sample.parents`."""
    turn_rewards: list[tuple[int, float]] = field(default_factory=list)
    """The last token of each turn that got a reward, with that reward."""
    episode: EpisodeRecord | None = None
    routes: RouteLog = field(default_factory=RouteLog, compare=False)
    """As in `Sample`. Appended tokens get theirs with the next sampled piece, so the last tokens may have none."""
    prompt_routes: np.ndarray | None = field(default=None, compare=False)
    """The routes that came before those of the first token."""
    entropy: float = field(default=0, compare=False)
    """As in `Piece`. It is not stored, since it describes only the weights that sampled."""

    @staticmethod
    def of(sample: Sample) -> "Progress":
        assert sample.versions is not None and sample.sampler_logprobs is not None
        progress = Progress(
            tokens=sample.completion_ids.tolist(),
            logprobs=sample.sampler_logprobs.tolist(),
            versions=sample.versions.tolist(),
            sampled=sample.loss_mask.tolist(),
            finish_reason=sample.finish_reason,
            columns=sample.columns,
            prompt_ids=sample.prompt_ids if sample.episode else None,
            episode=sample.episode,
            routes=RouteLog(sample.routes),
            prompt_routes=sample.prompt_routes,
            entropy=sample.sampler_entropy,
        )
        if sample.parents is not None:
            tokens = np.flatnonzero(sample.parents != _parents_in_chain(sample))
            progress.branches = list(zip(tokens.tolist(), sample.parents[tokens].tolist(), strict=True))
        if sample.turn_rewards is not None:
            tokens = np.flatnonzero(sample.turn_rewards)
            progress.turn_rewards = list(zip(tokens.tolist(), sample.turn_rewards[tokens].tolist(), strict=True))
        return progress

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Progress":
        progress = Progress(**fields)
        if progress.tokens:
            progress.entropy = math.nan
        progress.routes = RouteLog(fields.get("routes"))
        if prompt_ids := fields.get("prompt_ids"):
            progress.prompt_ids = np.array(prompt_ids, np.int32)
        if episode := fields.get("episode"):
            progress.episode = EpisodeRecord(**episode)
        return progress

    def as_json(self) -> dict[str, Any]:
        """Later tokens do not change the result. Any routes stay arrays, for the caller to store apart."""
        # A remote engine's thread may be in `extend`. That lengthens `sampled` last, and the finish reason follows.
        finish_reason = self.finish_reason
        length = len(self.sampled)
        fields = {name: list(value) if isinstance(value, list) else value for name, value in vars(self).items()}
        fields |= {name: fields[name][:length] for name in ("tokens", "logprobs", "versions", "sampled")}
        del fields["entropy"]
        fields["finish_reason"] = finish_reason
        fields["prompt_ids"] = None if self.prompt_ids is None else self.prompt_ids.tolist()
        fields["episode"] = self.episode and self.episode.__getstate__()
        fields["routes"] = self.routes.rows(stop=length)
        for name in ROUTE_FIELDS:
            if fields[name] is None:
                del fields[name]
        return fields

    def extend(self, piece: Piece, sampled: bool) -> None:
        self.tokens += piece.tokens
        self.logprobs += piece.logprobs
        self.entropy += piece.entropy
        self.versions += piece.versions
        self.sampled += [sampled] * len(piece.tokens)
        if piece.routes is not None:
            self._add_routes(piece.routes)

    def as_piece(self) -> Piece:
        """All that a turn has sampled."""
        routes = self.routes.rows()
        if routes is not None and self.prompt_routes is not None:
            routes = np.concatenate((self.prompt_routes, routes))
        has_stopped = self.finish_reason == "stop"
        return Piece(self.tokens, self.logprobs, self.versions, has_stopped, routes=routes, entropy=self.entropy)

    def fail(self, report: str) -> None:
        """Drops the tokens of an episode that has failed, and keeps its messages for the log."""
        assert self.episode
        # The function may still be running, and holds the old record.
        record = replace(self.episode, failure=report, rewards={}, appended=[], lease=None)
        vars(self).update(vars(Progress(finish_reason="error", episode=record)))

    def sample(self, prompt_ids: np.ndarray, group: int) -> Sample:
        sample = Sample(
            prompt_ids=prompt_ids if self.prompt_ids is None else self.prompt_ids,
            completion_ids=np.array(self.tokens, np.int32),
            loss_mask=np.array(self.sampled, bool),
            group=group,
            finish_reason=self.finish_reason or "length",
            versions=np.array(self.versions, np.int32),
            sampler_logprobs=np.array(self.logprobs, np.float32),
            sampler_entropy=self.entropy,
            columns=self.columns,
            episode=self.episode,
            prompt_routes=self.prompt_routes,
        )
        if (routes := self.routes.rows()) is not None:
            sample.routes = np.concatenate((routes, blank_routes(len(self.tokens) - len(routes), routes)))
        if self.branches:
            sample.parents = _parents_in_chain(sample)
            for token, parent in self.branches:
                sample.parents[token] = parent
        if self.turn_rewards:
            sample.turn_rewards = np.zeros(len(self.tokens), np.float32)
            for token, reward in self.turn_rewards:
                sample.turn_rewards[token] += reward
        return sample

    def _add_routes(self, routes: np.ndarray) -> None:
        """`routes` end with the last token's. A token that already has routes keeps them."""
        surplus = len(routes) - (len(self.tokens) - len(self.routes))
        if surplus > 0 and not self.routes:
            self.prompt_routes = routes[:surplus].copy()
        if surplus < 0:
            # No row predicts a token that opens a context.
            self.routes.extend(blank_routes(-surplus, routes))
        self.routes.extend(routes[max(surplus, 0) :])


def _parents_in_chain(sample: Sample) -> np.ndarray:
    return np.arange(len(sample.completion_ids), dtype=np.int32) + (len(sample.prompt_ids) - 1)


@dataclass(eq=False)
class Turn:
    """Continues `context` until an end token, a stop string or `sampling.max_new_tokens`."""

    key: Key
    context: np.ndarray
    sampling: SamplingConfig
    seed: int
    output: Progress = field(default_factory=Progress)
    """What the turn has sampled so far. It has a finish reason once the turn is over."""
    unrouted: int | None = None
    """How many of the context's last tokens still need routes. With None, a group's first sample gets them all."""
    expected_tokens: int = 0
    """A guess at its length, or 0 if there is none."""
    earlier_answers: Sequence[np.ndarray] = ()
    """Answers to the same context, from which the local engine drafts."""

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_new_tokens - len(self.output.tokens)

    def next_chunk(self, size: int, with_routes: bool = False) -> Chunk:
        ids = self.context
        sampling = self.sampling
        if tokens := self.output.tokens:
            ids = np.concatenate((ids, np.array(tokens, np.int32)))
            sampling = replace(sampling, max_new_tokens=self.tokens_left)
        routes_from = self._first_unrouted_position() if with_routes else None
        size = min(size, self.tokens_left)
        return Chunk(ids, len(tokens), size, sampling, self.seed, self.key, routes_from, self.earlier_answers)

    def extend(self, piece: Piece) -> None:
        self.output.extend(piece, sampled=True)
        if piece.has_stopped:
            self.output.finish_reason = "stop"
        elif self.tokens_left <= 0:
            self.output.finish_reason = "length"

    def _first_unrouted_position(self) -> int:
        last_position = len(self.context) - 1
        if self.output.routes:
            return last_position + len(self.output.routes)
        if self.unrouted is not None:
            return max(0, last_position - self.unrouted)
        is_first_of_group = self.key[1] == 0
        return 0 if is_first_of_group else last_position


class Channel(ABC):
    """One runner's way to an engine."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self.has_episodes = False
        """Whether later turns may continue finished ones, so that the cache should grow to keep them."""
        self.records_routes = False
        """Whether turns get the routes of a mixture of experts."""
        self.chunk_requests = 0
        self.prefill_tokens = 0
        """How many tokens the engine has had to read for this channel's turns."""
        self.sampled_tokens = 0
        self.sequence_passes = 0
        """Of the engine's counts with these names, what this channel's steps have added. A server reports neither."""

    @abstractmethod
    def start(self, turn: Turn) -> Future[None]:
        """Any thread may call this. The future is done when the turn is over, and cancelling it abandons the turn."""

    @abstractmethod
    def advance(self) -> None:
        """Lets generation make some progress."""

    @abstractmethod
    def drive(self, work: Callable[[], T]) -> T:
        """All ranks of the replica call this. The first runs `work`, and all get its result."""
