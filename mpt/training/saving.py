"""Writes checkpoints, one at a time, while training goes on."""

import json
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mpt.parallel.layout import Layout
from mpt.parallel.rendezvous import fresh_store
from mpt.parallel.shards import Shard
from mpt.parallel.weights import save_shards
from mpt.training.checkpoint import RANK_STATE
from mpt.training.files import publish, staging, sync
from mpt.training.manifest import write_manifest
from mpt.training.ownership import file_facts

PARTING_SECONDS = 10.0
"""How long a failing rank of several waits for a save in flight, which a dead rank would never complete."""


@dataclass(frozen=True)
class Contents:
    step: int
    state: Mapping[str, Any]
    """The first rank's goes into the manifest."""
    rank_state: Any
    tensors: Mapping[str, Iterable[Shard]]
    describe: Callable[[Path], None]
    """Writes the subfolders that describe this rank's models."""


class Saver:
    """Every rank makes the same calls. The writing threads meet through the store, never in a collective."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.job, self._reports = layout, layout.job, 0
        self._store = fresh_store("saver") if layout.job.size > 1 else dist.HashStore()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def save(self, target: Path, contents: Contents, background: bool, then: Callable[[], object] = bool) -> None:
        """Every rank writes its own shards. The first publishes the folder once all is on disk, and calls `then`."""
        self.wait()
        # A name for each step, since other nodes may still have the last one's in their caches.
        folder = staging(target.with_name(f"{target.name}.{contents.step}"))
        written, rank = self._describe(folder, contents), self.job.rank
        state = json.loads(json.dumps(contents.state))
        shards = {
            folder / f"{group}.{rank:05}.safetensors": [
                replace(shard, data=shard.data.to("cpu", copy=True)) if background else shard for shard in own
            ]
            for group, own in contents.tensors.items()
        }
        if contents.rank_state is not None:
            written.append(folder / f"{RANK_STATE}.{rank:05}.json")
            written[-1].write_text(json.dumps(contents.rank_state))

        def write() -> None:
            if (files := self._gather(_write_files(folder, shards, written))) is not None:
                write_manifest(folder, contents.step, state, files)
                publish(target, folder)
                then()

        if background:
            self._thread = threading.Thread(target=self._keep_error, args=(write,), daemon=True)
            self._thread.start()
        else:
            write()
            self.job.barrier()

    def check(self) -> None:
        """Raises what made this rank's part of a background save fail."""
        if self._error:
            raise self._error

    def wait(self) -> None:
        """Afterwards the last checkpoint is published."""
        if self._thread:
            self._thread.join()
            self._thread = None
            self.check()
            self.job.barrier()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread:
            self._thread.join(PARTING_SECONDS if self.job.size > 1 else None)

    def _describe(self, folder: Path, contents: Contents) -> list[Path]:
        written = []
        if self.job.is_first:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        # The first rank of each placement describes its models, one after the other.
        for placement in range(2):
            if self.layout.world.is_first and self.layout.placement == placement:
                contents.describe(folder)
                written = [path for path in folder.glob("*/**/*") if path.is_file()]
            self.job.barrier()
        return written

    def _keep_error(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            error.add_note("It was raised by a save in the background.")
            self._error = error

    def _gather(self, own: dict[str, Any]) -> dict[str, Any] | None:
        """On the first rank, every rank's files, once they are all written."""
        self._store.set(f"files/{self.job.rank}", json.dumps(own))
        self._store.add("reports", 1)
        if not self.job.is_first:
            return None
        self._reports += self.job.size
        while self._store.add("reports", 0) < self._reports:
            time.sleep(0.01)
        shares = (json.loads(self._store.get(f"files/{rank}")) for rank in range(self.job.size))
        return {name: facts for share in shares for name, facts in share.items()}


def _write_files(folder: Path, shards: dict[Path, list[Shard]], written: list[Path]) -> dict[str, Any]:
    """Empties `shards` as it goes, to give the snapshot's memory back. Each file is hashed while it is still cached."""
    files = {}
    for path in [*written, *filter(shards.get, shards)]:
        if path in shards:
            save_shards(shards.pop(path), path)
        files[str(path.relative_to(folder))] = file_facts(path)
        sync(path)
    return files
