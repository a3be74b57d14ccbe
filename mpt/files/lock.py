"""Keeps two jobs from writing to one place."""

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from pathlib import Path

from mpt.errors import UsageError

LOCK_FILE = ".lock"


@contextlib.contextmanager
def locked(folder: Path, output: Path) -> Iterator[None]:
    """Makes `folder` and holds it, for as long as this process lives. `output` is what the user calls it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK_FILE).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise UsageError(f"Another job is writing to {output}. Choose another output.") from None
            # Some cluster file systems are mounted without locks.
        yield
