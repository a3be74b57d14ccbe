"""A run's logs: JSON Lines files whose rows start with their step."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mpt.errors import printable
from mpt.files.atomic import staging

_ROW_START = b'{"step": '
_ROW = re.compile(re.escape(_ROW_START) + rb"(\d+),")
_OWN_NAMES = re.compile(rb'"time/step": |"changed": |"traceback": |"(eval|test)/([^"]+/)?(reward|loss|distill/kl)": ')


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, default=str) + "\n"


def bounded(value: Any, limit: int) -> Any:
    """A copy of a user's value that a log can hold. One that is too long, or is not JSON, becomes shortened text."""
    try:
        text = json.dumps(value, default=str)
    except (TypeError, ValueError):
        return printable(repr(value), limit)
    return json.loads(text) if len(text) <= limit else printable(str(value), limit)


def bounded_columns(columns: Mapping[Any, Any], limit: int) -> dict[str, Any]:
    return {str(name): bounded(value, limit) for name, value in columns.items()}


def append_row(log: Path, row: Mapping[str, Any]) -> None:
    write_durably(log, "a", [json_line(row)])


def write_durably(path: Path, mode: str, texts: Iterable[str]) -> None:
    with path.open(mode, encoding="utf-8", errors="surrogateescape") as file:
        file.writelines(texts)
        # A checkpoint must not reach the disk before the rows of the steps that it holds.
        file.flush()
        os.fsync(file.fileno())


def read_log(log: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _lines(log) if _step_of(line) is not None]


def is_log(path: Path) -> bool:
    """Whether mpt may append to it: it is missing, or empty, or has a row of a run."""
    if os.path.lexists(path) and not path.is_file():
        return False
    is_empty = not path.exists() or not path.stat().st_size
    return is_empty or any(_step_of(line) is not None or _is_torn(line) for line in _lines(path))


def drop_rows_after(log: Path, step: int) -> None:
    """Drops the rows of later steps, and a half-written last row. Lines that mpt did not write stay."""
    lines = list(_lines(log))
    kept = [line for line in lines if not (_is_torn(line) or _is_own_row_after(line, step))]
    if kept and not kept[-1].endswith(b"\n"):
        kept[-1] += b"\n"
    if kept != lines:
        real = log.resolve()
        write_durably(staging(real), "w", (line.decode(errors="surrogateescape") for line in kept))
        staging(real).replace(real)


def _is_own_row_after(line: bytes, step: int) -> bool:
    """A user's row may have a step too, but none of the names by which mpt's rows are known."""
    row_step = _step_of(line)
    return row_step is not None and row_step > step and _OWN_NAMES.search(line) is not None


def _lines(log: Path) -> Iterator[bytes]:
    if log.exists():
        with log.open("rb") as file:
            yield from file


def _step_of(line: bytes) -> int | None:
    row = _ROW.match(line)
    return int(row[1]) if row and line.endswith(b"\n") else None


def _is_torn(line: bytes) -> bool:
    """A killed job can leave the start of a row, and a machine that lost power can leave zeros."""
    return not line.endswith(b"\n") and _ROW_START.startswith(line.rstrip(b"\0")[: len(_ROW_START)])
