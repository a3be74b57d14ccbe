"""Threads for users' blocking code. A call that hangs must neither fill a pool nor keep the process from ending."""

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch


def start_thread(target: Callable[[], object], name: str | None = None) -> threading.Thread:
    """A daemon thread on which "cuda" means the caller's GPU. In a plain thread it means GPU 0, on every rank."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        target()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


class CallThread:
    """Runs calls in order on one daemon thread, which ends after the last of them once this object is dropped."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.thread = start_thread(partial(_serve, self._calls))
        weakref.finalize(self, self._calls.put, None).atexit = False

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        call = partial(contextvars.copy_context().run, function, *arguments, **keywords)
        self._calls.put(partial(_complete, future, call))
        return future


class _ThreadPerCall(ThreadPoolExecutor):
    """asyncio accepts only this base class as a default executor. Its own threads are never started."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return CallThread().submit(function, *arguments, **keywords)


def new_event_loop() -> asyncio.AbstractEventLoop:
    """A loop on which each `asyncio.to_thread` gets a thread of its own."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ThreadPerCall())
    return loop


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        # An idle thread must not keep the last call's arguments alive.
        del call


def _complete(future: Future[Any], call: Callable[[], Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(call())
    except StopIteration as error:
        # asyncio refuses to pass this one on, and its waiter would never wake.
        future.set_exception(RuntimeError("StopIteration").with_traceback(error.__traceback__))
    except BaseException as error:
        future.set_exception(error)
