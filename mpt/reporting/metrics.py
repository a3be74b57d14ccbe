"""Means and sums over all ranks."""

import math
from collections.abc import Iterable, Mapping

import torch

from mpt.parallel.axis import Axis

Metrics = dict[str, float | None]


def means(values: Mapping[str, Iterable[float | None]], ranks: Axis | None = None) -> Metrics:
    """The mean of each name's values over all ranks. None is left out, and is the mean of no values."""
    known = {name: [float(value) for value in each if value is not None] for name, each in values.items()}
    ranks = ranks or Axis()
    own = {name: (math.fsum(each), len(each)) for name, each in known.items()}
    totals = ranks.reduce_objects(own, _add_by_name)
    return {name: total / count if count else None for name, (total, count) in totals.items()}


def _add_by_name(shares: list[dict[str, tuple[float, int]]]) -> dict[str, tuple[float, int]]:
    added = {}
    for name in _names_in(shares):
        totals, counts = zip(*(share[name] for share in shares if name in share), strict=True)
        added[name] = math.fsum(totals), sum(counts)
    return added


def _names_in(shares: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for share in shares for name in share))


class NamedSums:
    """Sums numbers by name over ranks that may each have other names, with one small all-reduce on the host.

    Python objects travel only when a rank brings a name for the first time.
    """

    def __init__(self, ranks: Axis) -> None:
        self.ranks = ranks
        self._names: dict[str, None] = {}

    def __call__(self, own: Mapping[str, float]) -> dict[str, float]:
        """Every rank calls this, and gets the total of each name that any of them has this time."""
        if self.ranks.size == 1:
            return dict(own)
        rows = [(own.get(name, 0.0), name in own) for name in self._names]
        new_names = own.keys() - self._names.keys()
        summed = self.ranks.sum_(torch.tensor([*rows, (0.0, len(new_names))], dtype=torch.float64))
        *totals, (_, unknown) = summed.tolist()
        if unknown:
            self._names |= dict.fromkeys(self.ranks.reduce_objects(list(own), _names_in))
            return self(own)
        return {name: total for name, (total, holders) in zip(self._names, totals, strict=True) if holders}
