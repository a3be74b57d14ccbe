"""Decides which sequences decode next. It reads no clock and no device, so all ranks decide alike."""

from collections import deque
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.generation.cache import KVCache, pages_for


@dataclass(eq=False)
class Prefix:
    """A prompt but for its last token: read and stored once for all the sequences that continue it."""

    ids: np.ndarray
    pages: list[int] = field(default_factory=list)
    users: int = 0


@dataclass(eq=False)
class Generation:
    """One sample in the making."""

    prompt_ids: np.ndarray
    sampling: SamplingConfig
    seed: int
    stop_ids: frozenset[int]
    prefix: Prefix = field(default_factory=lambda: Prefix(np.empty(0, np.int64)))
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    pages: list[int] = field(default_factory=list)
    generated: int = 0
    """So many of the prompt's last tokens are earlier output of this sample."""
    prefill_tokens: int = 0
    """The tokens that prefill has computed on this sample's account. A shared prompt counts for one of its samples."""
    cached_tokens: int = 0
    """The prompt tokens that were found in the cache when this sample was first admitted."""

    @property
    def all_ids(self) -> np.ndarray:
        return np.concatenate((self.prompt_ids, np.array(self.tokens, np.int64)))

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.tokens)

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.prompt_ids[-1])

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_new_tokens - len(self.tokens)

    @property
    def own_length(self) -> int:
        """Tokens in its own pages. The last token is not among them: the next step writes it."""
        return len(self.prompt_ids) + len(self.tokens) - 1 - len(self.prefix.ids)

    def pages_missing(self, steps: int) -> int:
        return max(0, pages_for(self.own_length + min(steps, self.tokens_left)) - len(self.pages))

    @property
    def most_pages(self) -> int:
        """Enough to finish alone, wherever the border between its prefix and its own pages lies."""
        return pages_for(len(self.prompt_ids) + self.sampling.max_new_tokens) + 1


@dataclass
class Unread:
    """What the sequences that were just admitted lack in the cache."""

    prefixes: list[Prefix] = field(default_factory=list)
    tails: list[Generation] = field(default_factory=list)
    """Sequences with tokens of their own from before a preemption, or from an earlier request."""

    def __bool__(self) -> bool:
        return bool(self.prefixes or self.tails)


class Scheduler:
    """First come, first served. When pages run out the newest sequence yields its own, and is read again later."""

    def __init__(self, cache: KVCache, max_batch: int) -> None:
        self.cache, self.max_batch = cache, max_batch
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        self.preemptions = 0
        self._prefixes: WeakValueDictionary[tuple[str | None, bytes], Prefix] = WeakValueDictionary()

    def prefix_of(self, ids: np.ndarray, salt: str | None) -> Prefix:
        """The same object for all sequences that differ in their last token at most."""
        return self._prefixes.setdefault((salt, ids[:-1].tobytes()), Prefix(ids[:-1]))

    def demand(self) -> int:
        """Pages with which nothing would wait for memory."""
        live = [*self.running, *self.waiting]
        prefixes = sorted((pages_for(len(prefix.ids)) for prefix in {each.prefix for each in live}), reverse=True)
        own = sorted((each.most_pages - pages_for(len(each.prefix.ids)) for each in live), reverse=True)
        return sum(prefixes[: self.max_batch]) + sum(own[: self.max_batch])

    def schedule(self, steps: int) -> Unread:
        """Gives the running sequences pages for `steps` tokens and admits more. Returns what must be read first."""
        served = 0
        while served < len(self.running):
            generation = self.running[served]
            if len(self.cache.free) < (missing := generation.pages_missing(steps)):
                self.preempt_newest()
                self.preemptions += 1
            else:
                generation.pages += self.cache.take(missing)
                served += 1
        return self._admit(steps) if self.waiting else Unread()

    def preempt_newest(self) -> None:
        generation = self.running.pop()
        self._release(generation)
        self.waiting.appendleft(generation)

    def retire_finished(self) -> None:
        for generation in self.running:
            if generation.finish_reason:
                self._release(generation)
        self.running = [generation for generation in self.running if not generation.finish_reason]

    def _release(self, generation: Generation) -> None:
        prefix = generation.prefix
        prefix.users -= 1
        for holder in (generation,) if prefix.users else (generation, prefix):
            self.cache.free += holder.pages
            holder.pages = []

    def _admit(self, steps: int) -> Unread:
        unread = Unread()
        # A page in hand for each sequence that will still grow, so that a newcomer is not preempted at once.
        headroom = sum(each.pages_missing(each.tokens_left) > 0 for each in self.running)
        while self.waiting and len(self.running) < self.max_batch:
            generation = self.waiting[0]
            prefix, own_pages = generation.prefix, generation.pages_missing(steps)
            # Counted as a user first, so that no eviction takes the prefix away.
            prefix.users += 1
            prefix_pages = pages_for(len(prefix.ids)) - len(prefix.pages)
            if len(self.cache.free) < prefix_pages + own_pages + headroom:
                self._release(generation)
                break
            if prefix_pages:
                prefix.pages = self.cache.take(prefix_pages)
                unread.prefixes.append(prefix)
                generation.prefill_tokens += len(prefix.ids)
            elif not generation.tokens:
                generation.cached_tokens = len(prefix.ids)
            if generation.own_length and not generation.pages:
                unread.tails.append(generation)
                generation.prefill_tokens += generation.own_length
            generation.pages += self.cache.take(own_pages)
            headroom += generation.pages_missing(generation.tokens_left) > 0
            self.running.append(self.waiting.popleft())
        return unread
