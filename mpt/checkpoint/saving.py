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

from mpt.checkpoint.folders import publish_checkpoint
from mpt.checkpoint.manifest import write_manifest
from mpt.checkpoint.reading import RANK_STATE
from mpt.files.atomic import staging
from mpt.files.ownership import seal
from mpt.parallel.layout import Layout
from mpt.parallel.rendezvous import fresh_store
from mpt.parallel.shards import Shard
from mpt.parallel.weights import save_shards

POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Contents:
    """A rank's part of a checkpoint. Making it takes no collective and copies no tensor."""

    step: int
    state: Mapping[str, Any]
    """The run's state as JSON. Only the first rank's goes into the manifest."""
    optimizers: Mapping[str, Any]
    """The state of this rank's optimizers, by role."""
    rank_state: Any
    tensors: Callable[[], Mapping[str, Iterable[Shard]]]
    describe: Callable[[Path], None]
    """Writes the subfolders that describe this rank's models."""
    is_intact: Callable[[], bool]
    """Whether the tensors are still those of `step`."""


class Saver:
    """Every rank makes the same calls. The writing threads meet through the store, never in a collective."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.job = layout.job
        self._reports = 0
        self.store = fresh_store("saver") if layout.job.size > 1 else dist.HashStore()
        self.newest_step = 0
        """The last step that is saved or being saved."""
        self.has_failed = False
        self.lock = threading.Lock()
        """Held while a save starts, which a rescue from another thread must not interrupt."""
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def save(self, target: Path, contents: Contents, background: bool, then: Callable[[], None] | None = None) -> None:
        """Every rank writes its own shards. The first publishes the folder once all is on disk, and calls `then`."""
        self.wait()
        with self.lock:
            try:
                write = self.prepare(target, contents, self.job.barrier, then, copies=background)
                if background:
                    self._thread = threading.Thread(target=self._keep_error, args=(write,), daemon=True)
                    self._thread.start()
                else:
                    write()
                    self.job.barrier()
            except BaseException:
                self.has_failed = True
                raise

    def prepare(
        self, target: Path, contents: Contents, meet: Callable[[], None], then: Callable[[], None] | None, copies: bool
    ) -> Callable[[], None]:
        """Returns the function that writes. `meet` is a barrier. With `copies`, the tensors may change meanwhile."""
        # Each step is staged under its own name, since other nodes may still have the last one's folder cached.
        folder = staging(target.with_name(f"{target.name}.{contents.step}"))
        written = self._describe(folder, contents, meet)
        rank = self.job.rank
        shards = {
            folder / f"{group}.{rank:05}.safetensors": list(map(_host_copy, own) if copies else own)
            for group, own in contents.tensors().items()
        }
        if contents.rank_state is not None:
            rank_state_file = folder / f"{RANK_STATE}.{rank:05}.json"
            rank_state_file.write_text(json.dumps(contents.rank_state))
            written.append(rank_state_file)
        self.newest_step = contents.step

        def write() -> None:
            report = None
            try:
                files = _write_files(folder, shards, written)
                if not (copies or contents.is_intact()):
                    raise RuntimeError("The weights changed while they were being saved.")
                report = {"files": files, "optimizers": contents.optimizers if self.layout.world.is_first else {}}
            finally:
                self._send(report)
            if not self.job.is_first:
                return
            reports = self._receive()
            if reports:
                state = {**contents.state, "optimizers": _merged(reports, "optimizers")}
                write_manifest(folder, contents.step, json.loads(json.dumps(state)), _merged(reports, "files"))
                publish_checkpoint(target, folder)
                if then:
                    then()

        return write

    def check(self) -> None:
        """Raises what made this rank's part of a background save fail."""
        if self._error:
            raise self._error

    def wait(self) -> None:
        """Waits until the checkpoint that is being saved has been published."""
        if self._thread:
            self.join()
            self._thread = None
            self.check()
            self.job.barrier()

    def join(self, seconds: float | None = None) -> None:
        """Waits for this rank's part of the save in flight."""
        if thread := self._thread:
            thread.join(seconds)

    def _describe(self, folder: Path, contents: Contents, meet: Callable[[], None]) -> list[Path]:
        written = []
        if self.job.is_first:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        # The first rank of each placement describes its models, one after the other.
        for placement in range(2):
            if self.layout.world.is_first and self.layout.placement == placement:
                contents.describe(folder)
                written = [path for path in folder.glob("*/**/*") if path.is_file()]
            meet()
        return written

    def _keep_error(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            error.add_note("It was raised by a save in the background.")
            self._error = error
            self.has_failed = True

    def _send(self, report: dict[str, Any] | None) -> None:
        """None says that this rank failed, so that the first does not wait for it."""
        self.store.set(f"report/{self.job.rank}", json.dumps(report))
        self.store.add("reports", 1)

    def _receive(self) -> list[dict[str, Any]] | None:
        """Every rank's report, once all have come; or None if a rank failed, which raises the cause itself."""
        self._reports += self.job.size
        while self.store.add("reports", 0) < self._reports:
            time.sleep(POLL_SECONDS)
        reports = [json.loads(self.store.get(f"report/{rank}")) for rank in range(self.job.size)]
        return reports if all(reports) else None


def _host_copy(shard: Shard) -> Shard:
    return replace(shard, data=shard.data.to("cpu", copy=True))


def _merged(reports: list[dict[str, Any]], part: str) -> dict[str, Any]:
    return {name: value for report in reports for name, value in report[part].items()}


def _write_files(folder: Path, shards: dict[Path, list[Shard]], written: list[Path]) -> dict[str, Any]:
    """Empties `shards` as it goes, to give the snapshot's memory back."""
    files = {}
    nonempty = [path for path, own in shards.items() if own]
    for path in written + nonempty:
        if path in shards:
            save_shards(shards.pop(path), path)
        files[str(path.relative_to(folder))] = seal(path)
    return files
