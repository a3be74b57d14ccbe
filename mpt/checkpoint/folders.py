"""Publishes and removes checkpoint folders, safely against a crash and without losing what users put in them.

A folder that is on its way out is renamed first, so that half of it is never taken for the whole.
"""

import os
from pathlib import Path

from mpt.checkpoint.manifest import MANIFEST, readable_manifest
from mpt.files.atomic import sync
from mpt.files.ownership import Facts, delete_unedited, free_name, is_plain_file, is_unchanged, set_aside

REPLACED = "replaced"
REMOVED = "removed"
SHARD_FILES = "*.*.[0-9][0-9][0-9][0-9][0-9].safetensors"


def is_checkpoint(folder: Path) -> bool:
    """True of a damaged one too, but not of the user's files that outlived a checkpoint."""
    return (folder / MANIFEST).is_file() or any(folder.glob(SHARD_FILES))


def publish_checkpoint(target: Path, staged: Path) -> None:
    """Puts `staged` in the place of `target`, and moves the user's files from the old folder to the new one."""
    recover(target)
    sync(staged)
    if target.is_symlink() or target.is_file():
        set_aside(target)
    elif target.exists():
        target.rename(_outgoing(target, REPLACED))
    staged.rename(target)
    sync(target.parent)
    recover(target)


def remove_checkpoint(target: Path) -> None:
    """The folder stays if it holds files of the user's."""
    target.rename(_outgoing(target, REMOVED))
    recover(target)


def recover(target: Path) -> None:
    """Completes a replacement or a removal of `target`, or undoes a replacement whose new folder never came."""
    replaced = _outgoing(target, REPLACED)
    removed = _outgoing(target, REMOVED)
    if replaced.is_dir() and not os.path.lexists(target):
        replaced.rename(target)
    for folder in (replaced, removed):
        if folder.is_dir() and not folder.is_symlink():
            if manifest := readable_manifest(folder):
                delete_unedited(folder, manifest.files, _is_unedited)
                # The manifest goes last, since it says which files are mpt's.
                (folder / MANIFEST).unlink()
            _move_contents(folder, target)


def _outgoing(target: Path, reason: str) -> Path:
    return target.with_name(f".{target.name}.{reason}")


def _is_unedited(folder: Path, name: str, facts: Facts) -> bool:
    """A shard that is no newer than its manifest is taken on trust, to spare reading gigabytes only to delete them."""
    if Path(name).match(SHARD_FILES) and is_plain_file(folder, name):
        status = (folder / name).stat()
        if status.st_size == facts["bytes"] and status.st_mtime_ns <= (folder / MANIFEST).stat().st_mtime_ns:
            return True
    return is_unchanged(folder, name, facts)


def _move_contents(source: Path, target: Path) -> None:
    """Merges `source` into `target` and removes it. A name that `target` has already gets the suffix .kept."""
    for entry in list(source.iterdir()):
        target.mkdir(exist_ok=True)
        place = target / entry.name
        if not os.path.lexists(place):
            entry.rename(place)
        elif entry.is_dir() and place.is_dir() and not entry.is_symlink():
            _move_contents(entry, place)
        else:
            entry.rename(free_name(target / f"{entry.name}.kept"))
    source.rmdir()
