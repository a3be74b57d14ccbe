"""Hands calls to worker processes, repeats those that fail, and replaces workers that hang or die."""

import contextlib
import pickle
import queue
import signal
import sys
import threading
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

from mpt.config.reward import RewardConfig
from mpt.errors import UsageError, require
from mpt.rewards.call import CallResult, RewardCall
from mpt.rewards.pending import Pending, overdue, pause_before
from mpt.rewards.workers.handle import EXIT_SECONDS, Abandoned, Launch, WorkerDied, WorkerHandle
from mpt.rewards.workers.keeper import BLOCKED_SIGNALS
from mpt.rewards.workers.messages import INTERRUPTED_STATUS, Failure, Request, Setup, encode

START_SECONDS = 600.0
"""How long a worker may take to import the functions, unless `reward.timeout` is longer."""
MOST_INTERRUPTIONS = 3
"""How often a call is repeated after stop signals. These repeats do not count as retries."""


class _Job(NamedTuple):
    request: Request
    future: Future[CallResult]
    """It is never marked as running, so that it can be cancelled at any time."""


class WorkerPool:
    def __init__(self, setup: Setup, size: int, config: RewardConfig) -> None:
        require(sys.platform == "linux", "reward.workers needs Linux. Set it to 0.")
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        message, launch = pickle.dumps(setup), Launch()
        self._supervisors = [_Supervisor(self._jobs, self._closing, message, launch, config) for _ in range(size)]
        for supervisor in self._supervisors:
            supervisor.start()

    def wait_until_ready(self) -> str | None:
        """Returns why a worker could not start, if one could not."""
        problems = (supervisor.start_problem.result() for supervisor in self._supervisors)
        return next(filter(None, problems), None)

    def submit(self, function: int, call: RewardCall) -> Pending:
        """`function` is an index into the functions of the setup."""
        require(not self._closing.is_set(), "The reward workers have ended, because the trainer was closed.")
        job = _Job(Request(function, call), Future())
        self._jobs.put(job)
        return Pending(job.future)

    def close(self) -> None:
        self._closing.set()
        for _ in self._supervisors:
            self._jobs.put(None)
        # The garbage collector may call this on any thread.
        if threading.current_thread() not in self._supervisors:
            for supervisor in self._supervisors:
                supervisor.join(2 * EXIT_SECONDS)


class _Supervisor(threading.Thread):
    """Looks after one worker, so that time limits and retries hold while the trainer's main thread generates."""

    def __init__(
        self,
        jobs: queue.SimpleQueue[_Job | None],
        closing: threading.Event,
        setup: bytes,
        launch: Launch,
        config: RewardConfig,
    ) -> None:
        super().__init__(name="reward worker", daemon=True)
        self.start_problem: Future[str | None] = Future()
        self._jobs = jobs
        self._closing = closing
        self._setup = setup
        self._launch = launch
        self._config = config
        self._worker: WorkerHandle | None = None

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)
        self.start_problem.set_result(self._prepare())
        while self._serve_next_job():
            self._prepare()
        if self._worker:
            self._worker.close()

    def _prepare(self) -> str | None:
        """Has a worker ready before the next job comes. Returns what went wrong, which that job would meet too."""
        try:
            self._live_worker()
        except Exception as error:
            return str(error)
        return None

    def _serve_next_job(self) -> bool:
        """Returns false once the pool closes."""
        job = self._jobs.get()
        if job is None:
            return False
        # The job may be cancelled at any moment.
        with contextlib.suppress(InvalidStateError):
            try:
                result = self._run_with_retries(job)
            except Exception as error:
                job.future.set_exception(error)
            else:
                job.future.set_result(result)
        return True

    def _run_with_retries(self, job: _Job) -> CallResult:
        call = job.request.call
        message = encode(job.request, call, "a column of the data")
        retries = interruptions = 0
        while True:
            try:
                answer = self._ask(message, job)
            except TimeoutError:
                error: Exception = overdue(call, self._config.timeout, " Its worker was killed.")
            except WorkerDied as death:
                if death.status == INTERRUPTED_STATUS and interruptions < MOST_INTERRUPTIONS:
                    interruptions += 1
                    continue
                error = call.error(f"lost its worker process, which ended with {death}.")
            else:
                if isinstance(answer, CallResult):
                    answer.retries = retries
                    return answer
                error = answer.error()
                if answer.is_final:
                    raise error
            if retries == self._config.retries:
                raise error
            retries += 1
            self._closing.wait(pause_before(retries))

    def _ask(self, message: bytes, job: _Job) -> CallResult | Failure:
        def is_abandoned() -> bool:
            return job.future.cancelled() or self._closing.is_set()

        if is_abandoned():
            raise Abandoned
        return self._live_worker().ask(message, self._config.timeout, is_abandoned)

    def _live_worker(self) -> WorkerHandle:
        if self._worker and self._worker.is_alive:
            return self._worker
        if self._worker:
            self._worker.close()
            self._worker = None
        if self._closing.is_set():
            raise Abandoned
        seconds = max(START_SECONDS, self._config.timeout)
        try:
            worker = WorkerHandle(self._launch)
            failure = worker.ask(self._setup, seconds, self._closing.is_set)
        except TimeoutError:
            raise _not_started(f"importing them took over {seconds:g} seconds.") from None
        except WorkerDied as death:
            raise _not_started(f"its process ended with {death}.") from None
        except OSError as error:
            raise _not_started(f"{error}.") from error
        if failure:
            worker.close()
            raise _not_started(f"\n{failure.text}")
        self._worker = worker
        return worker


def _not_started(cause: str) -> UsageError:
    return UsageError(f"One of reward.workers could not load the reward functions: {cause}")
