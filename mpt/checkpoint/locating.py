"""Finds the checkpoint that a path stands for. This needs no torch, so a command can look before anything loads."""

import os
from pathlib import Path
from typing import NamedTuple

from mpt.checkpoint.folders import is_checkpoint
from mpt.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest, readable_manifest
from mpt.errors import require
from mpt.files.numbered import numbered

CHECKPOINTS = "checkpoints"
FINAL_MODEL = "hf"
SETTINGS = "config.yaml"


class SavedRole(NamedTuple):
    folder: Path
    role: str


def find_saved_role(path: str) -> SavedRole | None:
    """A run gives its newest checkpoint, and a checkpoint its main model. CHECKPOINT/critic gives that model."""
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    if (folder / "config.json").is_file():
        parent = readable_manifest(folder.parent) if (folder.parent / MANIFEST).is_file() else None
        is_role = parent and folder.name in parent.state["optimizers"]
        return SavedRole(folder.parent, folder.name) if is_role else None
    if (folder / "adapter_config.json").is_file() or not folder.is_dir():
        return None
    manifest = Manifest(folder) if is_checkpoint(folder) else _newest_of(folder)
    return SavedRole(manifest.folder, next(iter(manifest.state["optimizers"]))) if manifest else None


def model_folder(path: str) -> str:
    """`path` itself, but for a run whose checkpoints have been deleted, which gives its final model."""
    folder = Path(path).expanduser()
    if not is_run(folder):
        return path
    require((folder / FINAL_MODEL).is_dir(), f"{path} is a run that has no checkpoint and no final model yet.")
    return str(folder / FINAL_MODEL)


def is_run(folder: Path) -> bool:
    """A model's folder may hold a config.yaml or checkpoints of another program."""
    is_model = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return not is_model and ((folder / SETTINGS).is_file() or (folder / CHECKPOINTS).is_dir())


def _newest_of(run: Path) -> Manifest | None:
    """A numbered checkpoint is preferred to the best one of its step, which a later step may replace."""
    saved = [path for _, path in numbered(run / CHECKPOINTS, "checkpoint_", "") if is_checkpoint(path)]
    try:
        last = Manifest(saved[-1]) if saved else None
    except DamagedCheckpoint as damage:
        raise DamagedCheckpoint(f"{damage} Name an earlier checkpoint, or the run's {FINAL_MODEL} folder.") from None
    manifests = filter(None, [last, readable_manifest(run / CHECKPOINTS / "best_checkpoint")])
    return max(manifests, key=lambda manifest: manifest.step, default=None)
