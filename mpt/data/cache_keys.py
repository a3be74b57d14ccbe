"""Digests of everything that decides a data set's tokens. Each is None if it cannot be sure to notice a change."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import xxhash

from mpt.config.data import RowConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.readers import source_files
from mpt.data.stored_rows import PlainPickler
from mpt.data.table import Table
from mpt.errors import UsageError

_LIBRARIES = ("transformers", "tokenizers", "trl", "jinja2", "numpy", "pyarrow", "datasets")
# The content behind the first three is in the digest instead. The others change no token.
_IGNORED_KEYS = (
    "train",
    "eval",
    "chat_template",
    "shuffle",
    "cache_gib",
    "weights",
    "skip_solved_after",
    "solved_reward",
)
_LOADING_OPTIONS = ("is_local", "local_files_only")


def recipe_digest(
    renderer: ChatRenderer, config: RowConfig, tables: Mapping[str, Iterable[Table]], job: Any
) -> str | None:
    """Covers all but files and code. `tables` are in memory, and `job` is what else the job's tokens depend on."""
    hf = renderer.tokenizer.hf
    if not hf.is_fast:
        return None
    options = {name: value for name, value in hf.init_kwargs.items() if name not in _LOADING_OPTIONS}
    tokenizer = [
        type(hf).__qualname__,
        hf.backend_tokenizer.to_str(),
        json.dumps([options, hf.special_tokens_map], default=repr, sort_keys=True),
        sorted(hf.all_special_ids),
        hf.split_special_tokens,
        hf.chat_template,
    ]
    # A date in every key would make all entries expire at midnight.
    date = renderer.date if "strftime_now" in f"{renderer.source}{hf.chat_template}" else None
    chats = [type(renderer).__name__, renderer.source, renderer.arguments, renderer.templates_read, date]
    keys = {each.name: getattr(config, each.name) for each in dataclasses.fields(config)}
    keys = {name: value for name, value in keys.items() if name not in _IGNORED_KEYS}
    rows = {
        key: [(table.columns, len(table), str(table.arrow_types), table.source) for table in own]
        for key, own in tables.items()
    }
    return _plain_digest([tokenizer, chats, keys, rows, job])


def entry_key(recipe: str, sources: Mapping[str, Any]) -> str | None:
    """Adds the code, and the content of each set's files, to a `recipe_digest`."""
    found = []
    try:
        code = _code_digest()
        if code is None:
            return None
        for key, source in sources.items():
            for reading, files in source_files(source):
                # A pipe can be read only once.
                if not (files and all(map(os.path.isfile, files))):
                    return None
                found.append([key, reading, [_file_digest(file) for file in files]])
    except (UsageError, OSError):
        # The reader will name the cause.
        return None
    return hashlib.sha256(json.dumps([recipe, code, found]).encode()).hexdigest()


def _plain_digest(value: Any) -> str | None:
    digest = xxhash.xxh3_128()
    pickler = PlainPickler(SimpleNamespace(write=digest.update), protocol=5)
    # Without its memo, a pickle does not depend on which equal objects are the same object.
    pickler.fast = True
    try:
        pickler.dump(value)
    except (pickle.PicklingError, RecursionError, ValueError):
        return None
    return digest.hexdigest()


def _file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@functools.cache
def _code_digest() -> list[str] | None:
    """All of mpt's source, since a list of the modules that matter would go out of date, and library versions."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    parts = [sys.version, *map(_file_digest, files)]
    # After an upgrade under a running process, the files are no longer the code that runs.
    # Linux gives the start of a process up to a second too early.
    started = psutil.Process().create_time() + 1
    if not files or any(file.stat().st_mtime > started for file in files):
        return None
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{library} {importlib.metadata.version(library)}")
    return parts
