"""All tokens of an episode as a tree, in which contexts share the tokens that they start with.

A token's number is its index in the first prompt followed by all later tokens, in the order of their arrival.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from mpt.rollout.turn import Piece, Progress

NO_TOKEN = -1
"""The parent of a context's first token."""


@dataclass(frozen=True)
class _Segment:
    """Tokens with consecutive numbers, each of which follows the one before it."""

    start: int
    parent: int
    ids: np.ndarray


class TokenTree:
    def __init__(self, prompt_ids: np.ndarray, progress: Progress) -> None:
        """`progress` receives every later token."""
        self._progress = progress
        self._size = len(prompt_ids)
        prompt = _Segment(0, NO_TOKEN, prompt_ids)
        self._segments = [prompt]
        # The segments that branch off each segment, by that one's start.
        self._children: dict[int, list[_Segment]] = defaultdict(list, {NO_TOKEN: [prompt]})

    def context(self, last: int) -> np.ndarray:
        """The ids from the root through the token with this number."""
        runs = [np.zeros(0, np.int32)]
        while last != NO_TOKEN:
            segment = self._segment_of(last)
            runs.append(segment.ids[: last + 1 - segment.start])
            last = segment.parent
        return np.concatenate(runs[::-1])

    def longest_match(self, parent: int, ids: np.ndarray) -> tuple[int, int]:
        """How many of `ids` the tree already has after `parent`, and the number of the last of those."""
        best = (0, parent)
        # Two turns can sample the same tokens after one context, so there can be several paths to try.
        paths = [(0, segment, segment.start) for segment in self._branches_after(parent)]
        if parent != NO_TOKEN:
            paths.append((0, self._segment_of(parent), parent + 1))
        while paths:
            matched, segment, first = paths.pop()
            count = _common_length(segment.ids[first - segment.start :], ids[matched:])
            if count and matched + count > best[0]:
                best = (matched + count, first + count - 1)
            for child in self._children.get(segment.start, ()):
                if first <= child.parent < first + count:
                    paths.append((matched + child.parent + 1 - first, child, child.start))
        return best

    def add_read(self, parent: int, ids: np.ndarray) -> int:
        """Adds those of `ids` that the tree lacks after `parent`, untrained. Returns the number of the last one."""
        matched, parent = self.longest_match(parent, ids)
        if matched == len(ids):
            return parent
        return self._add(parent, Piece.unsampled(ids[matched:].tolist()), sampled=False)

    def add_sampled(self, parent: int, piece: Piece) -> int:
        """Sampled tokens are never shared with another turn, since each draw is trained. Returns the last's number."""
        return self._add(parent, piece, sampled=True)

    def _add(self, parent: int, piece: Piece, sampled: bool) -> int:
        segment = _Segment(self._size, parent, np.array(piece.tokens, np.int32))
        self._children[self._start_of(parent)].append(segment)
        self._segments.append(segment)
        if parent != self._size - 1:
            self._progress.branches.append((len(self._progress.tokens), parent))
        self._progress.extend(piece, sampled)
        self._size += len(piece.tokens)
        return self._size - 1

    def _branches_after(self, parent: int) -> list[_Segment]:
        return [child for child in self._children.get(self._start_of(parent), ()) if child.parent == parent]

    def _start_of(self, token: int) -> int:
        return NO_TOKEN if token == NO_TOKEN else self._segment_of(token).start

    def _segment_of(self, token: int) -> _Segment:
        return self._segments[bisect_right(self._segments, token, key=lambda segment: segment.start) - 1]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
