"""Samples as a few flat arrays, which is how they travel between ranks.

The fields are read from the `Sample` dataclass, so a new array or scalar field travels with no change here. Fields of
other types, such as the data's columns, stay behind, except for the reward's terms.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, get_type_hints

import numpy as np

from mpt.data.sample import RewardTerm, Sample

_TYPES = get_type_hints(Sample)
ARRAY_FIELDS = [name for name, kind in _TYPES.items() if kind in (np.ndarray, np.ndarray | None)]
SCALAR_FIELDS = [name for name, kind in _TYPES.items() if kind in (bool, int, float, str, int | None, float | None)]


@dataclass(frozen=True)
class JoinedArrays:
    """One array field of many samples. An array that several samples hold, such as a group's prompt, is stored once."""

    values: np.ndarray
    offsets: np.ndarray
    """Where each distinct array starts in `values`, and where the last one stops."""
    choices: np.ndarray
    """The number of each sample's array, or -1 if the sample has none."""

    @staticmethod
    def of(arrays: Sequence[np.ndarray | None]) -> "JoinedArrays":
        distinct = {id(array): array for array in arrays if array is not None}
        numbers = {identity: number for number, identity in enumerate(distinct)}
        # An empty array may have any type and trailing shape, which must not spread to the others.
        filled = [array for array in distinct.values() if len(array)]
        values = np.concatenate(filled) if filled else next(iter(distinct.values()), np.zeros(0))
        offsets = np.cumsum([0, *map(len, distinct.values())])
        return JoinedArrays(values, offsets, np.array([numbers.get(id(array), -1) for array in arrays], np.int32))

    def split(self) -> list[np.ndarray | None]:
        distinct = [self.values[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        return [distinct[number] if number >= 0 else None for number in self.choices.tolist()]


@dataclass(frozen=True)
class FlatSamples:
    """The first two tables are keyed by the name of the field."""

    arrays: dict[str, JoinedArrays]
    scalars: dict[str, np.ndarray]
    reward_terms: dict[int, list[RewardTerm]]
    """By the sample's place. Most runs have none."""


def flatten(samples: Sequence[Sample], without: Collection[str] = ()) -> FlatSamples:
    """`without` names optional arrays that stay behind."""

    def column(name: str) -> list[Any]:
        return [getattr(sample, name) for sample in samples]

    arrays = {name: JoinedArrays.of(column(name)) for name in ARRAY_FIELDS if name not in without}
    scalars = {name: np.array(column(name)) for name in SCALAR_FIELDS}
    return FlatSamples(arrays, scalars, {place: terms for place, terms in enumerate(column("reward_terms")) if terms})


def unflatten(flat: FlatSamples) -> list[Sample]:
    """The samples' arrays are views of those in `flat`."""
    columns: dict[str, list[Any]] = {name: joined.split() for name, joined in flat.arrays.items()}
    columns |= {name: values.tolist() for name, values in flat.scalars.items()}
    samples = [Sample(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
    for place, terms in flat.reward_terms.items():
        samples[place].reward_terms = terms
    return samples
