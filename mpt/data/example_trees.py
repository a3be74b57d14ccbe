"""Joins the sequences of a chat into trees, so that what they share is computed once."""

import math
from collections.abc import Sequence

import numpy as np

from mpt.data.chat.encoding import Tokens
from mpt.data.sample import Sample
from mpt.data.tree import NO_PARENT


def join_sequences(sequences: Sequence[Tokens], group: int, most_tokens: float = math.inf) -> list[Sample]:
    """Trees that train what the sequences train. A sequence that would take one over `most_tokens` starts the next."""
    trees = [_Tree(sequences[0])]
    for tokens in sequences[1:]:
        shared = trees[-1].shared_length(tokens)
        if trees[-1].size + len(tokens.ids) - shared <= most_tokens:
            trees[-1].add(tokens, shared)
        else:
            trees.append(_Tree(tokens))
    return [tree.sample(group) for tree in trees]


class _Tree:
    """Each sequence branches off the one before it, which has the most in common with it as a chat goes on."""

    def __init__(self, first: Tokens) -> None:
        self.size = 0
        self._prompt_length = max(1, int(first.trained.argmax()))
        self._ids: list[np.ndarray] = []
        self._parents: list[np.ndarray] = []
        self._trained_indices: list[np.ndarray] = []
        # These three describe the latest sequence: its tokens, their indices, and which can be trained no further.
        self._path_ids = first.ids
        self._path = np.zeros(0, np.int64)
        self._is_closed = np.zeros(0, bool)
        self.add(first, shared=0)
        self._is_closed[: self._prompt_length] = True

    def shared_length(self, tokens: Tokens) -> int:
        """A token that two sequences train counts twice in the loss, so they cannot share it."""
        common = slice(min(len(tokens.ids), len(self._path)))
        is_new = (tokens.ids[common] != self._path_ids[common]) | (tokens.trained[common] & self._is_closed[common])
        return int(np.append(is_new, True).argmax())

    def add(self, tokens: Tokens, shared: int) -> None:
        added = len(tokens.ids) - shared
        self._path_ids = tokens.ids
        self._path = np.concatenate((self._path[:shared], np.arange(self.size, self.size + added)))
        self._is_closed = np.concatenate((self._is_closed[:shared], np.zeros(added, bool))) | tokens.trained
        self._ids.append(tokens.ids[shared:])
        self._parents.append(np.append(NO_PARENT, self._path)[shared:-1])
        # Nothing predicts a sequence's first token.
        self._trained_indices.append(self._path[1:][tokens.trained[1:]])
        self.size += added

    def sample(self, group: int) -> Sample:
        ids, parents, start = np.concatenate(self._ids), np.concatenate(self._parents), self._prompt_length
        trained = np.zeros(self.size, bool)
        trained[np.concatenate(self._trained_indices)] = True
        return Sample(ids[:start], ids[start:], trained[start:], group, parents=parents[start:])
