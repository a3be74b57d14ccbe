"""Means over all ranks, and the time that each phase takes."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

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


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)
        self.phase = "load"
        """The latest to have begun, which failures name. Phases that are no part of a step set it directly."""

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self.phase, start = phase, time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.seconds[f"time/{phase}"] += time.perf_counter() - start

    def take(self) -> dict[str, float]:
        """The phases since the last call, and their sum."""
        seconds, self.seconds = self.seconds, defaultdict(float)
        return {"time/step": sum(seconds.values()), **seconds}
