"""Keeps tokenised data sets between starts, in a private folder of bounded size. Reading it runs no code."""

import contextlib
import json
import mmap
import os
import re
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mpt.errors import require

FOLDER_VARIABLE = "MPT_CACHE_DIR"
_ENTRY = re.compile(r"[0-9a-f]{64}\.tokens")
_UNFINISHED = re.compile(r"\.tokens\.\w+\.partial")
_ABANDONED_SECONDS = 3600
_CHECKSUM_BYTES = 16
_WORD = 8

Packed = bytearray | mmap.mmap


class TokenisedSet(NamedTuple):
    """All that tokenising a data set gave."""

    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]
    """Counts, warnings and the fingerprint, as JSON."""


class Tokenised(NamedTuple):
    """The sets of a run, by key, and the chat templates that rendered them."""

    sets: dict[str, TokenisedSet]
    templates: list[str]

    def pack(self) -> bytearray:
        """The length of a JSON header, the header, and each array at a multiple of eight bytes."""
        described = {
            key: ({name: (array.dtype.str, len(array)) for name, array in each.arrays.items()}, each.facts)
            for key, each in self.sets.items()
        }
        header = json.dumps([described, self.templates]).encode()
        packed = bytearray(len(header).to_bytes(_WORD, "little") + header)
        for each in self.sets.values():
            for array in each.arrays.values():
                packed += bytes(-len(packed) % _WORD)
                packed += array.data
        return packed

    @staticmethod
    def unpack(packed: Packed) -> "Tokenised":
        """The arrays are views of `packed`."""
        position = _WORD + int.from_bytes(packed[:_WORD], "little")
        described, templates = json.loads(packed[_WORD:position])
        sets = {}
        for key, (forms, facts) in described.items():
            arrays = {}
            for name, (dtype, length) in forms.items():
                position += -position % _WORD
                arrays[name] = np.frombuffer(packed, dtype, length, position)
                position += arrays[name].nbytes
            sets[key] = TokenisedSet(arrays, facts)
        return Tokenised(sets, templates)


class TokenCache:
    """An entry is one file: a checksum of its key and content, and then the content."""

    def __init__(self, max_gib: float) -> None:
        user_caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        root = os.environ.get(FOLDER_VARIABLE) or os.path.join(user_caches, "mpt")
        self.folder = Path(os.path.expanduser(root), "tokens")
        self.max_gib = max_gib

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.tokens"

    def read(self, key: str) -> bytearray | None:
        """A verified copy, which no later change to the folder can reach. None if there is no such entry."""
        try:
            # Opening the folder makes an NFS client forget that the entry was missing a moment ago.
            os.scandir(self.folder).close()
            with self.path(key).open("rb") as file:
                status = os.fstat(file.fileno())
                # The checksum detects damage, but another user could forge it.
                if status.st_uid not in (os.getuid(), 0):
                    return None
                checksum = file.read(_CHECKSUM_BYTES)
                packed = bytearray(max(0, status.st_size - _CHECKSUM_BYTES))
                file.readinto(packed)
        except OSError:
            return None
        if checksum != _checksum(key, packed):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path(key))
        return packed

    def write(self, key: str, packed: bytearray) -> None:
        """Drops the entries that were used longest ago, to make room. An OSError or a UsageError says why it failed."""
        room = self.max_gib * 2**30 - _CHECKSUM_BYTES - len(packed)
        require(room >= 0, f"they take {len(packed) / 2**30:.3g} GiB, and data.cache_gib={self.max_gib:g}")
        self._make_folder()
        self._shrink_to(room)
        descriptor, staged = tempfile.mkstemp(".partial", ".tokens.", self.folder)
        try:
            # The checksum also finds a file that a power cut has torn, so nothing waits for the disk.
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, packed))
                file.write(packed)
            os.replace(staged, self.path(key))
        finally:
            Path(staged).unlink(missing_ok=True)

    def identity(self) -> str | None:
        """The same on all nodes that share the folder. None if this process cannot write to it."""
        marker = self.folder / ".identity"
        try:
            self._make_folder()
            # Making a link is atomic also on NFS, and the first node wins.
            with contextlib.suppress(FileExistsError):
                marker.symlink_to(uuid.uuid4().hex)
            return os.readlink(marker) if os.access(self.folder, os.W_OK) else None
        except OSError:
            return None

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def _shrink_to(self, room: float) -> None:
        """Deletes only files with the cache's own names. Other jobs may be doing the same."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                if _ENTRY.fullmatch(path.name):
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif _UNFINISHED.fullmatch(path.name) and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        for _, size, path in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)


def _checksum(key: str, packed: bytearray) -> bytes:
    digest = xxhash.xxh3_128(key.encode())
    digest.update(packed)
    return digest.digest()
