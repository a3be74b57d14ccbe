"""What the trainer and a worker send each other."""

import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from mpt.plugins import Source, load_callable, pin_sources, user_sources
from mpt.rewards.call import RewardCall, function_error
from mpt.rewards.function import RewardFunction
from mpt.tracebacks import WorkerTraceback, format_from_users_code

INTERRUPTED_STATUS = 75
"""A worker exits with this if a stop signal may have killed the processes of its function."""


class Request(NamedTuple):
    function: int
    call: RewardCall


@dataclass
class Failure:
    text: str
    pickled: bytes | None
    is_final: bool = False
    """The function returned, but not scores. Another attempt would only hide that."""

    @staticmethod
    def of(error: BaseException, is_final: bool = False) -> "Failure":
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = None
        return Failure(format_from_users_code(error).rstrip(), pickled, is_final)

    def error(self) -> Exception:
        """The worker's exception or, if that cannot be rebuilt here, one that quotes it."""
        try:
            error = pickle.loads(self.pickled or b"")
        except Exception:
            error = None
        if not isinstance(error, Exception):
            error = RuntimeError(f"A reward function raised {self.text.splitlines()[-1]}")
        error.__cause__ = WorkerTraceback(f"In a reward worker:\n{self.text}")
        return error


@dataclass
class Setup:
    """A worker's first message: all that it needs to load the functions."""

    sources: dict[str, Source]
    arguments: list[str]
    functions: list[str | bytes]
    """Each is the text that names a function, or its pickle."""

    @staticmethod
    def of(functions: Sequence[RewardFunction]) -> "Setup":
        return Setup(user_sources(), list(sys.argv), [function.spec or _pickled(function) for function in functions])

    def load(self) -> list[Callable[..., Any]]:
        sys.argv = self.arguments
        pin_sources(self.sources)
        return [load_callable(each) if isinstance(each, str) else _unpickled(each) for each in self.functions]


class _FunctionPickler(cloudpickle.Pickler):
    """Notes the functions and classes of the user's script or notebook, which cloudpickle sends by value."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_main: dict[str, Any] = {}
        self.lines: dict[str, list[str]] = {}
        """The source of that code by file name, for tracebacks. A notebook's cells are in no file."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):
            self.lines[item.co_filename] = linecache.getlines(item.co_filename)
            # cloudpickle would drop the file name. A worker runs the same Python, so it can read this form.
            return marshal.loads, (marshal.dumps(item),)
        name = item.__qualname__ if isinstance(item, FunctionType | type) else None
        if name and vars(sys.modules["__main__"]).get(name) is item:
            self.from_main[name] = item
        return super().reducer_override(item)


def _pickled(function: RewardFunction) -> bytes:
    file = io.BytesIO()
    pickler = _FunctionPickler(file)
    try:
        pickler.dump(function.target)
        pickler.dump((dict(pickler.from_main), dict(pickler.lines)))
    except Exception as error:
        raise function_error(
            function.name,
            f"cannot be sent to reward.workers: {type(error).__name__}: {error}. Create that object inside the "
            "function, or name the function in reward.function as file.py:name, which each worker imports.",
        ) from error
    return file.getvalue()


def _unpickled(pickled: bytes) -> Callable[..., Any]:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    function = unpickler.load()
    from_main, lines_by_file = unpickler.load()
    # If the function gives one of these to a pool of its own, pickle looks for it there.
    vars(sys.modules["__main__"]).update(from_main)
    for file, lines in lines_by_file.items():
        linecache.cache[file] = (0, None, lines, file)
    return function


def encode(message: object, call: RewardCall, what: str) -> bytes:
    """`what` names the part of the message that the user supplied."""
    try:
        return cloudpickle.dumps(message)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise call.error(f"runs in reward.workers, but {what} cannot be pickled: {problem}.") from error
