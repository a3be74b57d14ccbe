"""A checkpoint folder: `manifest.json`, and a safetensors file for each role, kind of tensor and rank."""

import fnmatch
import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpt.checkpoint.folders import SHARD_FILES, publish_checkpoint
from mpt.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest
from mpt.files.atomic import link_or_copy, staging
from mpt.files.ownership import file_facts
from mpt.parallel.axis import Axis
from mpt.parallel.nodes import first_found, sharing_errors
from mpt.parallel.weights import StoredPiece, StoredShards, read_pieces

__all__ = ["MANIFEST", "RANK_STATE", "Checkpoint", "DamagedCheckpoint"]

RANK_STATE = "rank_state"


class Checkpoint(Manifest):
    def __init__(self, folder: str | Path) -> None:
        super().__init__(folder)
        self._headers: dict[Path, list[StoredPiece]] = {}

    def check_files(self, ranks: Axis | None = None) -> None:
        """Each file is read by one of `ranks`. If any is damaged, all raise."""
        ranks = ranks or Axis()
        own_damage = next(filter(None, map(self._damage, self._own_files(ranks))), None)
        if damage := first_found(own_damage, ranks):
            raise DamagedCheckpoint(damage)

    def share_headers(self, ranks: Axis, pattern: str = SHARD_FILES) -> None:
        """Each rank tells the others what is in some of the files that match, so that none opens a file to look."""
        with sharing_errors(ranks):
            own = self._own_headers(ranks, pattern)
        for headers in ranks.gather_objects(own):
            self._headers |= headers

    def tensors(self, group: str) -> StoredShards:
        paths = [self.folder / name for name in self.files if name.startswith(f"{group}.")]
        return StoredShards(paths, self._pieces_of)

    def rank_states(self) -> list[Callable[[], Any]]:
        """A reader for what each rank that had a state of its own saved."""
        paths = [self.folder / name for name in sorted(self.files) if name.startswith(f"{RANK_STATE}.")]
        return [functools.partial(_read_json, path) for path in paths]

    def copy_to(self, target: Path) -> None:
        shutil.copytree(self.folder, staging(target), copy_function=link_or_copy)
        publish_checkpoint(target, staging(target))

    def _own_files(self, ranks: Axis, pattern: str = "*") -> list[str]:
        largest_first = sorted(fnmatch.filter(self.files, pattern), key=lambda name: -self.files[name]["bytes"])
        return largest_first[ranks.rank :: ranks.size]

    def _own_headers(self, ranks: Axis, pattern: str) -> dict[Path, list[StoredPiece]]:
        return {self.folder / name: read_pieces(self.folder / name) for name in self._own_files(ranks, pattern)}

    def _pieces_of(self, path: Path) -> list[StoredPiece]:
        return self._headers.get(path) or read_pieces(path)

    def _damage(self, name: str) -> str | None:
        path = self.folder / name
        expected = self.files[name]
        try:
            size = path.stat().st_size
            if size != expected["bytes"]:
                return f"{path} has {size} bytes instead of {expected['bytes']}."
            return None if file_facts(path) == expected else f"{path} does not match its checksum."
        except OSError as error:
            return f"{path} cannot be read: {error.strerror}."


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
