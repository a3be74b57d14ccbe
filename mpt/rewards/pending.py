"""What all the places in which a call can run have in common: its future result, its retries and its errors."""

from concurrent.futures import Future, wait

from mpt.errors import UsageError
from mpt.rewards.call import CallResult, RewardCall

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 10.0
_WAKE_SECONDS = 0.25


class Pending:
    """A call that runs in the background."""

    def __init__(self, future: Future[CallResult]) -> None:
        self._future = future

    def result(self) -> CallResult:
        # Python runs signal handlers only when the main thread wakes, and a signal may reach another thread.
        while not self._future.done():
            wait([self._future], _WAKE_SECONDS)
            self._check()
        return self._future.result()

    def cancel(self) -> None:
        self._future.cancel()

    def _check(self) -> None:
        """Raises if the call will never end."""


def pause_before(retry: int) -> float:
    """The seconds before this retry, counted from 1. They double, since a service that has failed needs time."""
    return min(FIRST_PAUSE_SECONDS * 2 ** min(retry - 1, 30), LONGEST_PAUSE_SECONDS)


def overdue(call: RewardCall, timeout: float, detail: str = "") -> UsageError:
    advice = "If it was given too much of an evaluation at once, lower eval.prompts_per_round."
    return call.error(f"ran for longer than reward.timeout={timeout:g} seconds.{detail} {advice}")


def exited(call: RewardCall) -> UsageError:
    """Code that a model wrote often calls exit(). Raised as it is, status 0 would look like a finished run."""
    return call.error("ended with a SystemExit.")
