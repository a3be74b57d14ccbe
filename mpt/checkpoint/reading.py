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
from mpt.parallel.tensor_file import TensorFile
from mpt.parallel.weights import ShardIndex, StoredShards, merge_indexes, read_index

__all__ = ["MANIFEST", "RANK_STATE", "Checkpoint", "DamagedCheckpoint"]

RANK_STATE = "rank_state"


class Checkpoint(Manifest):
    def __init__(self, folder: str | Path) -> None:
        super().__init__(folder)
        self._indexes: dict[str, ShardIndex] = {}
        """By group of tensors."""

    def check_files(self, ranks: Axis | None = None) -> None:
        """Each file is read by one of `ranks`. If any is damaged, all raise."""
        ranks = ranks or Axis()
        own_damage = next(filter(None, map(self._damage, self._own_files(ranks))), None)
        if damage := first_found(own_damage, ranks):
            raise DamagedCheckpoint(damage)

    def share_headers(self, ranks: Axis, pattern: str = SHARD_FILES) -> None:
        """Each rank tells the others what is in some of the files that match, so that none opens a file to look."""
        with sharing_errors(ranks):
            own = self._own_indexes(ranks, pattern)
        self._indexes |= ranks.reduce_objects(own, _merge_by_group)

    def tensors(self, group: str) -> StoredShards:
        return StoredShards((self.folder / name for name in self._files_of(group)), self._indexes.get(group))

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

    def _files_of(self, group: str) -> list[str]:
        return [name for name in self.files if name.startswith(f"{group}.")]

    def _own_indexes(self, ranks: Axis, pattern: str) -> dict[str, ShardIndex]:
        own = set(self._own_files(ranks, pattern))
        indexes = {}
        for group in sorted({name.rsplit(".", 2)[0] for name in own}):
            files = ((number, name) for number, name in enumerate(self._files_of(group)) if name in own)
            indexes[group] = merge_indexes(read_index(TensorFile(self.folder / name), number) for number, name in files)
        return indexes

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


def _merge_by_group(shares: list[dict[str, ShardIndex]]) -> dict[str, ShardIndex]:
    groups = dict.fromkeys(group for share in shares for group in share)
    return {group: merge_indexes(share[group] for share in shares if group in share) for group in groups}


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
