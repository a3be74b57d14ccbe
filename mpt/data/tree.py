"""A sample as rows: the prefix that its group shares, and the branches that are its own.

Tokens are numbered through the prompt and then the completion. Each token that has a parent takes one row, which holds
the parent and predicts the token. So a token is repeated for each child after its first, and a leaf is in no row.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpt.data.sample import Sample
from mpt.errors import require

NO_PARENT = -1
SHARED = -1
"""Stands for the group's shared rows where a branch is named."""


class Branch(NamedTuple):
    """The rows that predict the tokens from `start` to `stop`. Each row sees the ones before it."""

    start: int
    stop: int
    parent: int
    """The token in the first row."""
    depth: int
    """The position of the first row, which is the number of earlier rows that it sees."""
    source: int
    """The earlier branch that it grows from, or `SHARED`. It sees that one's rows below its own depth."""


def shared_rows(samples: Sequence[Sample]) -> int:
    """The length of the prompts' common prefix, short of the last token of any."""
    if not samples:
        return 0
    first = samples[0].prompt_ids
    length = max(0, len(first) - 1)
    for sample in samples:
        if sample.prompt_ids is first:
            continue
        length = min(length, max(0, len(sample.prompt_ids) - 1))
        differences = np.flatnonzero(sample.prompt_ids[:length] != first[:length])
        if len(differences):
            length = int(differences[0])
    return length


def branches(sample: Sample, shared: int) -> list[Branch]:
    """The sample's rows after the first `shared`, in the order of its tokens. A branch can be empty."""
    prompt_length = len(sample.prompt_ids)
    length = prompt_length + len(sample.completion_ids)
    if sample.parents is None and prompt_length:
        return [Branch(shared + 1, length, shared, shared, SHARED)]

    parents = _checked_parents(sample)
    jumps = np.flatnonzero(parents != np.arange(prompt_length - 1, length - 1))
    starts = jumps + prompt_length
    stops = [*starts.tolist(), length]
    # The first branch goes on from the shared rows. Each later one starts where a token does not follow the one before.
    found = [Branch(shared + 1, stops[0], shared, shared, SHARED)]
    sources = starts.searchsorted(parents[jumps], "right")
    for start, stop, parent, source in zip(stops, stops[1:], parents[jumps].tolist(), sources.tolist(), strict=False):
        if parent == NO_PARENT:
            found.append(Branch(start + 1, stop, start, 0, SHARED))
        elif parent <= shared:
            found.append(Branch(start, stop, parent, parent, SHARED))
        else:
            depth = found[source].depth + parent - found[source].start + 1
            found.append(Branch(start, stop, parent, depth, source))
    return found


def paths(sample: Sample) -> Iterator[Sample]:
    """The tokens of each path from a root to a leaf, as a chain. A token is trained in the first path that has it."""
    if sample.parents is None:
        yield sample
        return
    prompt_length = len(sample.prompt_ids)
    ids = np.concatenate((sample.prompt_ids, sample.completion_ids))
    parents = [*range(NO_PARENT, prompt_length - 1), *sample.parents.tolist()]
    is_left = np.concatenate((np.zeros(prompt_length, bool), sample.loss_mask))
    for leaf in np.setdiff1d(np.arange(prompt_length, len(ids)), sample.parents).tolist():
        upwards = [leaf]
        while parents[upwards[-1]] != NO_PARENT:
            upwards.append(parents[upwards[-1]])
        path = np.array(upwards[::-1])
        yield Sample(ids[path[:1]], ids[path[1:]], is_left[path[1:]], sample.group, is_rejected=sample.is_rejected)
        is_left[path] = False


def _checked_parents(sample: Sample) -> np.ndarray:
    own_indices = np.arange(len(sample.completion_ids)) + len(sample.prompt_ids)
    parents = own_indices - 1 if sample.parents is None else sample.parents
    require(
        parents.shape == own_indices.shape and ((parents >= NO_PARENT) & (parents < own_indices)).all(),
        "A sample's parents must give each completion token an earlier token, or -1.",
    )
    require(
        not sample.loss_mask[parents == NO_PARENT].any(),
        "A token that opens a context cannot be trained, because nothing predicts it.",
    )
    return parents
