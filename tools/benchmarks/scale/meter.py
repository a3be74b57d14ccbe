"""Counts what this process does in each phase of a job, apart from the work of simulating the other ranks."""

import contextlib
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil


class Meter:
    """Make only one in a process, since its audit hook cannot be removed."""

    def __init__(self, folder: Path) -> None:
        """Only the files in `folder` count as opened."""
        self.folder = str(folder)
        self._counts: dict[str | None, Counter[str]] = defaultdict(Counter)
        self._phase: str | None = None
        self._thread = threading.local()
        self._last = _process_totals()
        sys.addaudithook(self._audit)

    def add(self, name: str, amount: float = 1) -> None:
        if not getattr(self._thread, "is_paused", False):
            self._counts[self._phase][name] += amount  # type: ignore[assignment]

    def begin(self, phase: str | None) -> None:
        """Ends the phase before. With None, nothing is counted."""
        now = _process_totals()
        self._counts[self._phase].update({name: now[name] - self._last[name] for name in now})
        self._phase = phase
        self._last = now

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out what this thread does meanwhile. Other threads are still counted."""
        if getattr(self._thread, "is_paused", False):
            yield
            return
        before = _thread_totals()
        self._thread.is_paused = True
        try:
            yield
        finally:
            self._thread.is_paused = False
            for name, total in _thread_totals().items():
                self.add(name, before[name] - total)

    def take(self) -> dict[str, Counter[str]]:
        self.begin(None)
        counts, self._counts = self._counts, defaultdict(Counter)
        return {phase: each for phase, each in counts.items() if phase}

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).startswith(self.folder):
            self.add("opens")
        elif event == "mmap.__new__":
            self.add("read", arguments[1])


def _process_totals() -> dict[str, float]:
    transferred = psutil.Process().io_counters()
    return {"read": transferred.read_chars, "written": transferred.write_chars, "seconds": time.process_time()}


def _thread_totals() -> dict[str, float]:
    fields = Path("/proc/thread-self/io").read_text().split()
    return {"read": int(fields[1]), "written": int(fields[3]), "seconds": time.thread_time()}
