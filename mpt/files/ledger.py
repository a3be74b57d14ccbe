"""The record of the single files that mpt wrote for a run: its settings, its rollouts and its reports."""

import contextlib
import json
import os
from collections import defaultdict
from pathlib import Path

from mpt.files.atomic import staging
from mpt.files.ownership import Facts, file_facts, set_aside

LEDGER = ".mpt_ledger.jsonl"


class Ledger:
    """An append-only file, so a step costs one line. If a crash loses a line, that file counts as the user's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / LEDGER

    def owned(self, paths: list[Path]) -> list[Path]:
        """Those of `paths` that mpt wrote and nobody has edited."""
        present = [path for path in paths if path.is_file() and not path.is_symlink()]
        recorded = self._read() if present else {}
        return [path for path in present if _is_among(path, recorded.get(self._name(path), []))]

    def has_written(self, path: Path) -> bool:
        """Whether mpt ever wrote `path`, even if it has been edited or deleted since."""
        return self._name(path) in self._read()

    def publish(self, path: Path, is_read: bool = True) -> str | None:
        """Moves the staged file to `path`. If a file of the user's had to make way, returns a sentence that says so.

        Without `is_read`, the time of its last change takes the place of a checksum.
        """
        is_foreign = os.path.lexists(path) and not self.owned([path])
        note = set_aside(path) if is_foreign else None
        self.record(path, file_facts(staging(path)) if is_read else _stamp(staging(path)))
        staging(path).replace(path)
        return note

    def record(self, path: Path, facts: Facts) -> None:
        # A report may be drawn of a run that its reader cannot write to.
        with contextlib.suppress(OSError), self.path.open("a") as file:
            file.write(json.dumps({"name": self._name(path), "facts": facts}) + "\n")

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)

    def _read(self) -> dict[str, list[Facts]]:
        if not self.path.exists():
            return {}
        recorded = defaultdict(list)
        for line in self.path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                recorded[entry["name"]].append(entry["facts"])
        return recorded


def _stamp(path: Path) -> Facts:
    status = path.stat()
    return {"bytes": status.st_size, "mtime_ns": status.st_mtime_ns}


def _is_among(path: Path, recorded: list[Facts]) -> bool:
    return bool(recorded) and (_stamp(path) in recorded or file_facts(path) in recorded)
