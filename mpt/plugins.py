"""Loads a user's function or class from `file.py:name` or `module:name`."""

import hashlib
import importlib
import importlib.util
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mpt.errors import UsageError, suggestion

_files: dict[Path, ModuleType] = {}
"""Each file is run once, so that an edit never changes a run that is under way."""
_digests: dict[Path, str] = {}
"""Of each source file, as it was when it was loaded or first seen loaded."""


def load_callable(spec: str) -> Callable[..., Any]:
    """Errors raised while the user's module runs keep their traceback."""
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise UsageError(f"{spec!r} should have the form file.py:name or module:name.")
    module = _load(location)
    found = getattr(module, name, None)
    if not callable(found):
        raise UsageError(f"{location} has no function named {name!r}.{suggestion(name, dir(module))}")
    return found


def source_digests(spec: str) -> dict[str, str]:
    """Of the file that `spec` names and of the modules beside it that are loaded, by their paths from its folder."""
    location = spec.rpartition(":")[0]
    file = getattr(_load(location), "__file__", None)
    if file is None:
        return {}
    folder = Path(file).parent
    paths = [Path(file), *(_loaded_neighbours(folder) if location.endswith(".py") else ())]
    for path in paths:
        if path not in _digests and path.is_file():
            _digests[path] = _digest(path.read_bytes())
    return {str(path.relative_to(folder)): _digests[path] for path in paths if path in _digests}


def forget_edited_files() -> None:
    """Lets a new trainer in the same process, as in a notebook, run what the files hold now."""
    edited = {path for path, digest in _digests.items() if not path.is_file() or _digest(path.read_bytes()) != digest}
    for path in list(_files):
        neighbours = _loaded_neighbours(path.parent)
        if edited & {path, *neighbours}:
            del _files[path]
            _digests.pop(path, None)
            for neighbour in edited & neighbours.keys():
                del sys.modules[neighbours[neighbour]], _digests[neighbour]


def _load(location: str) -> ModuleType:
    if not location.endswith(".py"):
        return _import_module(location)
    path = Path(location).expanduser().resolve()
    if path not in _files:
        _files[path] = _import_file(path)
    return _files[path]


def _loaded_neighbours(folder: Path) -> dict[Path, str]:
    """The names of the modules that were imported from `folder`, by their files."""
    found, prefix = {}, f"{folder}{os.sep}"
    for name, module in list(sys.modules.items()):
        # Not getattr, which makes a lazy module import things.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        stem = prefix + name.replace(".", os.sep)
        if file in (f"{stem}.py", f"{stem}{os.sep}__init__.py") and name.partition(".")[0] != __package__:
            found[Path(file)] = name
    return found


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"No module named {name!r}. Name a file as path/to/file.py:function.") from None
        raise


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    # As for a script, the file's neighbours can be imported.
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{zlib.crc32(bytes(path)):08x}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    source = path.read_bytes()
    # Not through Python's cache of bytecode, which misses an edit of the same length within a second.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    _digests[path] = _digest(source)
    return module
