"""Environments in TRL's form: a class with `reset`, methods that are tools, and perhaps `get_reward`."""

import inspect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpt.errors import require
from mpt.rollout.tools import Tool
from mpt.rollout.user_code import call_without_blocking
from mpt.threads import CallThread

EnvironmentFactory = Callable[[], Any]


class EnvironmentPool:
    """The instances of one environment. As in TRL, an instance serves one episode at a time, and is then reset."""

    def __init__(self, factory: EnvironmentFactory) -> None:
        require(callable(factory), f"An environment must be a class or a function that makes one, not {factory!r:.80}.")
        self._factory = factory
        thread = CallThread()
        self.example = thread.submit(factory).result()
        """The first instance, whose class says what all of them offer."""
        kind = type(self.example)
        self.name = kind.__name__
        # The class is inspected, because on an instance that would evaluate properties.
        methods = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
        require("reset" in methods, f"The environment {self.name} has no reset method.")
        self.has_reward = "get_reward" in methods
        self._tool_names = [name for name in methods if name not in ("reset", "get_reward") and name[0] != "_"]
        self._idle = deque([(self.example, thread)])

    def tools_of(self, instance: Any) -> list[Tool]:
        return [getattr(instance, name) for name in self._tool_names]

    async def lease(self) -> "Lease":
        if self._idle:
            return Lease(*self._idle.pop(), self._idle)
        thread = CallThread()
        return Lease(await call_without_blocking(self._factory, thread), thread, self._idle)


@dataclass
class Lease:
    """An episode's instance. That of a failed episode is never released, since a hung call may still be using it."""

    instance: Any
    thread: CallThread
    """It made the instance and runs all its plain methods, since some state, such as sqlite3's, is tied to a thread."""
    _idle: deque[tuple[Any, CallThread]]

    def release(self) -> None:
        if self.instance is not None:
            self._idle.append((self.instance, self.thread))
            self.instance = None
