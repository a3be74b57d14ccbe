"""The process that runs reward functions, one call at a time, on its main thread."""

import asyncio
import contextlib
import os
import pickle
import resource
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from mpt.errors import UsageError
from mpt.rewards.call import Attempt, RewardCall
from mpt.rewards.pending import exited
from mpt.rewards.workers.messages import INTERRUPTED_STATUS, Failure, encode

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def serve(descriptor: int) -> None:
    """Answers the setup with None or a `Failure`, and then each request with a `CallResult` or a `Failure`."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    shield = _SignalShield()
    # The trainer closes the connection to end an idle worker.
    with contextlib.suppress(EOFError, ConnectionError), asyncio.Runner() as runner:
        setup = connection.recv()
        try:
            functions = setup.load()
        except BaseException as error:
            connection.send(Failure.of(error))
            return
        answer = pickle.dumps(None)
        while True:
            shield.forget_ended_children()
            connection.send_bytes(answer)
            message = connection.recv_bytes()
            try:
                index, call = pickle.loads(message)
                answer = _answer(functions[index], call, runner)
            except BaseException as error:
                answer = pickle.dumps(Failure.of(error))


def _answer(function: Callable[..., Any], call: RewardCall, runner: asyncio.Runner) -> bytes:
    try:
        attempt = Attempt(call, function)
        if attempt.is_unfinished:
            runner.run(attempt.finish())
    except SystemExit as ending:
        raise exited(call) from ending
    except KeyError as error:
        if error.args == ("environments",):
            error.add_note("With reward.workers, only a function with a parameter of that name gets environments.")
        raise
    try:
        return encode(attempt.result(retries=0), call, "what it logged")
    except UsageError as error:
        return pickle.dumps(Failure.of(error, is_final=True))


class _SignalShield:
    """Schedulers send the signal that makes a run save to all its processes. The step still needs its rewards.

    The signals are caught rather than ignored, because a function's subprocesses would inherit that.
    """

    def __init__(self) -> None:
        self._mask_before_fork: set[Any] = set()
        self.forget_ended_children()
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.register_at_fork(before=self._hold, after_in_parent=self._release, after_in_child=self._release_in_child)

    def forget_ended_children(self) -> None:
        self._usage_of_ended_children = resource.getrusage(resource.RUSAGE_CHILDREN)

    def _on_signal(self, *_: object) -> None:
        """The signal has probably killed the function's own processes too. Their death must not become a score."""
        if _has_children() or resource.getrusage(resource.RUSAGE_CHILDREN) != self._usage_of_ended_children:
            os._exit(INTERRUPTED_STATUS)

    def _hold(self) -> None:
        """Python forgets a signal that reaches a child while it is being forked, so it is held back until then."""
        self._mask_before_fork = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def _release(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask_before_fork)

    def _release_in_child(self) -> None:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL)
        self._release()


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
