"""Calls users' functions from the event loop, plain and async ones alike, and tells where one is stuck."""

import asyncio
import functools
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable
from itertools import dropwhile
from typing import Any

from mpt import threads
from mpt.threads import CallThread


async def call_without_blocking(call: Callable[[], Any], thread: CallThread | None = None) -> Any:
    """A plain function runs on `thread`, or else on a thread of its own."""
    if is_async(call):
        return await call()
    # `stack_of` looks for this variable.
    thread = thread or CallThread()
    result = await asyncio.wrap_future(thread.submit(call))
    # A plain decorator or a lambda can hide an async function.
    return await result if inspect.isawaitable(result) else result


def is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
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
    caller = frames[-1].f_locals["thread"] if is_in_thread else None
    return "".join(_from_users_code(stack).format()) + (stack_of_thread(caller.thread) if caller else "")


def stack_of_thread(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(_from_users_code(traceback.extract_stack(frame)).format()) if frame else ""


def _from_users_code(stack: traceback.StackSummary) -> traceback.StackSummary:
    """Without the outer frames that only call it."""
    callers = (os.path.dirname(__file__), os.path.dirname(asyncio.__file__), threading.__file__, threads.__file__)
    frames = list(dropwhile(lambda frame: frame.filename.startswith(callers), stack))
    return traceback.StackSummary.from_list(frames)
