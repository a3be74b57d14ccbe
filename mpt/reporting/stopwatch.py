"""Where a step's time goes, on the first rank and on the slowest."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch

from mpt.parallel.axis import Axis

T = TypeVar("T")


class _Times(NamedTuple):
    """The seconds by phase of a run of ranks."""

    first: dict[str, float]
    slowest: dict[str, float]
    least_wait: tuple[float, int]
    """The shortest wait, and its rank."""

    @staticmethod
    def combine(runs: list["_Times"]) -> "_Times":
        phases = dict.fromkeys(phase for run in runs for phase in run.slowest)
        slowest = {phase: max(run.slowest.get(phase, 0.0) for run in runs) for phase in phases}
        return _Times(runs[0].first, slowest, min(run.least_wait for run in runs))


class Stopwatch:
    def __init__(self, device: torch.device, ranks: Axis | None = None) -> None:
        self.device = device
        self.ranks = ranks or Axis()
        self.phase = "load"
        """The phase that began last, which error messages name. Phases outside a step set it directly."""
        self._seconds: dict[str, float] = defaultdict(float)
        self._step_start: float | None = None

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """Phases do not nest. A step starts with its first one."""
        self.phase = phase
        start = time.perf_counter()
        if self._step_start is None:
            self._step_start = start
        with torch.profiler.record_function(f"mpt/{phase}"):
            yield
            if self.device.type == "cuda":
                # The other streams may be gathering weights, which the next phase overlaps.
                torch.cuda.current_stream(self.device).synchronize()
        self._seconds[phase] += time.perf_counter() - start

    def timing(self, phase: str, items: Iterable[T]) -> Iterator[T]:
        """Counts the work of producing each item toward `phase`, but not what the caller then does with it."""
        iterator = iter(items)
        while True:
            with self(phase):
                produced = list(itertools.islice(iterator, 1))
            if not produced:
                return
            yield produced[0]

    def move(self, seconds: float, source: str, target: str) -> None:
        """Makes a part of one phase a phase of its own."""
        self._seconds[source] -= seconds
        self._seconds[target] += seconds

    def wait_for(self, ranks: Axis) -> None:
        """Keeps the time that slower ranks take out of the phase that follows."""
        with self("wait"):
            ranks.barrier()

    def take(self) -> dict[str, float]:
        """Ends the step, on all ranks together. The first rank's phases add up to `time/step`."""
        self.wait_for(self.ranks)
        assert self._step_start is not None
        own = dict(self._seconds)
        own["other"] = max(0.0, time.perf_counter() - self._step_start - sum(own.values()))
        self.reset()

        first, slowest, (_, least_waiting) = self.ranks.reduce_objects(
            _Times(own, own, (own["wait"], self.ranks.rank)), _Times.combine
        )
        times = {"time/step": sum(first.values())} | {f"time/{phase}": seconds for phase, seconds in first.items()}
        if self.ranks.size > 1:
            times |= {f"time/slowest/{phase}": seconds for phase, seconds in slowest.items()}
            # The rank that all others wait for is the one that waits least.
            times["perf/slowest_rank"] = least_waiting
        return times

    def reset(self) -> None:
        """Forgets a step that did not finish."""
        self._seconds = defaultdict(float)
        self._step_start = None
