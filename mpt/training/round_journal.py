"""The samples of an evaluation's round that is under way, so that an interrupted `mpt eval` keeps their tokens.

A sample depends only on its seed and its tokens so far, so any replica of any layout can continue it.
"""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from mpt.files.atomic import staging
from mpt.parallel.axis import Axis
from mpt.reporting.logs import write_durably
from mpt.rollout.runner import Journal, SavedSamples

LEAST_SECONDS = 1.0
"""Between two writes."""
MOST_TIME_SHARE = 0.02
"""Long samples are written less often, so that writing takes at most this share of the time."""


class RoundJournal(Journal):
    """Each replica writes a file, named by the set and by its rows. Every rank of the replica makes one."""

    def __init__(self, folder: Path, key: str, rows: range, replica: Axis) -> None:
        self._path = folder / f"{_prefix(key)}_{rows.start}_{rows.stop}.jsonl"
        self._writes = replica.is_first and len(rows) > 0
        self._due = time.monotonic() + LEAST_SECONDS
        self.restored = replica.broadcast_object(_read(folder, key, rows) if replica.is_first else {})

    def is_due(self, is_finished: bool) -> bool:
        return self._writes and (is_finished or time.monotonic() >= self._due)

    def write(self, groups: Iterator[tuple[int, SavedSamples]]) -> None:
        start = time.monotonic()
        write_durably(staging(self._path), "w", filter(None, (_line(*group) for group in groups)))
        staging(self._path).replace(self._path)
        end = time.monotonic()
        self._due = end + max(LEAST_SECONDS, (end - start) / MOST_TIME_SHARE)


def delete_journals(folder: Path, key: str, stop: int) -> None:
    """Deletes those that hold only rows before `stop`."""
    for path, rows in _journals(folder, key):
        if rows.stop <= stop:
            path.unlink()


def _prefix(key: str) -> str:
    """A set's name may hold any character."""
    return f"journal_{xxhash.xxh3_64_hexdigest(key.encode())}"


def _journals(folder: Path, key: str) -> Iterator[tuple[Path, range]]:
    for path in sorted(folder.glob(f"{_prefix(key)}_*")):
        if match := re.search(r"_(\d+)_(\d+)\.jsonl$", path.name):
            yield path, range(int(match[1]), int(match[2]))


def _line(row: int, samples: SavedSamples) -> str | None:
    """An episode can give its reward functions any object. If JSON cannot hold that, the group starts again."""
    try:
        return json.dumps([row, samples]) + "\n"
    except (TypeError, ValueError):
        return None


def _read(folder: Path, key: str, rows: range) -> dict[int, SavedSamples]:
    """After a change of layout, several files can hold a row. The one with the most tokens counts."""
    found: dict[int, SavedSamples] = {}
    for path, held in _journals(folder, key):
        if held.start >= rows.stop or held.stop <= rows.start:
            continue
        # What is damaged is sampled again.
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError), path.open("rb") as file:
            for row, samples in map(json.loads, file):
                if row in rows and _tokens(samples) > _tokens(found.get(row, [])):
                    found[row] = samples
    return found


def _tokens(samples: SavedSamples) -> int:
    return sum(len(sample["tokens"]) for sample in samples)
