"""A checkpoint's `manifest.json`. Reading it needs no torch, so a run can be checked before anything loads."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from mpt.errors import UsageError, require
from mpt.files.atomic import write_atomically
from mpt.files.ownership import Facts

FORMAT = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(UsageError):
    """Its files are not the ones that were written."""


class Manifest:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            version = manifest["format"]
            checksum = manifest.pop("xxh3", None)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder} is not a readable checkpoint: {error}") from None
        require(version == FORMAT, f"{folder} has checkpoint format {version}; this mpt reads {FORMAT}. Upgrade mpt.")
        if checksum != _checksum(manifest):
            raise DamagedCheckpoint(f"{self.folder / MANIFEST} does not match its checksum.")
        self.checksum: str = checksum
        self.step: int = manifest["step"]
        self.state: dict[str, Any] = manifest["state"]
        self.files: dict[str, Facts] = manifest["files"]


def readable_manifest(folder: Path) -> Manifest | None:
    with contextlib.suppress(DamagedCheckpoint):
        return Manifest(folder)
    return None


def write_manifest(folder: Path, step: int, state: Mapping[str, Any], files: Mapping[str, Facts]) -> None:
    manifest = {"format": FORMAT, "step": step, "state": state, "files": files}
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"xxh3": _checksum(manifest)}, indent=1))


def _checksum(manifest: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())
