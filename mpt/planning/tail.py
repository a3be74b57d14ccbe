"""How a replica's batch shrinks as answers end, and how many of them its cache lets run at once.

This follows the engine's scheduler in strides of many tokens: first come, first served, and when the cache is full the
newest sequences yield their pages and are read again later.
"""

from typing import NamedTuple

import numpy as np

from mpt.data.schedule import Lengths
from mpt.generation.cache import PAGE_SIZE, KVCache
from mpt.planning.costs import Work

STRIDES_PER_ANSWER = 8
STRIDES_PER_LONGEST_ANSWER = 64


class CacheShape(NamedTuple):
    """The bytes that a sequence takes on the fullest rank of a replica."""

    per_token: float
    per_windowed_token: float
    window: int
    per_sequence: int
    rows_per_tile: int
    """So many samples of a group read their prompt together."""

    @staticmethod
    def of(cache: KVCache) -> "CacheShape":
        window = cache.window
        return CacheShape(
            cache.entry_bytes / PAGE_SIZE,
            window.entry_bytes / PAGE_SIZE if window else 0,
            (cache.window_pages + 2) * PAGE_SIZE if window else 0,
            cache.states.entry_bytes if cache.states else 0,
            cache.rows_per_tile,
        )

    def sequence_bytes(self, tokens: int) -> float:
        """For a sequence that shares nothing. The engine keeps a page to spare for it."""
        tokens += -tokens % PAGE_SIZE + PAGE_SIZE
        return tokens * self.per_token + min(tokens, self.window) * self.per_windowed_token + self.per_sequence


class Course(NamedTuple):
    """A replica's generation. Each array has an entry per stride, and all but `steps` are means over its steps."""

    steps: np.ndarray
    rows: np.ndarray
    tokens: np.ndarray
    """The cached tokens that a layer with full attention reads."""
    windowed_tokens: np.ndarray
    prefills: list[Work]
    """The prompts, and the sequences that lost their pages."""


def slowest_shares(samples: Lengths, replicas: int) -> list[Lengths]:
    """The replicas that can be the last to finish: the one with the longest answer, and the one that reads most."""
    groups = int(samples.groups[-1]) + 1
    edges = groups * np.arange(replicas + 1) // replicas
    owners = edges.searchsorted(samples.groups, "right") - 1
    reads = np.bincount(owners, samples.pairs)
    with_longest = np.unique(owners[samples.own == samples.own.max()])
    candidates = {int(reads.argmax()), int(with_longest[reads[with_longest].argmax()])}
    return [samples[owners == replica] for replica in sorted(candidates)]


def follow(samples: Lengths, cache: CacheShape, budget: float, max_batch: int) -> Course:
    """Simulates one replica on these samples, with a cache of `budget` bytes."""
    groups, prompts, left = samples.groups, samples.shared.astype(float), samples.own.astype(float)
    done = np.zeros(len(left))
    stride = max(1.0, left.mean() / STRIDES_PER_ANSWER, left.max() / STRIDES_PER_LONGEST_ANSWER)
    strides, prefills = [], []
    running = 0
    while len(left):
        near = slice(max_batch)
        opens_group = np.ones(len(groups[near]), bool)
        opens_group[1:] = groups[near][1:] != groups[near][:-1]
        # This is each sequence's length halfway through the stride.
        own = done[near] + np.minimum(left[near], stride) / 2
        in_window = np.minimum(own + prompts[near], cache.window)
        held = (own + prompts[near] * opens_group) * cache.per_token
        held += in_window * cache.per_windowed_token + cache.per_sequence
        count = max(1, int(held.cumsum().searchsorted(budget, "right")))
        if count > running:
            lengths = (done[near] + prompts[near] * opens_group)[running:count]
            prefills.append(Work(lengths.sum(), 0, (lengths**2).sum() / 2))

        has_queue = count < len(left)
        advance = np.minimum(left[:count], stride)
        # A sample that waits takes the place of one that ends.
        steps = advance.mean() if has_queue else advance.max()
        prompt_reads = prompts[:count] * np.maximum(opens_group[:count], 1 / cache.rows_per_tile)
        strides.append((steps, advance.sum(), advance @ (own[:count] + prompt_reads), advance @ in_window[:count]))

        done[:count] += advance
        left[:count] -= advance
        is_live = left > 0
        running = int(is_live[:count].sum())
        groups, prompts, done, left = groups[is_live], prompts[is_live], done[is_live], left[is_live]
    steps, *totals = np.array(strides).T
    rows, tokens, windowed_tokens = (total / steps for total in totals)
    return Course(steps, rows, tokens, windowed_tokens, prefills)
