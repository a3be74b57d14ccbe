"""Runs async reward functions on a thread of their own, so that they carry on during generation."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from mpt.config.reward import RewardConfig
from mpt.rewards.call import Attempt, CallResult, RewardCall
from mpt.rewards.pending import Pending, exited, overdue, pause_before
from mpt.threads import new_event_loop, start_thread

GRACE_SECONDS = 2.0
"""How long a call gets to react to its cancellation."""


class EventLoop:
    """One loop for the whole run, because HTTP clients and semaphores stay tied to the first that uses them."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None

    def submit(
        self, function: Callable[..., Any], call: RewardCall, begun: Attempt | None = None, retries: int = 0
    ) -> Pending:
        """`begun` is an attempt that a plain function left unfinished, after that many `retries`."""
        if self._loop is None:
            self._loop = new_event_loop()
            self._thread = start_thread(partial(_serve, self._loop), "reward loop")
        return _AsyncCall(self._loop, function, call, self._config, begun, retries)

    def close(self) -> None:
        loop, thread, self._loop = self._loop, self._thread, None
        if loop and thread:
            loop.call_soon_threadsafe(loop.stop)
            if thread is not threading.current_thread():
                thread.join(GRACE_SECONDS)


class _AsyncCall(Pending):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        function: Callable[..., Any],
        call: RewardCall,
        config: RewardConfig,
        begun: Attempt | None,
        retries: int,
    ) -> None:
        self._function = function
        self._call = call
        self._config = config
        self._deadline = time.monotonic() + config.timeout
        future: Future[CallResult] = asyncio.run_coroutine_threadsafe(self._run(begun, retries), loop)
        super().__init__(future)

    def _check(self) -> None:
        if not self._future.done() and time.monotonic() > self._deadline + GRACE_SECONDS:
            detail = " It ignores its cancellation, or an async function blocks the event loop."
            raise overdue(self._call, self._config.timeout, detail)

    async def _run(self, begun: Attempt | None, earlier_retries: int) -> CallResult:
        for retries in itertools.count(earlier_retries):
            try:
                attempt = await self._attempt(begun)
                break
            except Exception:
                if retries >= self._config.retries:
                    raise
            begun = None
            pause = pause_before(retries + 1)
            self._deadline = time.monotonic() + pause + self._config.timeout
            await asyncio.sleep(pause)
        return attempt.result(retries)

    async def _attempt(self, begun: Attempt | None) -> Attempt:
        limit = asyncio.timeout(self._config.timeout)
        try:
            async with limit:
                attempt = begun or Attempt(self._call, self._function)
                await attempt.finish()
        except SystemExit as ending:
            raise exited(self._call) from ending
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise self._call.error("ended with a CancelledError.") from error
        except Exception as error:
            if limit.expired():
                raise overdue(self._call, self._config.timeout) from error
            if isinstance(error, ValueError) and "main thread" in str(error):
                error.add_note("Async reward functions run off the main thread. To use signals, make it a plain one.")
            raise
        if limit.expired():
            # The function has swallowed its cancellation.
            raise overdue(self._call, self._config.timeout)
        return attempt


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio leaves the loop when a task raises one of these. The task keeps it for whoever awaits it.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
            break
    # Left as they are, unfinished tasks would print warnings that bury the cause of a failure.
    if tasks := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
        loop.run_until_complete(asyncio.wait(tasks, timeout=GRACE_SECONDS))
    loop.close()
