"""Where a run's rollout logs are. A job with many replicas splits each step's log over numbered folders."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROLLOUTS = "rollouts"


def read_rollouts(run: str | Path, step: int) -> Iterator[dict[str, Any]]:
    """The samples of a step, from a run's output folder. There are none if that step has no log."""
    for path in rollout_files(Path(run).expanduser()).get(step, []):
        with path.open("rb") as file:
            yield from map(json.loads, file)


def rollout_files(run: Path) -> dict[int, list[Path]]:
    """The files of each step that has a log, in order."""
    files: dict[int, list[Path]] = {}
    for folder in rollout_folders(run):
        for step, path in numbered(folder, "step_", ".jsonl"):
            files.setdefault(step, []).append(path)
    return dict(sorted(files.items()))


def rollout_folders(run: Path) -> list[Path]:
    return [run / ROLLOUTS, *(path for _, path in numbered(run / ROLLOUTS, "part_", ""))]


def part_folder(run: Path, part: int) -> Path:
    return run / ROLLOUTS / f"part_{part}"


def numbered(folder: Path, prefix: str, suffix: str) -> list[tuple[int, Path]]:
    """The numbers and paths, in order, of the names that mpt would write. checkpoint_007 is somebody's copy."""
    pattern = re.compile(f"{prefix}(0|[1-9][0-9]*){re.escape(suffix)}")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob(f"{prefix}*"))
    return sorted((int(match[1]), path) for match, path in matches if match)
