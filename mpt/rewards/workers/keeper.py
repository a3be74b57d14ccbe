"""The process between the trainer and a worker. It sees to it that nothing which the worker starts is left behind."""

import contextlib
import ctypes
import os
import signal
import time
from typing import NoReturn

import psutil

END_SIGNAL = signal.SIGUSR1
"""The trainer sends this to have the worker killed."""
BLOCKED_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD, END_SIGNAL}
"""The keeper is started with these blocked, so that none can end it before it is ready."""
_POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main(trainer: int, descriptor: int) -> None:
    """`descriptor` is the worker's end of its connection to the trainer."""
    # Orphans become children of this process, even those that have left the worker's session.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if worker := os.fork():
        os.close(descriptor)
        _keep(worker, trainer)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A function that signals its own process group must not hit the keeper.
    os.setpgid(0, 0)
    from mpt.rewards.workers.worker import serve

    serve(descriptor)


def _keep(worker: int, trainer: int) -> NoReturn:
    """Exits with the worker's status as a shell gives it: 128 plus the number of a signal that ended it."""
    status = None
    while status is None and os.getppid() == trainer:
        received = signal.sigtimedwait({signal.SIGCHLD, END_SIGNAL}, _POLL_SECONDS)
        if received and received.si_signo == END_SIGNAL:
            break
        status = _reap().get(worker)
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)
        _reap()
    code = os.waitstatus_to_exitcode(status or 0)
    os._exit(code if code >= 0 else 128 - code)


def _reap() -> dict[int, int]:
    """The wait status of each child that has ended, by its process id."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = child[1]
    return ended


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
