"""Which files of a folder mpt wrote. It deletes or overwrites those, and no others.

A file is mpt's while it has the size and checksum that were recorded for it. An edit makes it the user's.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from mpt.errors import require
from mpt.files.atomic import sync, write_atomically

RECEIPT = ".mpt_files.json"
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-[0-9]*-of-[0-9]*.safetensors")
MODEL_FILES = (*WEIGHT_FILES, "added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
"""Loaders read these in addition to a new export's files, or instead of them."""

Facts = dict[str, Any]
"""A file's size and checksum, as `file_facts` gives them."""


class Receipt(NamedTuple):
    """What `publish_into` last put in a folder."""

    files: dict[str, Facts]
    source: str | None = None
    """What the files were made from. It is None while they are being replaced."""

    @classmethod
    def read(cls, folder: Path) -> "Receipt":
        try:
            return cls(**json.loads((folder / RECEIPT).read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls({})

    def write(self, folder: Path) -> None:
        write_atomically(folder / RECEIPT, json.dumps(self._asdict(), indent=1))


def publish_into(
    target: Path, staged: Path, source: str = "", weights_only: bool = False, sealed: Mapping[str, Facts] | None = None
) -> list[str]:
    """Moves the files of `staged` into `target`, in place of those that an earlier call put there.

    Everything else in `target` stays. What is in the way gets another name, and the returned sentences say so.
    After a crash `target` may lack files, but it never mixes old and new ones.
    With `weights_only`, the new files bring no tokenizer, so the one in `target` stays.
    `sealed` has the facts of files that other processes have written and sealed, and that need not be read again.
    """
    sealed = sealed or {}
    names = {str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()} | sealed.keys()
    new = {name: sealed.get(name) or seal(staged / name) for name in sorted(names - {RECEIPT})}
    if not os.path.lexists(target):
        Receipt(new, source).write(staged)
        staged.rename(target)
        sync(target.parent)
        return []

    old = Receipt.read(target).files
    patterns = WEIGHT_FILES if weights_only else MODEL_FILES
    staying = {}
    if weights_only:
        staying = {name: old[name] for name in old.keys() - new if not any(map(Path(name).match, patterns))}
    Receipt(old).write(target)
    delete_unedited(target, {name: old[name] for name in old.keys() - staying})
    notes = [set_aside(path) for path in _obstacles(target, new, patterns)]
    Receipt(staying | new).write(target)
    for name in new:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        # A link to `target` may lead to another file system, so this can be a copy.
        shutil.move(staged / name, target / name)
        sync(target / name)
    Receipt(staying | new, source).write(target)
    sync(target)
    shutil.rmtree(staged)
    return notes


def require_apart(written: Iterable[Path], inputs: Mapping[str, str | Path | None]) -> None:
    """Refuses an input, given by its key, that is one of the `written` paths or lies inside one."""
    for target, (key, value) in itertools.product(written, inputs.items()):
        path = os.path.expanduser(value or "")
        if not os.path.exists(path):
            continue
        is_inside = Path(path).resolve().is_relative_to(target.resolve())
        require(
            not (is_inside or (target.exists() and target.samefile(path))),
            f"{key}={value} is an input, but mpt would write to {target}. Choose another output, or move the input.",
        )


def file_facts(path: Path) -> Facts:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_64)
    return {"bytes": path.stat().st_size, "xxh3": digest.hexdigest()}


def seal(path: Path) -> Facts:
    """Puts a file that has just been written on the disk. It is hashed first, while it is still cached."""
    facts = file_facts(path)
    sync(path)
    return facts


def is_plain_file(folder: Path, name: str) -> bool:
    """Whether `name` is a file that is reached from `folder` without a link. mpt makes no symbolic links."""
    path = folder.resolve() / name
    return not os.path.isabs(name) and path.is_file() and path.resolve() == path


def is_unchanged(folder: Path, name: str, facts: Facts) -> bool:
    path = folder / name
    return is_plain_file(folder, name) and path.stat().st_size == facts["bytes"] and file_facts(path) == facts


def delete_unedited(folder: Path, files: Mapping[str, Facts], check: Callable[..., bool] = is_unchanged) -> None:
    """Deletes those of the recorded files that pass `check`, and their subfolders if nothing else is in them."""
    for name, facts in files.items():
        if check(folder, name, facts):
            (folder / name).unlink()
    for subfolder in sorted({parent for name in files for parent in Path(name).parents[:-1]}, reverse=True):
        path = folder.resolve() / subfolder
        if not subfolder.is_absolute() and path.is_dir() and path.resolve() == path and not any(path.iterdir()):
            path.rmdir()


def set_aside(path: Path) -> str:
    """Gives `path` a name that is free, and returns a sentence that says so."""
    kept = free_name(path.with_name(f"{path.name}.kept"))
    path.rename(kept)
    return f"{path} was edited, or mpt has no record of writing it. It is now {kept.name}."


def free_name(path: Path) -> Path:
    """`path` itself, or else `path` with the lowest number that makes it new."""
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def _obstacles(target: Path, new: Mapping[str, Facts], patterns: Iterable[str]) -> list[Path]:
    """What the new files would overwrite, or what a loader would take for a part of them."""
    found = {path for pattern in patterns for path in target.glob(pattern) if path.name not in new}
    for name, facts in new.items():
        folders = [target / parent for parent in reversed(Path(name).parents[:-1])]
        blocked = [folder for folder in folders if folder.is_symlink() or folder.is_file()]
        if blocked:
            found.add(blocked[0])
        elif os.path.lexists(target / name) and not is_unchanged(target, name, facts):
            found.add(target / name)
    return sorted(found)
