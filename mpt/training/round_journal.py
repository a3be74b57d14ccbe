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
from mpt.rollout.runner import Journal, SavedGroups, SavedSamples

LEAST_SECONDS = 1.0
"""Between two writes."""
MOST_TIME_SHARE = 0.02
"""Long unfinished samples are written less often, so that writing takes at most this share of the time."""


class RoundJournal(Journal):
    """Every rank of a replica makes one. Its files are named by the set and by the replica's rows.

    Finished groups are appended to one file, so a save costs no more as they add up. The other file is replaced.
    """

    def __init__(self, folder: Path, key: str, rows: range, replica: Axis) -> None:
        self._finished, self._unfinished = (
            folder / f"{_prefix(key)}_{kind}_{rows.start}_{rows.stop}.jsonl" for kind in ("finished", "unfinished")
        )
        self._has_written = False
        self._writes = replica.is_first and len(rows) > 0
        self._due = time.monotonic() + LEAST_SECONDS
        self.restored = replica.broadcast_object(_read(folder, key, rows) if replica.is_first else {})

    def is_due(self, is_finished: bool) -> bool:
        return self._writes and (is_finished or time.monotonic() >= self._due)

    def write(self, finished: SavedGroups, unfinished: SavedGroups) -> None:
        if self._has_written:
            write_durably(self._finished, "a", _lines(finished))
        else:
            # An earlier attempt may have left half a line. What it had finished is among these groups.
            _replace(self._finished, finished)
        self._has_written = True
        start = time.monotonic()
        _replace(self._unfinished, unfinished)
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


def _replace(path: Path, groups: SavedGroups) -> None:
    write_durably(staging(path), "w", _lines(groups))
    staging(path).replace(path)


def _lines(groups: SavedGroups) -> Iterator[str]:
    """An episode can give its reward functions any object. If JSON cannot hold that, the group starts again."""
    for group in groups:
        with contextlib.suppress(TypeError, ValueError):
            yield json.dumps(group) + "\n"


def _read(folder: Path, key: str, rows: range) -> dict[int, SavedSamples]:
    """Several files can hold a row, such as after a change of layout. The one with the most tokens counts."""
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
