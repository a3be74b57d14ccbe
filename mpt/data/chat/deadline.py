"""Interrupts Python code that runs for too long, on any thread. Signals reach only the main one."""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator

_TICK_SECONDS = 0.25


class Overdue(BaseException):
    """Raised inside the code that ran for too long. It passes through `except Exception`."""


class _Monitor:
    """Counts ticks instead of reading a clock, so that time in which the process was suspended does not count."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._ticks_left: dict[int, float] = {}
        self._is_running = False

    def watch(self, thread: int, seconds: float) -> None:
        with self._lock:
            self._ticks_left[thread] = seconds / _TICK_SECONDS
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, daemon=True).start()

    def release(self, thread: int) -> None:
        with self._lock:
            self._ticks_left.pop(thread, None)

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if not self._ticks_left:
                    self._is_running = False
                    return
                self._ticks_left = {thread: ticks - 1 for thread, ticks in self._ticks_left.items()}
                for thread in [thread for thread, ticks in self._ticks_left.items() if ticks < 0]:
                    del self._ticks_left[thread]
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))


_monitor = _Monitor()


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Catch `Overdue` outside the `with` statement, since it can arrive while that ends."""
    thread = threading.get_ident()
    _monitor.watch(thread, seconds)
    try:
        yield
    finally:
        _monitor.release(thread)
