"""Ends a job on every node when a rank fails, dies or is stuck, and says which rank and in which phase.

Ranks talk through the rendezvous store, from a thread, so that it works while collectives block. Each one watches only
itself and its two neighbours.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from mpt import heartbeat
from mpt.checkpoint.rescue import Rescue
from mpt.errors import UsageError, printable
from mpt.parallel.rendezvous import fresh_store
from mpt.runtime.faults import explained, is_lost_peer
from mpt.runtime.termination import Request, Termination, signal_name

SLOW_PHASES = ("load", "save", "export")
"""These phases wait for disks and downloads, often those of one rank, and so get `SLOW_FACTOR` times the timeout."""
SLOW_FACTOR = 10
TICK = 0.25
ALERT_SECONDS = 10.0
"""How long a rank may be silent once a connection has broken or SIGTERM has come."""
GRACE_SECONDS = 2.0
"""How long the main thread gets to raise by itself, before the watchdog ends the process."""
RESCUE_SECONDS = 60.0
"""The least time that saving after a failure gets. A longer parallel.timeout extends it."""
_WAITING_IN = ("torch/distributed/", "torch/cuda/", "mpt/parallel/")
_SILENT = "it is dead or frozen, or the network to it is down."
_MOST_LISTED = 8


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
    timeout: float,
    where: Callable[[], tuple[str, int]],
    termination: Termination | None = None,
    rescue: Rescue | None = None,
) -> Iterator[None]:
    """Every rank enters, and leaves after a barrier. `where` gives this rank's phase and completed steps.

    An error that leaves has `speaks_for_node`, which is true on one rank of each node.
    """
    has_peers = dist.is_initialized() and dist.get_world_size() > 1
    watchdog = Watchdog(timeout, where, termination, rescue) if has_peers else None
    try:
        yield
    except BaseException as raised:
        is_urgent = termination is not None and termination.request.is_urgent
        if is_urgent or not (rescue or isinstance(raised, Exception)):
            raise
        error = explained(raised, where()[0]) if isinstance(raised, Exception) else raised
        if watchdog:
            error = watchdog.settle(error)
        elif rescue:
            rescue.run()
        if error is raised:
            raise
        raise error from (error.__cause__ if error is raised.__cause__ else raised)
    finally:
        if watchdog:
            watchdog.stop()


class Watchdog:
    def __init__(
        self,
        timeout: float,
        where: Callable[[], tuple[str, int]],
        termination: Termination | None,
        rescue: Rescue | None,
    ) -> None:
        self.timeout = timeout
        self.where = where
        self.termination = termination
        self.rescue = rescue
        self.store = fresh_store("watchdog")
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.node = os.environ.get("GROUP_RANK", f"of rank {self.rank}")
        self._main = threading.get_ident()
        self.verdict = ""
        """The message that ends the job. The first rank to put one in the store decides it for all."""
        self.speaks = True
        """Whether this is the one rank of its node that prints the verdict."""
        self._all_ranks_live = False
        self._own_failure = ""
        self._lost_peer = False
        self._heard_at = time.monotonic()
        """When the store last answered."""
        self._changes: dict[int | str, tuple[object, float]] = {}
        self._own_progress: object = None
        self._decided = threading.Event()
        self._rescued = threading.Event()
        self._stopped = threading.Event()
        # One thread talks to the store and another watches it, since a call never returns over a cut link.
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._listen, self._enforce)]
        for thread in self._threads:
            thread.start()

    def settle(self, error: BaseException) -> BaseException:
        """Tells the other ranks of this one's error. For a lost connection, finds out what happened instead."""
        if is_lost_peer(error):
            self._lost_peer = True
            if self._decided.wait(ALERT_SECONDS + GRACE_SECONDS):
                error = UsageError(self.verdict)
        else:
            cause = error if isinstance(error, UsageError) else repr(error)
            self._own_failure = printable(f"Rank {self.rank} failed {self._status(0)}: {cause}")
            self._decided.wait(ALERT_SECONDS)
            if not isinstance(error, UsageError):
                error.add_note(f"Raised on rank {self.rank} {self._status(0)}.")
        if self._decided.is_set():
            self._rescued.wait()
        vars(error)["speaks_for_node"] = self.speaks
        return error

    def stop(self) -> None:
        if self.verdict and not self.speaks and self._is_terminating():
            os._exit(1)  # Another rank of this node prints the verdict, and torchrun is waiting.
        self._stopped.set()
        for thread in self._threads:
            thread.join(GRACE_SECONDS)

    def _request(self) -> Request:
        """Ends the process on a second Ctrl-C, which the main thread cannot do from inside a collective."""
        request = self.termination.poll() if self.termination else Request()
        if request.is_urgent:
            os._exit(128 + signal.SIGINT)
        return request

    def _is_terminating(self) -> bool:
        return bool(self._request().signal)

    def _listen(self) -> None:
        try:
            beat = 0
            while not self.store.check(["verdict"]):
                self._heard_at = time.monotonic()
                beat += 1
                status = self._status(beat)
                loss = None if self._own_failure else self._lost_neighbour(status)
                finding = self._own_failure or loss or self._hang(status) or self._overdue_stop(status)
                if finding:
                    # The rank that knows most claims the right to print before the others can read the verdict.
                    all_ranks_live = not loss
                    self._decide(json.dumps([finding, all_ranks_live]), self._claim_to_speak())
                    return
                if self._stopped.wait(TICK):
                    return
            # Ranks often share a mistake. One that raises it itself gets to speak, since it has the traceback.
            if not self._own_failure:
                time.sleep(TICK)
            self._decide("", self._claim_to_speak())
        except RuntimeError:
            self._lose_store()

    def _claim_to_speak(self) -> bool:
        """True for the first rank of each node that calls it."""
        return self.store.add(f"voice/{self.node}", 1) == 1

    def _decide(self, proposal: str, speaks: bool) -> None:
        """Stores `proposal` as the verdict, unless there is one already, and then adopts the stored one."""
        self.speaks = speaks
        self.verdict, self._all_ranks_live = json.loads(self.store.compare_set("verdict", "", proposal))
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
            if time.monotonic() - self._heard_at > self._patience(self._is_terminating() or self._lost_peer):
                self._lose_store()
        self._await_rescue()
        # The rank that speaks goes first, since torchrun kills the rest of a node when one exits.
        deadline = time.monotonic() + GRACE_SECONDS * (1 if self.speaks else 2)
        while time.monotonic() < deadline and (self._own_failure or not self._is_terminating()):
            if self._stopped.wait(TICK / 5):
                return
        if self.speaks:
            print(f"mpt rank {self.rank}: error: {self.verdict}", file=sys.stderr, flush=True)
        os._exit(1)

    def _await_rescue(self) -> None:
        """The rescue runs on a thread of its own, since a stuck device or a cut link can block it."""
        if self.rescue:
            thread = threading.Thread(target=self.rescue.run, args=(self._all_ranks_live,), daemon=True)
            thread.start()
            start = time.monotonic()
            while thread.is_alive() and time.monotonic() - start < self._rescue_limit():
                self._request()
                thread.join(TICK / 5)
        self._rescued.set()

    def _rescue_limit(self) -> float:
        is_writing = self.rescue is not None and self.rescue.is_agreed
        return max(self.timeout, RESCUE_SECONDS) if is_writing else ALERT_SECONDS + GRACE_SECONDS

    def _patience(self, is_alert: bool) -> float:
        return min(self.timeout, ALERT_SECONDS) if is_alert else self.timeout

    def _lost_neighbour(self, own: Status) -> str | None:
        self.store.set(f"status/{self.rank}", json.dumps(own))
        is_alert = self._lost_peer or self._is_terminating()
        job_alerts = self.store.add("alerts", 1 if is_alert else 0)
        patience = self._patience(is_alert=job_alerts > 0)
        for rank in {(self.rank + hop) % self.size for hop in (1, -1)}:
            other = self._read(rank)
            if other and other.node == self.node and not _is_alive(other.pid):
                return f"Rank {rank} died {other}. If nobody killed it, the node may have run out of host memory."
            if self._seconds_unchanged(rank, other) > patience:
                return f"Rank {rank} has been silent for {patience:g} s {other or 'from the start'}: {_SILENT}"
        return None

    def _hang(self, own: Status) -> str | None:
        """Reports a hang if this rank has stood on one line for the limit, and no rank has advanced in that time."""
        progress = own.phase, own.step, heartbeat.count()
        has_advanced = progress != self._own_progress
        job_progress = self.store.add("progress", 1 if has_advanced else 0)
        self._own_progress = progress
        # Reaching another line is not progress of the job, since a rank that loops forever does that too.
        seconds = min(
            self._seconds_unchanged(self.rank, own._replace(beat=0)), self._seconds_unchanged("job", job_progress)
        )
        limit = self.timeout * (SLOW_FACTOR if own.phase in SLOW_PHASES else 1)
        if seconds > limit + 2 * TICK and not self._lost_peer and self.store.add("inquiries", 1) == 1:
            return f"No progress for {limit:g} s; if that is no hang, raise parallel.timeout. {self._whereabouts()}"
        return None

    def _overdue_stop(self, own: Status) -> str | None:
        """torchrun kills its workers some time after a signal. A step that is too long for that is given up."""
        request = self._request()
        if not (request.signal and self.termination and self.rescue and "TORCHELASTIC_RUN_ID" in os.environ):
            return None
        limit = float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30)) / 2
        is_overdue = time.monotonic() - request.since > limit
        if is_overdue and self.termination.can_drop_step() and self.rescue.is_worthwhile():
            return f"Rank {self.rank} was still {own}, {limit:g} s after {signal_name(request.signal)}, and gave up."
        return None

    def _seconds_unchanged(self, subject: int | str, value: object) -> float:
        if subject not in self._changes or self._changes[subject][0] != value:
            self._changes[subject] = value, time.monotonic()
        return time.monotonic() - self._changes[subject][1]

    def _status(self, beat: int) -> Status:
        frame = sys._current_frames()[self._main]
        return Status(beat, self.node, os.getpid(), *self.where(), f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def _read(self, rank: int) -> Status | None:
        key = f"status/{rank}"
        return Status(*json.loads(self.store.get(key))) if self.store.check([key]) else None

    def _whereabouts(self) -> str:
        """Says where each rank stands. Ranks that wait for nobody, and small groups, are suspects and come first."""
        places = defaultdict(list)
        for rank in range(self.size):
            status = self._read(rank)
            waits = status is not None and any(part in status.line for part in _WAITING_IN)
            places[waits, f"{status}, at {status.line}" if status else "before the start"].append(str(rank))
        suspects_first = sorted(places.items(), key=lambda item: (item[0][0], len(item[1])))
        sentences = []
        for (waits, place), ranks in suspects_first[:_MOST_LISTED]:
            listed = ", ".join(ranks[:_MOST_LISTED])
            if len(ranks) > _MOST_LISTED:
                listed += " and more"
            sentences.append(f"Rank {listed}: {'waiting' if waits else 'stuck'} {place}.")
        if torch.cuda.is_initialized():
            # NCCL's calls return at once, so a rank waits wherever it next reads a result.
            sentences.append("A rank that seems stuck while it reads from its GPU may be waiting for another.")
        return " ".join(sentences)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
