"""Lays samples out as one run of tokens, with each prompt stored once.

A prompt's last token is repeated at the head of each of its samples. So every scored row predicts exactly one
token, and a completion of n tokens takes n rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from mpt.data.sample import Sample
from mpt.data.schedule import Lengths

NO_TARGET = -1


@dataclass(frozen=True)
class Pack:
    """Key j is visible to query i exactly when `j <= i < end[j]`."""

    ids: np.ndarray
    positions: np.ndarray
    end: np.ndarray
    scored_rows: np.ndarray
    targets: np.ndarray
    """The token that each scored row predicts."""
    padding: int
    """The number of last rows that belong to no sample. Each sees only itself."""


def pack_samples(samples: Sequence[Sample], row_multiple: int = 1) -> Pack:
    """Pads to a multiple of `row_multiple` rows. A pack without samples still has that many."""
    used = Lengths.of(samples).total
    length = max(1, used)
    length += -length % row_multiple
    ids = np.zeros(length, np.int64)
    positions = np.zeros(length, np.int64)
    end = np.arange(1, length + 1)
    targets = np.full(length, NO_TARGET)
    row = 0
    for _, group in groupby(samples, lambda sample: sample.group):
        members = list(group)
        prefix = members[0].prompt_ids[:-1]
        shared = slice(row, row + len(prefix))
        ids[shared] = prefix
        positions[shared] = np.arange(len(prefix))
        row = shared.stop
        for sample in members:
            own = slice(row, row + len(sample.completion_ids))
            ids[own] = np.concatenate((sample.prompt_ids[-1:], sample.completion_ids))[:-1]
            positions[own] = _own_positions(sample, len(prefix))
            end[own] = own.start + _own_ends(sample)
            targets[own] = np.where(sample.loss_mask, sample.completion_ids, NO_TARGET)
            row = own.stop
        end[shared] = row
    scored_rows = np.flatnonzero(targets != NO_TARGET)
    return Pack(ids, positions, end, scored_rows, targets[scored_rows], length - used)


def _own_positions(sample: Sample, first_position: int) -> np.ndarray:
    positions = np.arange(first_position, first_position + len(sample.completion_ids))
    if sample.position_resets is not None:
        starts, lengths = _documents(sample.position_resets, len(positions))
        offsets = np.where(starts > 0, starts + first_position, 0)
        positions -= np.repeat(offsets, lengths)
    return positions


def _own_ends(sample: Sample) -> np.ndarray | int:
    """Where each of the sample's own rows stops being visible, counted from the first of them."""
    if sample.attention_resets is None:
        return len(sample.completion_ids)
    starts, lengths = _documents(sample.attention_resets, len(sample.completion_ids))
    return np.repeat(starts + lengths, lengths)


def _documents(resets: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each stretch between resets."""
    # A completion token's own row comes one after the row that predicts it.
    starts = np.concatenate(([0], resets + 1))
    return starts, np.diff(starts, append=rows)
