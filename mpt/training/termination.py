"""SIGTERM as a request to save and exit."""

import contextlib
import os
import signal
import threading


class Termination:
    """Catches SIGTERM inside `with`, unless that is off the main thread."""

    def __init__(self) -> None:
        self.is_requested, self._seen, self._undo = False, False, contextlib.ExitStack()
        self._pipe: int | None = None

    def __enter__(self) -> "Termination":
        if threading.current_thread() is threading.main_thread():
            self._pipe, wakeup = ends = os.pipe()
            for end in ends:
                os.set_blocking(end, False)
                self._undo.callback(os.close, end)
            self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False))
            self._undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self) or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe = None
        self._undo.close()

    def __call__(self, *_: object) -> None:
        self.is_requested = True

    def has_arrived(self) -> bool:
        """For another thread: Python runs no handler while the main thread waits in a collective."""
        if (pipe := self._pipe) is not None:
            with contextlib.suppress(OSError):
                self._seen |= signal.SIGTERM in os.read(pipe, 1 << 16)
        return self._seen


def _release_in_child() -> None:
    """A reward function's worker processes must still die when it terminates them."""
    if isinstance(signal.getsignal(signal.SIGTERM), Termination):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_release_in_child)
