"""Ends a job on every node when a rank fails, dies or is stuck, and says which rank and in which phase.

Ranks talk through the rendezvous store, from a thread, so that it works while collectives block. Each one watches only
itself and its two neighbours.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch.distributed as dist

from mpt.errors import UsageError
from mpt.parallel.rendezvous import fresh_store
from mpt.training.faults import explained, is_lost_peer

SLOW_PHASES, SLOW_FACTOR = ("load", "save", "export"), 10
"""These wait for disks and downloads, often those of one rank, and so get that many times the limit."""
TICK = 0.25
ALERT_SECONDS = 10.0
"""How long a rank may be silent once a connection has broken or SIGTERM has come."""
GRACE_SECONDS = 2.0
"""For the main thread to raise by itself, before the process is ended under it."""
_WAITING_IN = ("torch/distributed/", "torch/cuda/", "mpt/parallel/")
_SILENT = "it is dead or frozen, or the network to it is down."


class Status(NamedTuple):
    beat: int
    node: str
    pid: int
    phase: str
    step: int
    line: str

    def __str__(self) -> str:
        return f"in phase {self.phase} after step {self.step}"


@contextlib.contextmanager
def watched(
    timeout: float, where: Callable[[], tuple[str, int]], is_terminating: Callable[[], bool] = bool
) -> Iterator[None]:
    """Every rank enters, and leaves after a barrier. `where` gives this rank's phase and completed steps.

    An error that leaves has `speaks_for_node`, which is true on one rank of each node.
    """
    watchdog = Watchdog(timeout, where, is_terminating) if dist.is_initialized() and dist.get_world_size() > 1 else None
    try:
        yield
    except Exception as raised:
        error = explained(raised, where()[0])
        error = watchdog.settle(error) if watchdog else error
        if error is raised:
            raise
        raise error from (error.__cause__ if error is raised.__cause__ else raised)
    finally:
        if watchdog:
            watchdog.stop()


class Watchdog:
    def __init__(self, timeout: float, where: Callable[[], tuple[str, int]], is_terminating: Callable[[], bool]):
        self.timeout, self.where, self.is_terminating = timeout, where, is_terminating
        self.store, self.rank, self.size = fresh_store("watchdog"), dist.get_rank(), dist.get_world_size()
        self.node, self._main = os.environ.get("GROUP_RANK", f"of rank {self.rank}"), threading.get_ident()
        self.verdict, self.speaks = "", True
        self._own_failure, self._lost_peer, self._heard_at = "", False, time.monotonic()
        self._changes: dict[int, tuple[object, float]] = {}
        self._decided, self._stopped = threading.Event(), threading.Event()
        # Two threads, since a call to the store never returns over a cut link.
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._listen, self._enforce)]
        for thread in self._threads:
            thread.start()

    def settle(self, error: Exception) -> Exception:
        """Tells the other ranks of this one's error. For a lost connection, finds out what happened instead."""
        if is_lost_peer(error):
            self._lost_peer = True
            error = UsageError(self.verdict) if self._decided.wait(ALERT_SECONDS + GRACE_SECONDS) else error
        else:
            cause = error if isinstance(error, UsageError) else repr(error)
            self._own_failure = f"Rank {self.rank} failed {self._status(0)}: {cause}"
            self._decided.wait(GRACE_SECONDS)
            if not isinstance(error, UsageError):
                error.add_note(f"Raised on rank {self.rank} {self._status(0)}.")
        vars(error)["speaks_for_node"] = self.speaks
        return error

    def stop(self) -> None:
        if self.verdict and not self.speaks and self.is_terminating():
            os._exit(1)  # Another rank of this node has it to say, and torchrun is waiting.
        self._stopped.set()
        for thread in self._threads:
            thread.join(GRACE_SECONDS)

    def _listen(self) -> None:
        try:
            beat = 0
            while not self.store.check(["verdict"]):
                self._heard_at, beat = time.monotonic(), beat + 1
                if finding := self._own_failure or self._inspect(self._status(beat)):
                    # The rank that knows most claims its node's voice before the others can hear the verdict.
                    self._decide(finding, self.store.add(f"voice/{self.node}", 1) == 1)
                    return
                if self._stopped.wait(TICK):
                    return
            # Ranks often share a mistake. One that raises it itself gets to speak, since it has the traceback.
            time.sleep(0 if self._own_failure else TICK)
            self._decide("", self.store.add(f"voice/{self.node}", 1) == 1)
        except RuntimeError:
            self._lose_store()

    def _decide(self, finding: str, speaks: bool) -> None:
        self.verdict, self.speaks = self.store.compare_set("verdict", "", finding).decode(), speaks
        self._decided.set()

    def _lose_store(self) -> None:
        self.verdict = (
            f"Rank {self.rank} lost contact with the node of rank 0 {self._status(0)}: it or the network is down."
        )
        self.speaks = os.environ.get("LOCAL_RANK", "0") == "0"
        self._decided.set()

    def _enforce(self) -> None:
        while not self._decided.is_set():
            if self._stopped.wait(TICK / 5):
                return
            if time.monotonic() - self._heard_at > self._patience(self._lost_peer or self.is_terminating()):
                self._lose_store()
        # The rank that speaks goes first, since torchrun kills the rest of a node when one exits.
        deadline = time.monotonic() + GRACE_SECONDS * (1 if self.speaks else 2)
        while time.monotonic() < deadline and (self._own_failure or not self.is_terminating()):
            if self._stopped.wait(TICK / 5):
                return
        if self.speaks:
            print(f"mpt rank {self.rank}: error: {self.verdict}", file=sys.stderr, flush=True)
        os._exit(1)

    def _patience(self, is_alert: bool) -> float:
        return min(self.timeout, ALERT_SECONDS) if is_alert else self.timeout

    def _inspect(self, own: Status) -> str | None:
        self.store.set(f"status/{self.rank}", json.dumps(own))
        patience = self._patience(self.store.add("alerts", int(self._lost_peer or self.is_terminating())) > 0)
        for rank in {(self.rank + hop) % self.size for hop in (1, -1)}:
            other = self._read(rank)
            if other and other.node == self.node and not _is_alive(other.pid):
                return f"Rank {rank} died {other}. If nobody killed it, the node may have run out of host memory."
            if self._seconds_unchanged(rank, other) > patience:
                return f"Rank {rank} has been silent for {patience:g} s {other or 'from the start'}: {_SILENT}"
        limit = self.timeout * (SLOW_FACTOR if own.phase in SLOW_PHASES else 1)
        # A rank that works is seen on ever new lines. One that loops forever leaves the others waiting on one.
        is_stuck = self._seconds_unchanged(self.rank, own._replace(beat=0)) > limit + 2 * TICK
        if is_stuck and not self._lost_peer and self.store.add("inquiries", 1) == 1:
            return f"No progress for {limit:g} s; if that is no hang, raise parallel.timeout. {self._whereabouts()}"
        return None

    def _seconds_unchanged(self, rank: int, value: object) -> float:
        if rank not in self._changes or self._changes[rank][0] != value:
            self._changes[rank] = value, time.monotonic()
        return time.monotonic() - self._changes[rank][1]

    def _status(self, beat: int) -> Status:
        frame = sys._current_frames()[self._main]
        return Status(beat, self.node, os.getpid(), *self.where(), f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def _read(self, rank: int) -> Status | None:
        key = f"status/{rank}"
        return Status(*json.loads(self.store.get(key))) if self.store.check([key]) else None

    def _whereabouts(self) -> str:
        """The ranks by place. Those that wait for nobody, and the smallest groups, are the suspects and come first."""
        places = defaultdict(list)
        for rank in range(self.size):
            status = self._read(rank)
            waits = status is not None and any(part in status.line for part in _WAITING_IN)
            places[waits, f"{status}, at {status.line}" if status else "before the start"].append(str(rank))
        return " ".join(
            f"Rank {', '.join(ranks[:8])}{' and more' * (len(ranks) > 8)}: {'waiting' if waits else 'stuck'} {place}."
            for (waits, place), ranks in sorted(places.items(), key=lambda item: (item[0][0], len(item[1])))[:8]
        )


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
