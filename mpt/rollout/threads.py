"""Calls users' functions from the event loop, plain and async ones alike, and tells where one is stuck."""

import asyncio
import contextvars
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from itertools import dropwhile
from typing import Any


async def call_without_blocking(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """A plain function gets a thread of its own. Hung calls would fill a pool, and keep the process from ending."""
    if is_async(function):
        return await function(*arguments, **keywords)
    future: Future[Any] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function(*arguments, **keywords))
        except StopIteration as error:
            # asyncio refuses to pass this one on, and its waiter would never wake.
            future.set_exception(RuntimeError("StopIteration").with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    # `stack_of` looks for this variable.
    worker_thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    worker_thread.start()
    result = await asyncio.wrap_future(future)
    # A plain decorator or a lambda can hide an async function.
    return await result if inspect.isawaitable(result) else result


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def traceback_of(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack = _from_users_code(report.stack)
    return "".join(report.format())


def stack_of(coroutine: Any) -> str:
    """The lines at which a coroutine waits, outermost first, and those of the thread that it waits for."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    stack = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames)
    is_in_thread = frames and frames[-1].f_code is call_without_blocking.__code__
    thread = frames[-1].f_locals.get("worker_thread") if is_in_thread else None
    return "".join(_from_users_code(stack).format()) + (stack_of_thread(thread) if thread else "")


def stack_of_thread(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(_from_users_code(traceback.extract_stack(frame)).format()) if frame else ""


def _from_users_code(stack: traceback.StackSummary) -> traceback.StackSummary:
    """Without the outer frames that only call it."""
    callers = (os.path.dirname(__file__), os.path.dirname(asyncio.__file__), threading.__file__)
    return traceback.StackSummary.from_list(list(dropwhile(lambda frame: frame.filename.startswith(callers), stack)))
