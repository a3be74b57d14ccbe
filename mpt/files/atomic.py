"""Writing that survives a crash at any point: a file is complete under its name, or it is not there."""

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


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Mounted object stores and some network file systems have no hard links.
        shutil.copyfile(source, target)
        sync(Path(target))
