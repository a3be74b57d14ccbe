"""The thread on which episode functions and requests to servers run."""

import asyncio
import atexit
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from mpt.rollout.user_code import stack_of_thread
from mpt.threads import new_event_loop, start_thread

T = TypeVar("T")
# A function that blocks the loop, or that ignores its cancellation, must not keep the process from ending.
CLOSE_SECONDS = 5


class BackgroundLoop:
    """An event loop on its own thread, so that requests and tools carry on while the trainer computes."""

    def __init__(self, clean_up: Callable[[], Awaitable[None]] | None = None) -> None:
        """`clean_up` runs on the loop as it closes, which is at exit at the latest."""
        self._clean_up = clean_up
        self._loop = new_event_loop()
        # The loop holds its tasks only weakly, and one that is collected while it waits never gets to clean up.
        self._unfinished: set[Future[Any]] = set()
        self._thread = start_thread(self._run_until_stopped, "rollouts")
        atexit.register(self.close)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def ping(self) -> Future[None]:
        """Is done after each coroutine that was spawned or woken earlier has run to an await.

        That holds because asyncio runs callbacks in the order in which they were scheduled, and this call queues
        its task behind theirs.
        """
        return self.spawn(asyncio.sleep(0))

    def stack(self) -> str:
        """The lines that the loop is running now."""
        return stack_of_thread(self._thread)

    def close(self) -> None:
        """Cancels all tasks and waits for them to end."""
        if self._loop.is_closed():
            return
        atexit.unregister(self.close)
        with contextlib.suppress(TimeoutError):
            self.spawn(self._end_tasks()).result(CLOSE_SECONDS)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _run_until_stopped(self) -> None:
        while True:
            # asyncio leaves the loop when a task raises one of these. The task keeps it for whoever awaits it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                return self._loop.run_forever()

    async def _end_tasks(self) -> None:
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if self._clean_up:
            await self._clean_up()
