"""Writes a step's rollout log in a thread, while the step's updates run.

Each replica writes its own rows to files of its own, and the last replica joins those. No row crosses between ranks.
Many replicas make several logs in that way, so that none of them copies the rows of all.
"""

import functools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from mpt.checkpoint.output import Output
from mpt.files.atomic import staging
from mpt.parallel.axis import Axis
from mpt.parallel.rendezvous import fresh_store
from mpt.reporting.console import Console
from mpt.reporting.logs import json_line
from mpt.reporting.rollout_files import part_folder, rollout_folders

REPLICAS_PER_FILE = 16
_POLL_SECONDS = 0.01
_CHUNK_CHARACTERS = 1 << 20

Rows = Sequence[dict[str, Any]]


class RolloutLog:
    """One rank of each replica has one, and all make the same calls. The threads meet through the store."""

    def __init__(self, replicas: Axis, keep_steps: int | None) -> None:
        self.replicas = replicas
        self.keep_steps = keep_steps
        self._parts = math.ceil(replicas.size / REPLICAS_PER_FILE)
        self._part = replicas.rank // REPLICAS_PER_FILE
        self._sharers = range(replicas.size)[self._part * REPLICAS_PER_FILE :][:REPLICAS_PER_FILE]
        """The replicas whose rows are in the same file as this one's."""
        self._started = 0
        self._thread: threading.Thread | None = None
        self._is_abandoned = threading.Event()
        self._error: Exception | None = None
        self._note: str | None = None

    def start(self, output: Output, step: int, batches: Sequence[Rows]) -> None:
        """Every replica has the same number of batches. A file has them in order, and within each the replicas."""
        self.finish()
        self._started += 1
        self._thread = threading.Thread(target=self._run, args=(output, step, batches), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Once this has returned on every replica, the file is on disk, unless `finish` raises on one of them."""
        if self._thread:
            self._thread.join()

    def finish(self) -> None:
        """Raises what made this rank's part fail."""
        self.wait()
        error, note = self._error, self._note
        self._thread = self._error = self._note = None
        if note:
            Console(enabled=True).say(note)
        if error:
            raise error

    def abandon(self) -> None:
        """After a step has failed: waits for no other replica, and leaves no thread writing."""
        self._is_abandoned.set()
        self.wait()
        self._error = None
        self.finish()
        self._is_abandoned.clear()

    @functools.cached_property
    def _store(self) -> dist.Store:
        # Only these ranks ask. After a trainer of another layout, others may have asked more or less often.
        assert self.replicas.group
        return fresh_store(f"rollout_log/{self.replicas.group.group_name}/")

    def _run(self, output: Output, step: int, batches: Sequence[Rows]) -> None:
        try:
            if self.replicas.size == 1:
                output.rollouts.mkdir(exist_ok=True)
                self._publish(output, step, (sample_line(row) for rows in batches for row in rows))
            else:
                self._write_together(output, step, batches)
        except Exception as error:
            error.add_note(f"It was raised while the rollouts of step {step} were being written.")
            self._error = error

    def _write_together(self, output: Output, step: int, batches: Sequence[Rows]) -> None:
        folder = self._folder(output)

        def piece(batch: int, replica: int) -> Path:
            return staging(folder / f"step_{step}.jsonl.{self._started}.{batch}.{replica}")

        written, failed = (f"{name}/{self._started}/{self._part}" for name in ("written", "failed"))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for number, rows in enumerate(batches):
                with piece(number, self.replicas.rank).open("w", encoding="utf-8") as file:
                    file.writelines(map(sample_line, rows))
        except Exception:
            self._store.add(failed, 1)
            raise
        finally:
            self._store.add(written, 1)
        if self.replicas.rank != self._sharers[-1]:
            return
        while self._store.add(written, 0) < len(self._sharers):
            if self._is_abandoned.wait(_POLL_SECONDS):
                return
        self._store.delete_key(written)
        if self._store.check([failed]):
            return
        pieces = [piece(batch, replica) for batch in range(len(batches)) for replica in self._sharers]
        self._publish(output, step, _drained(pieces))

    def _folder(self, output: Output) -> Path:
        return output.rollouts if self._parts == 1 else part_folder(output.folder, self._part)

    def _publish(self, output: Output, step: int, texts: Iterable[str]) -> None:
        self._note = output.write_rollouts(step, texts, self._folder(output))
        if not self.keep_steps:
            return
        folders = [self._folder(output)]
        if self._part == 0:
            # The run may have had another number of replicas before.
            in_use = [part_folder(output.folder, part) for part in range(self._parts)] if self._parts > 1 else folders
            folders = folders + [each for each in rollout_folders(output.folder) if each not in in_use]
        for folder in folders:
            output.prune_rollouts(step - self.keep_steps, folder)


def sample_line(row: dict[str, Any]) -> str:
    return json_line({name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in row.items()})


def _drained(parts: Iterable[Path]) -> Iterator[str]:
    """The files' text. Each is deleted once it has been read, so the disk needs little more room than for the log."""
    for path in parts:
        with path.open(encoding="utf-8") as file:
            yield from iter(functools.partial(file.read, _CHUNK_CHARACTERS), "")
        path.unlink()
