"""Writing that survives a crash at any point: a folder is complete under its name, or it is not there."""

import os
import shutil
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def staging(target: Path) -> Path:
    """Where `target` is written before it is published."""
    return target.with_name(f".{target.name}.partial")


def write_atomically(path: Path, text: str) -> None:
    staging(path).write_text(text, encoding="utf-8")
    sync(staging(path))
    staging(path).replace(path)


def publish(target: Path, staged: Path | None = None) -> None:
    """Puts the staged folder in place of `target`."""
    staged = staged or staging(target)
    sync(staged)
    replaced = target.with_name(f".{target.name}.replaced")
    if target.exists():
        target.rename(replaced)
    staged.rename(target)
    sync(target.parent)
    remove(replaced)


def remove(folder: Path) -> None:
    if folder.exists():
        # Renamed first, so that half of it is never taken for the whole.
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.removed.partial")))


def clean_up_after_crash(parent: Path) -> None:
    for leftover in parent.glob(".*.partial"):
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    for replaced in parent.glob(".*.replaced"):
        target = parent / replaced.name[1:].removesuffix(".replaced")
        remove(replaced) if target.exists() else replaced.rename(target)


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Mounted object stores and some network file systems have no hard links.
        shutil.copyfile(source, target)
        sync(Path(target))
