"""A checkpoint folder: `manifest.json`, and a safetensors file for each role, kind of tensor and rank."""

import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from mpt.errors import UsageError, require
from mpt.parallel.axis import Axis
from mpt.parallel.weights import StoredShards
from mpt.training.files import link_or_copy, publish, staging, write_atomically

FORMAT = 1
MANIFEST = "manifest.json"
RANK_STATE = "rank_state"


class DamagedCheckpoint(UsageError):
    """Its files are not the ones that were written."""


class Checkpoint:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            version, checksum = manifest["format"], manifest.pop("xxh3", None)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder} is not a readable checkpoint: {error}") from None
        require(version == FORMAT, f"{folder} has checkpoint format {version}; this mpt reads {FORMAT}. Upgrade mpt.")
        if checksum != _checksum(manifest):
            raise DamagedCheckpoint(f"{self.folder / MANIFEST} does not match its checksum.")
        self.step: int = manifest["step"]
        self.state: dict[str, Any] = manifest["state"]
        self.files: dict[str, dict[str, Any]] = manifest["files"]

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
        publish(target)

    def _damage(self, name: str) -> str | None:
        path, expected = self.folder / name, self.files[name]
        try:
            if (size := path.stat().st_size) != expected["bytes"]:
                return f"{path} has {size} bytes instead of {expected['bytes']}."
            return None if file_facts(path) == expected else f"{path} does not match its checksum."
        except OSError as error:
            return f"{path} cannot be read: {error.strerror}."


def file_facts(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_64)
    return {"bytes": path.stat().st_size, "xxh3": digest.hexdigest()}


def write_manifest(folder: Path, step: int, state: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, "step": step, "state": state, "files": files}
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"xxh3": _checksum(manifest)}, indent=1))


def _checksum(manifest: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())
