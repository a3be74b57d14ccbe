"""A run's output folder. Only the first rank writes these files."""

import contextlib
import errno
import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mpt.errors import UsageError, require
from mpt.training.config import FREE_KEYS, RunConfig
from mpt.training.files import clean_up_after_crash, remove, write_atomically
from mpt.training.manifest import readable_manifest
from mpt.training.settings import flat_settings, load_config, to_yaml

HEADER = "# The resolved settings of an mpt run.\n"


class Output:
    def __init__(self, config: RunConfig) -> None:
        self.config, self.folder = config, Path(config.output).expanduser()
        self.settings, self.metrics = self.folder / "config.yaml", self.folder / "metrics.jsonl"
        self.evaluations, self.rollouts = self.folder / "eval.jsonl", self.folder / "rollouts"
        self.checkpoints, self.export = self.folder / "checkpoints", self.folder / "hf"
        self.best = self.checkpoints / "best_checkpoint"

    def check(self) -> None:
        """Refuses a folder that holds anything but an earlier part of this same run."""
        require(not self.folder.is_file(), f"output={self.folder} is a file, not a folder.")
        if not (self.settings.is_file() and self.settings.read_bytes().startswith(HEADER.encode())):
            for path in (self.settings, self.metrics, self.evaluations, self.rollouts, self.checkpoints, self.export):
                require(not path.exists(), f"{path} exists, but not from an mpt run. Choose another output.")
            return
        if not (self.saved() or self.best.exists() or self.export.exists() or _rows(self.metrics)):
            return
        try:
            before, now = (
                flat_settings(each) for each in (load_config(self.settings, (), type(self.config)), self.config)
            )
        except UsageError as error:
            raise UsageError(f"{self.folder} holds another kind of run. Choose another output. ({error})") from None
        free = tuple(f"{key}." for key in FREE_KEYS)
        changed = [key for key in now if now[key] != before[key] and not f"{key}.".startswith(free)]
        require(
            self.saved() or self.best.exists() or not self.export.exists(),
            f"{self.folder} holds a finished run whose checkpoints are gone. Choose another output.",
        )
        fork = f", with train.init_from={self.saved()[-1]} to carry on from this run" if self.saved() else ""
        changes = ", ".join(f"{key}={before[key]} (now {now[key]})" for key in changed)
        require(not changed, f"{self.folder} holds a run with {changes}. Choose another output{fork}.")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder against other jobs, for as long as this process lives."""
        self.check()
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise UsageError(f"Another job is writing to {self.folder}. Choose another output.") from None
                # Some cluster file systems are mounted without locks.
            for parent in (self.folder, self.checkpoints, self.rollouts):
                clean_up_after_crash(parent)
            self.check()
            yield

    def start_from(self, step: int, is_resume: bool) -> None:
        """Forgets what a killed job logged after its last checkpoint, since those steps will run again."""
        write_atomically(self.settings, HEADER + to_yaml(self.config))
        for log in (self.metrics, self.evaluations):
            kept = [line for line in _rows(log) if is_resume and json.loads(line)["step"] <= step]
            if log.exists():
                write_atomically(log, "".join(kept))
        for number, path in _numbered(self.rollouts, "step_", ".jsonl"):
            if number > step:
                path.unlink()

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"checkpoint_{step}"

    def saved(self) -> list[Path]:
        """The numbered checkpoints, oldest first."""
        return [path for _, path in _numbered(self.checkpoints, "checkpoint_", "")]

    def newest_manifest(self) -> tuple[Path, dict[str, Any]] | None:
        """The folder and the state of the checkpoint that this run would resume from. Its files are not verified."""
        manifests = filter(None, map(readable_manifest, [*self.saved(), self.best]))
        newest = max(manifests, key=lambda manifest: manifest.step, default=None)
        return (newest.folder, newest.state) if newest else None

    def prune(self) -> None:
        for folder in self.saved()[: -self.config.checkpoint.keep] if self.config.checkpoint.keep else ():
            remove(folder)

    def write_rollouts(self, step: int, shares: Iterable[str]) -> None:
        self.rollouts.mkdir(exist_ok=True)
        _write(self.rollouts / f"step_{step}.jsonl", "w", shares)

    @staticmethod
    def append(log: Path, row: Mapping[str, Any]) -> None:
        _write(log, "a", [json_line(row)])


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, default=str) + "\n"


def read_log(log: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, _rows(log)))


def _write(path: Path, mode: str, texts: Iterable[str]) -> None:
    with path.open(mode) as file:
        file.writelines(texts)
        # A checkpoint must not reach the disk before the rows of the steps that it holds.
        file.flush()
        os.fsync(file.fileno())


def _rows(log: Path) -> list[str]:
    """The complete lines: a killed job can leave half of one."""
    return [line for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")] if log.exists() else []


def _numbered(folder: Path, prefix: str, suffix: str) -> list[tuple[int, Path]]:
    numbers = (
        (path.name.removeprefix(prefix).removesuffix(suffix), path) for path in folder.glob(f"{prefix}*{suffix}")
    )
    return sorted((int(number), path) for number, path in numbers if number.isdecimal())
