"""The trainer's side of one worker process."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any

from mpt.rewards.workers import keeper

EXIT_SECONDS = 2.0
"""How long an idle worker gets to flush its files and exit by itself."""
_POLL_SECONDS = 0.1
_PROGRAM = """
import json, sys
sys.path[:], arguments = json.loads(sys.argv[1])
from mpt.rewards.workers.keeper import main
main(*arguments)
"""


class WorkerDied(Exception):
    def __init__(self, status: int) -> None:
        number = abs(status) if status < 0 else status - 128
        name = signal.strsignal(number) if 0 < number < signal.NSIG else None
        super().__init__(f"signal {number} ({name})" if name else f"exit status {status}")
        self.status = status


class Abandoned(Exception):
    """Nobody waits for the answer any more."""


class Launch:
    """The surroundings of the run's start. A worker that replaces another gets the same."""

    def __init__(self) -> None:
        self.folder = os.getcwd()
        self.environment = dict(os.environ)
        self.path = list(map(str, sys.path))


class WorkerHandle:
    def __init__(self, launch: Launch) -> None:
        """The calling thread must have blocked `keeper.BLOCKED_SIGNALS`."""
        self._connection, far_end = Pipe()
        with far_end:
            settings = json.dumps([launch.path, [os.getpid(), far_end.fileno()]])
            # In a session of its own, it gets neither the terminal's Ctrl-C nor signals to the trainer's group.
            self._keeper = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _PROGRAM, settings],
                stdin=subprocess.DEVNULL,
                cwd=launch.folder,
                env=launch.environment,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._keeper.poll() is None

    def ask(self, message: bytes, timeout: float, is_abandoned: Callable[[], bool]) -> Any:
        """Returns the worker's answer. After WorkerDied, TimeoutError or Abandoned, the worker is gone."""
        deadline = time.monotonic() + timeout
        try:
            self._connection.send_bytes(message)
            while not self._connection.poll(min(_POLL_SECONDS, timeout)):
                if not self.is_alive:
                    raise EOFError
                if is_abandoned():
                    raise Abandoned
                if time.monotonic() > deadline:
                    raise TimeoutError
            answer = self._connection.recv_bytes()
        except (Abandoned, TimeoutError):
            self._kill()
            raise
        except (EOFError, OSError):
            self.close()
            raise WorkerDied(self._keeper.returncode) from None
        return pickle.loads(answer)

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(EXIT_SECONDS)
        self._kill()

    def _kill(self) -> None:
        """Returns once the worker and all that it started are gone."""
        self._keeper.send_signal(keeper.END_SIGNAL)
        self._keeper.wait()
        self._connection.close()
