"""A wall-clock limit for code that must stay on the main thread and may use SIGALRM itself."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from mpt.errors import UsageError

GRACE_SECONDS = 10.0
_RETRY_SECONDS = 0.05
_LONGEST_SECONDS = 1e8  # Timers overflow on infinity.


class _Expired(BaseException):
    """Passes through `except Exception`."""


def call_with_time_limit(function: Callable[[], object], seconds: float, message: Callable[[], str]) -> None:
    """Raises `UsageError(message())` if the call overruns.

    An overdue call is interrupted again and again. If it still has not ended after `GRACE_SECONDS`, nothing short of
    ending the process can stop it, so the message is printed and the process exits.
    """
    seconds = min(seconds, _LONGEST_SECONDS)
    deadline = time.monotonic() + seconds
    interruptible = threading.current_thread() is threading.main_thread()
    caller, finished = threading.get_ident(), threading.Event()
    running = False

    def interrupt(*_: object) -> None:
        if running and time.monotonic() >= deadline:
            raise _Expired

    def watch() -> None:
        finished.wait(seconds)
        give_up = time.monotonic() + GRACE_SECONDS
        while not finished.wait(_RETRY_SECONDS):
            if time.monotonic() > give_up:
                print(f"{message()} It could not be interrupted, so the process ends.", file=sys.stderr, flush=True)
                os._exit(1)
            if interruptible:
                signal.pthread_kill(caller, signal.SIGVTALRM)

    watchdog = threading.Thread(target=watch, name="reward time limit", daemon=True)
    with _on_cpu_timer(interrupt, seconds) if interruptible else contextlib.nullcontext():
        watchdog.start()
        try:
            running = True
            function()
        except (_Expired, Exception) as error:
            running = False
            if time.monotonic() < deadline:
                raise
            raise UsageError(message()) from error
        finally:
            running = False
            finished.set()
            watchdog.join()
    if time.monotonic() >= deadline:
        raise UsageError(message())


@contextlib.contextmanager
def _on_cpu_timer(handler: Callable[..., None], seconds: float) -> Iterator[None]:
    """A runaway regex or power holds the GIL, so no thread can signal it. The kernel's CPU timer can."""
    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _RETRY_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_DFL)
