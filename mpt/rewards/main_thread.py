"""Runs a plain reward function on the caller's thread, where `signal.alarm` works if that is the main one."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from mpt.config.reward import RewardConfig
from mpt.rewards.call import Attempt, CallResult, RewardCall
from mpt.rewards.event_loop import EventLoop
from mpt.rewards.pending import Pending, exited, overdue, pause_before
from mpt.rewards.time_limit import call_with_time_limit


def run_on_main_thread(
    function: Callable[..., Any], calls: Sequence[RewardCall], config: RewardConfig, loop: EventLoop
) -> list[CallResult]:
    """The calls and their retries share one time limit. If they return awaitables, those then run together."""
    outcomes: list[CallResult | Pending] = []

    def run_all() -> None:
        for call in calls:
            attempt, retries = _first_that_returns(function, call, config.retries)
            is_unfinished = attempt.is_unfinished
            outcomes.append(loop.submit(function, call, attempt, retries) if is_unfinished else attempt.result(retries))

    try:
        call_with_time_limit(run_all, config.timeout, lambda: str(overdue(calls[0], config.timeout)))
        return [each.result() if isinstance(each, Pending) else each for each in outcomes]
    except SystemExit as ending:
        if ending.code:
            raise
        raise exited(calls[0]) from ending
    finally:
        for each in outcomes:
            if isinstance(each, Pending):
                each.cancel()


def _first_that_returns(function: Callable[..., Any], call: RewardCall, most_retries: int) -> tuple[Attempt, int]:
    """Also gives the number of attempts that raised before it."""
    for retries in range(most_retries):
        try:
            return Attempt(call, function), retries
        except Exception:
            time.sleep(pause_before(retries + 1))
    return Attempt(call, function), most_retries
