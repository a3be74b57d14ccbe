"""The output file of batch generation, and the hidden folder beside it from which a killed job resumes.

Each replica appends its finished rows to a log of its own, in input order and with their numbers. The output is the
merge of those logs, and gets its name only when it is whole. No row crosses between ranks.
"""

import contextlib
import datetime
import heapq
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from mpt import heartbeat
from mpt.errors import UsageError, require
from mpt.files.atomic import staging, sync, write_atomically
from mpt.files.lock import LOCK_FILE, locked
from mpt.files.ownership import Facts, file_facts, is_unchanged

Identity = dict[str, str]
"""Digests of all that decides the completions, each under the name that a user knows it by."""


@dataclass
class _Record:
    identity: Identity
    date: str
    finished: Facts | None = None
    """The output file's size and checksum."""


class BatchOutput:
    """The first rank makes all calls but `replica_log` and `earlier_rows`."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self._folder = self.path.with_name(f".{self.path.name}.mpt")
        self._record_file = self._folder / "record.json"
        self._earlier = self._folder / "earlier.log"

    def check(self) -> None:
        """Refuses a file that batch generation did not write, or that has been edited since."""
        nearest = next(parent for parent in self.path.absolute().parents if os.path.lexists(parent))
        require(nearest.is_dir(), f"output={self.path} cannot be written: {nearest} is not a folder.")
        if os.path.lexists(self.path):
            record = self._read_record()
            is_own = record and record.finished and is_unchanged(self.path.parent, self.path.name, record.finished)
            require(is_own, f"{self.path} exists, and is not as mpt generate wrote it. Choose another output.")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        self.check()
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(locked(self._folder, self.path))
            except OSError as error:
                raise UsageError(f"output={self.path} cannot be written: {error}") from None
            try:
                yield
            finally:
                # A command that was refused leaves nothing behind.
                if list(self._folder.iterdir()) == [self._folder / LOCK_FILE]:
                    shutil.rmtree(self._folder)

    def start_date(self) -> datetime.date:
        """The day of the first start, for a chat template that writes it."""
        record = self._read_record()
        return datetime.date.fromisoformat(record.date) if record and self._has_results() else datetime.date.today()

    def begin(self, identity: Identity, date: datetime.date) -> int | None:
        """Returns the number of rows that earlier starts have finished, or None if the output is there already."""
        record = self._read_record()
        if self._has_results():
            changed = [name for name in identity if not record or record.identity.get(name) != identity[name]]
            holder = self.path if self.path.exists() else self._folder
            require(
                not changed,
                f"{holder} holds completions from before a change to {' and '.join(changed)}. "
                "Choose another output, or delete that to start again.",
            )
        if self.path.exists():
            self._delete(self._logs())
            return None
        self._write_record(_Record(identity, str(date)))
        return self._gather_earlier_rows()

    def earlier_rows(self) -> Iterator[int]:
        """The numbers of the rows that `begin` found, rising."""
        return (number for number, _ in _read_log(self._earlier))

    @contextlib.contextmanager
    def replica_log(self, replica: int) -> Iterator[BinaryIO]:
        """Takes lines from `log_line`, with rising numbers."""
        with (self._folder / f"replica_{replica}.log").open("wb") as file:
            yield file

    def publish(self, rows: int) -> None:
        """Call this once every replica has closed its log."""
        staged = self._folder / "output.partial"
        count = 0
        with staged.open("wb") as file:
            for number, line in self._merged():
                if number != count:
                    break
                file.write(line)
                count += 1
        require(count == rows, f"Row {count + 1} was not generated. data.input has changed, or a rank cannot be seen.")
        sync(staged)
        record = self._read_record()
        assert record
        record.finished = file_facts(staged)
        self._write_record(record)
        require(
            not os.path.lexists(self.path),
            f"{self.path} appeared during generation. Move it away and run the command again; no row is lost.",
        )
        staged.rename(self.path)
        sync(self.path.parent)
        self._delete(self._logs())

    def _gather_earlier_rows(self) -> int:
        """Merges all logs into one, so that this start can have any number of replicas."""
        count = 0
        with staging(self._earlier).open("wb") as file:
            for number, line in self._merged():
                file.write(log_line(number, line))
                count += 1
        sync(staging(self._earlier))
        staging(self._earlier).replace(self._earlier)
        self._delete([log for log in self._logs() if log != self._earlier])
        return count

    def _merged(self) -> Iterator[tuple[int, bytes]]:
        """A row is in two logs if a job was killed while it merged them."""
        merged = heapq.merge(*map(_read_log, self._logs()))
        for _, copies in itertools.groupby(merged, lambda row: row[0]):
            heartbeat.beat()
            yield next(copies)

    def _logs(self) -> list[Path]:
        return sorted(self._folder.glob("*.log"))

    def _has_results(self) -> bool:
        return self.path.exists() or any(log.stat().st_size for log in self._logs())

    def _read_record(self) -> _Record | None:
        try:
            return _Record(**json.loads(self._record_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def _write_record(self, record: _Record) -> None:
        write_atomically(self._record_file, json.dumps(asdict(record)))

    @staticmethod
    def _delete(logs: list[Path]) -> None:
        for log in logs:
            log.unlink()


def log_line(number: int, line: bytes) -> bytes:
    """`line` is a row of the output, with its line break."""
    return b"%d %s" % (number, line)


def _read_log(log: Path) -> Iterator[tuple[int, bytes]]:
    """A killed job can leave the start of a line, and a machine that lost power can leave zeros. The log ends there."""
    with log.open("rb") as file:
        for entry in file:
            number, _, line = entry.partition(b" ")
            if not (number.isdigit() and line.endswith(b"}\n")) or b"\0" in line:
                return
            yield int(number), line
