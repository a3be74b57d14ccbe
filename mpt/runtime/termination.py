"""SIGTERM and Ctrl-C as requests to save and exit."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
ECHO_SECONDS = 0.1
"""Signals this close together are one request: launchers such as timeout signal both a process and its group."""


def stop_error(number: int) -> BaseException:
    """What Python code expects of this signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def signal_name(number: int) -> str:
    return "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name


class Request:
    """What the signals so far ask for."""

    def __init__(self) -> None:
        self.signal = 0
        """The first signal that came, or 0."""
        self.since = 0.0
        self.is_urgent = False
        """Whether to exit at once, without saving."""

    def note(self, number: int) -> None:
        if not self.signal:
            # The time is set first, so that no other thread sees the signal without it.
            self.since = time.monotonic()
            self.signal = number
        # torchrun passes a second Ctrl-C on as SIGTERM. Schedulers repeat SIGTERM, which is no reason to hurry.
        elif self.signal == signal.SIGINT and time.monotonic() - self.since > ECHO_SECONDS:
            self.is_urgent = True


class Termination:
    """Catches the signals inside `with`, unless that is off the main thread.

    `can_drop_step` says whether the step under way may be given up, because the one before can still be saved.
    """

    def __init__(self, speaks: bool, can_drop_step: Callable[[], bool]) -> None:
        self.request = Request()
        self.speaks = speaks
        self.can_drop_step = can_drop_step
        self._polled = Request()
        self._undo = contextlib.ExitStack()
        self._pipe: int | None = None
        self._had_ended_child = _has_ended_child()

    def __enter__(self) -> "Termination":
        if threading.current_thread() is threading.main_thread():
            # Python writes the number of each signal to this pipe at once, for `poll` to read.
            read_end, write_end = os.pipe()
            self._pipe = read_end
            for end in (read_end, write_end):
                os.set_blocking(end, False)
                self._undo.callback(os.close, end)
            previous_wakeup = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
            self._undo.callback(signal.set_wakeup_fd, previous_wakeup)
            for number in STOP_SIGNALS:
                self._catch(number, self)
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe = None
        self._undo.close()

    def __call__(self, number: int, _: object) -> None:
        is_first = not self.request.signal
        self.request.note(number)
        if self.request.is_urgent:
            raise KeyboardInterrupt
        if is_first:
            if number == signal.SIGINT and self.speaks:
                # This handler may have interrupted a call of `print`, so it cannot make one.
                os.write(2, b"\nSaving at the end of this step. Press Ctrl-C again to exit at once, without saving.\n")
            self._catch(signal.SIGCHLD, self._drop_spoiled_step)
            if _has_ended_child() and not self._had_ended_child:
                self._drop_spoiled_step()

    def poll(self) -> Request:
        """Lets another thread see the signals. Python runs no handler while the main thread waits in a collective."""
        pipe = self._pipe
        if pipe is not None:
            with contextlib.suppress(OSError):
                for number in os.read(pipe, 1 << 16):
                    if number in STOP_SIGNALS:
                        self._polled.note(number)
        return self._polled

    def _catch(self, number: int, handler: Callable[..., None]) -> None:
        previous_handler = signal.signal(number, handler) or signal.SIG_DFL
        self._undo.callback(signal.signal, number, previous_handler)

    def _drop_spoiled_step(self, *_: object) -> None:
        """The signal also reaches the processes that a reward or a tool runs. Their death must not become a score."""
        if self.can_drop_step():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            raise stop_error(self.request.signal)


def _has_ended_child() -> bool:
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


def _release_in_child() -> None:
    """A reward function's worker processes must still die when it terminates them."""
    if isinstance(signal.getsignal(signal.SIGTERM), Termination):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_release_in_child)
