"""A checkpoint folder: `manifest.json`, and a safetensors file for each role, kind of tensor and rank."""

import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpt.checkpoint.folders import publish_checkpoint
from mpt.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest
from mpt.files.atomic import link_or_copy, staging
from mpt.files.ownership import file_facts
from mpt.parallel.axis import Axis
from mpt.parallel.weights import StoredShards

__all__ = ["MANIFEST", "RANK_STATE", "Checkpoint", "DamagedCheckpoint"]

RANK_STATE = "rank_state"


class Checkpoint(Manifest):
    def check_files(self, ranks: Axis | None = None) -> None:
        """Each file is read by one of `ranks`. If any is damaged, all raise."""
        ranks = ranks or Axis()
        own = sorted(self.files, key=lambda name: -self.files[name]["bytes"])[ranks.rank :: ranks.size]
        if damage := next(filter(None, ranks.gather_objects(next(filter(None, map(self._damage, own)), None))), None):
            raise DamagedCheckpoint(damage)

    def tensors(self, group: str) -> StoredShards:
        return StoredShards(self.folder / name for name in self.files if name.startswith(f"{group}."))

    def rank_states(self) -> list[Callable[[], Any]]:
        """A reader for what each rank that had a state of its own saved."""
        paths = [self.folder / name for name in sorted(self.files) if name.startswith(f"{RANK_STATE}.")]
        return [functools.partial(lambda path: json.loads(path.read_bytes()), path) for path in paths]

    def copy_to(self, target: Path) -> None:
        shutil.copytree(self.folder, staging(target), copy_function=link_or_copy)
        publish_checkpoint(target, staging(target))

    def _damage(self, name: str) -> str | None:
        path, expected = self.folder / name, self.files[name]
        try:
            if (size := path.stat().st_size) != expected["bytes"]:
                return f"{path} has {size} bytes instead of {expected['bytes']}."
            return None if file_facts(path) == expected else f"{path} does not match its checksum."
        except OSError as error:
            return f"{path} cannot be read: {error.strerror}."
