"""Makes the traceback of an error in the user's code start there, without the frames of mpt that lead to it."""

import os
import traceback
from types import TracebackType

from mpt.plugins import is_users_file

FULL_TRACEBACK_VARIABLE = "MPT_FULL_TRACEBACK"


class WorkerTraceback(Exception):
    """The cause of an error that was raised in a worker. Its text is the traceback there."""


def start_at_users_code(error: BaseException) -> bool:
    """Shortens the tracebacks of `error` and of its causes in place. Returns whether the user's code is in any.

    An error that passed through none of the user's code keeps every frame, since it is likely a fault of mpt.
    """
    if os.environ.get(FULL_TRACEBACK_VARIABLE, "0") not in ("", "0"):
        return False
    return _shorten(error, set())


def format_from_users_code(error: BaseException) -> str:
    start_at_users_code(error)
    return "".join(traceback.format_exception(error))


def _shorten(error: BaseException | None, seen: set[int]) -> bool:
    if error is None or id(error) in seen:
        return False
    seen.add(id(error))
    has_users_cause = _shorten(error.__cause__, seen)
    _shorten(error.__context__, seen)
    first = _first_users_frame(error.__traceback__)
    # A syntax error has no frame in the file, and names its line itself.
    is_syntax = isinstance(error, SyntaxError) and is_users_file(error.filename or "")
    is_users = bool(first) or has_users_cause or is_syntax or isinstance(error, WorkerTraceback)
    if is_users:
        error.__traceback__ = first
    return is_users


def _first_users_frame(entry: TracebackType | None) -> TracebackType | None:
    while entry and not is_users_file(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return entry
