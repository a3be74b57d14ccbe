"""Writes a step's rollout log in a thread, while the step's updates run.

Each replica writes its own rows to hidden files, its pieces, so no row crosses between ranks. The last of each 16
replicas is a writer, which copies their pieces into the log. Several writers each fill their own regions of it.
"""

import functools
import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from mpt.checkpoint.output import Output
from mpt.files.atomic import staging
from mpt.files.shared_lines import are_filled, fill_region, regions_for
from mpt.parallel.axis import Axis
from mpt.parallel.rendezvous import fresh_store
from mpt.reporting.console import Console
from mpt.reporting.logs import json_line

REPLICAS_PER_WRITER = 16
_POLL_SECONDS = 0.01
_CHUNK_CHARACTERS = 1 << 20

Rows = Sequence[dict[str, Any]]


class RolloutLog:
    """One rank of each replica has one, and all make the same calls. The threads meet through the store."""

    def __init__(self, replicas: Axis, keep_steps: int | None) -> None:
        self.replicas = replicas
        self.keep_steps = keep_steps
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
                self._note = output.write_rollouts(step, (sample_line(row) for rows in batches for row in rows))
            else:
                joint = _JointLog(output, step, self._started, self.replicas, self._store, self._is_abandoned)
                self._note = joint.write(batches)
            if self.keep_steps and self.replicas.rank == _teams(self.replicas)[0][-1]:
                output.prune_rollouts(step - self.keep_steps)
        except _GivenUp:
            return
        except Exception as error:
            error.add_note(f"It was raised while the rollouts of step {step} were being written.")
            self._error = error


class _GivenUp(Exception):
    """The step has failed, or another replica's part of its log."""


@dataclass
class _JointLog:
    """One replica's part in writing the log of one step. The first writer publishes it."""

    output: Output
    step: int
    number: int
    """Counts the logs that these replicas have begun, since a step can run again."""
    replicas: Axis
    store: dist.Store
    is_abandoned: threading.Event

    def write(self, batches: Sequence[Rows]) -> str | None:
        """If a file of the user's had to make way, returns a sentence that says so."""
        try:
            self.output.rollouts.mkdir(exist_ok=True)
            for batch, rows in enumerate(batches):
                with self._piece(batch, self.replicas.rank).open("w", encoding="utf-8") as file:
                    file.writelines(map(sample_line, rows))
            return self._join_pieces(range(len(batches)))
        except Exception:
            self.store.add(self._key("failed"), 1)
            raise

    def _join_pieces(self, batches: range) -> str | None:
        teams = _teams(self.replicas)
        own = self.replicas.rank // REPLICAS_PER_WRITER
        written = self._key(f"written/{own}")
        self.store.add(written, 1)
        if self.replicas.rank != teams[own][-1]:
            return None
        self._wait_for(written, len(teams[own]))
        self.store.delete_key(written)
        if len(teams) == 1:
            return self._write_alone(batches)

        pieces = [[self._piece(batch, replica) for replica in teams[own]] for batch in batches]
        regions = self._fill_own_regions(pieces, own, len(teams))
        note = self._publish(regions, batches, len(teams)) if own == 0 else None
        # Until then, the first writer may need the pieces.
        self._wait_for("published", self.number)
        self.store.delete_key(self._key(f"sizes/{own}"))
        for batch in pieces:
            for piece in batch:
                piece.unlink(missing_ok=True)
        return note

    def _fill_own_regions(self, pieces: list[list[Path]], own: int, writers: int) -> list[range]:
        """Returns all regions of the file. Each batch has one for each writer."""
        own_sizes = [sum(piece.stat().st_size for piece in batch) for batch in pieces]
        self.store.set(self._key(f"sizes/{own}"), json.dumps(own_sizes))
        self.store.add(self._key("measured"), 1)
        self._wait_for(self._key("measured"), writers)
        sizes = [json.loads(self.store.get(self._key(f"sizes/{writer}"))) for writer in range(writers)]
        regions = regions_for(size for batch in zip(*sizes, strict=True) for size in batch)
        try:
            for region, batch in zip(regions[own::writers], pieces, strict=True):
                fill_region(self._shared_file, region, batch)
        except OSError:
            # Some file systems take only one writer. Any other cause will show when the first writes alone.
            self.store.add(self._key("refused"), 1)
        self.store.add(self._key("filled"), 1)
        return regions

    def _publish(self, regions: list[range], batches: range, writers: int) -> str | None:
        self._wait_for(self._key("filled"), writers)
        if not self.store.check([self._key("refused")]) and are_filled(self._shared_file, regions):
            note = self.output.adopt_rollouts(self.step, self._shared_file)
        else:
            self._shared_file.unlink(missing_ok=True)
            note = self._write_alone(batches)
        for name in ("measured", "filled", "refused"):
            self.store.delete_key(self._key(name))
        self.store.set("published", str(self.number))
        return note

    def _write_alone(self, batches: range) -> str | None:
        pieces = (self._piece(batch, replica) for batch in batches for replica in range(self.replicas.size))
        return self.output.write_rollouts(self.step, _drained(pieces))

    def _wait_for(self, counter: str, least: int) -> None:
        while self.store.add(counter, 0) < least:
            if self.store.check([self._key("failed")]) or self.is_abandoned.wait(_POLL_SECONDS):
                raise _GivenUp

    def _key(self, name: str) -> str:
        return f"{name}/{self.number}"

    @property
    def _shared_file(self) -> Path:
        return staging(self.output.rollouts / f"step_{self.step}.jsonl.{self.number}")

    def _piece(self, batch: int, replica: int) -> Path:
        return staging(self.output.rollouts / f"step_{self.step}.jsonl.{self.number}.{batch}.{replica}")


def _teams(replicas: Axis) -> list[range]:
    """The replicas of each writer."""
    everyone = range(replicas.size)
    return [everyone[start : start + REPLICAS_PER_WRITER] for start in everyone[::REPLICAS_PER_WRITER]]


def sample_line(row: dict[str, Any]) -> str:
    return json_line({name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in row.items()})


def _drained(parts: Iterable[Path]) -> Iterator[str]:
    """The files' text. Each is deleted once it has been read, so the disk needs little more room than for the log."""
    for path in parts:
        with path.open(encoding="utf-8") as file:
            yield from iter(functools.partial(file.read, _CHUNK_CHARACTERS), "")
        path.unlink()
