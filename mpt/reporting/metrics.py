"""Means over all ranks."""

import math
from collections.abc import Iterable, Mapping

from mpt.parallel.axis import Axis

Metrics = dict[str, float | None]


def means(values: Mapping[str, Iterable[float | None]], ranks: Axis | None = None) -> Metrics:
    """The mean of each name's values over all ranks. None is left out, and is the mean of no values."""
    known = {name: [float(value) for value in each if value is not None] for name, each in values.items()}
    shares = (ranks or Axis()).gather_objects({name: (math.fsum(each), len(each)) for name, each in known.items()})
    result: Metrics = {}
    for name in dict.fromkeys(name for share in shares for name in share):
        totals, counts = zip(*(share[name] for share in shares if name in share), strict=True)
        result[name] = math.fsum(totals) / sum(counts) if sum(counts) else None
    return result
