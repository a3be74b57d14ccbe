"""Loads a user's function or class from `file.py:name` or `module:name`."""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from mpt.errors import UsageError, suggestion

_files: dict[Path, ModuleType] = {}
"""Each file is run once, so that an edit never changes a run that is under way."""
_digests: dict[Path, str] = {}
"""Of each source file, as it was when it was loaded or first seen loaded."""
_pinned: dict[str, "Source"] = {}
"""In a worker process, the user's modules by name, as the run found them."""
_named_files: set[str] = set()
"""The files of the modules that keys name. They count as the user's code, also in an installed package."""


class Source(NamedTuple):
    path: str
    text: bytes


def load_callable(spec: str) -> Callable[..., Any]:
    """Errors raised while the user's module runs keep their traceback."""
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise UsageError(f"{spec!r} should have the form file.py:name or module:name.")
    module = _load(location)
    _named_files.add(getattr(module, "__file__", None) or "")
    found = getattr(module, name, None)
    if not callable(found):
        raise UsageError(f"{location} has no function named {name!r}.{suggestion(name, dir(module))}")
    return found


def source_digests(spec: str) -> dict[str, str]:
    """Of the file that `spec` names and of the user's modules that it loads, by their paths from its folder."""
    location = spec.rpartition(":")[0]
    file = getattr(_load(location), "__file__", None)
    if file is None:
        return {}
    folder = Path(file).parent
    paths = [Path(file), *(_loaded_neighbours(folder) if location.endswith(".py") else _imported_files(location))]
    for path in paths:
        if path not in _digests and path.is_file():
            _digests[path] = _digest(path.read_bytes())
    return {os.path.relpath(path, folder): _digests[path] for path in paths if path in _digests}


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


def user_sources() -> dict[str, Source]:
    """The loaded modules, by name, that are no part of Python, of an installed package or of mpt."""
    installed = _installed_folders()
    sources = {}
    for name, file in _module_files().items():
        if file.endswith(".py") and not file.startswith(installed) and name not in ("__main__", "__mp_main__"):
            with contextlib.suppress(OSError):
                sources[name] = Source(file, Path(file).read_bytes())
    return sources


def is_users_file(file: str) -> bool:
    """Whether a key names this source file, or it is no part of Python, of an installed package or of mpt."""
    if not file.endswith(".py"):
        return file.startswith(("<ipython-", "<python-input-", "<stdin>"))
    is_kernel = f"{os.sep}mpt_kernels{os.sep}" in file
    return file in _named_files or not (is_kernel or file.startswith(_installed_folders()))


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), Path(__file__).parent]
    return tuple(f"{folder}{os.sep}" for folder in folders)


def pin_sources(sources: Mapping[str, Source]) -> None:
    """Makes this process import these texts, so that a worker which starts late does not run an edited file."""
    _pinned.update(sources)
    sys.meta_path.insert(0, _PinnedFinder())


class _PinnedFinder:
    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _pinned:
            return None
        file = _pinned[name].path
        return importlib.util.spec_from_file_location(name, file, loader=_PinnedLoader(name, file))


class _PinnedLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(_pinned[self.name].text, self.path, "exec", dont_inherit=True)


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
    for name, file in _module_files().items():
        stem = prefix + name.replace(".", os.sep)
        if file in (f"{stem}.py", f"{stem}{os.sep}__init__.py") and name.partition(".")[0] != __package__:
            found[Path(file)] = name
    return found


@functools.cache
def _imported_files(name: str) -> list[Path]:
    """The user's modules that this one imports, in any number of steps. Its folder may also hold unrelated code."""
    files = _module_files()
    found: dict[str, Path] = {}
    waiting = [name]
    while waiting:
        name = waiting.pop()
        if name not in found and is_users_file(files.get(name, "")) and os.path.isfile(files[name]):
            found[name] = Path(files[name])
            waiting += _imported_names(found[name], sys.modules[name].__package__)
    return list(found.values())


def _imported_names(path: Path, package: str | None) -> Iterator[str]:
    """Not all of these are modules."""
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # A relative import may be one of several that the module tries.
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _module_files() -> dict[str, str]:
    """The file of each loaded module that has one, by the module's name."""
    # Not getattr, which makes a lazy module import things.
    files = {name: vars(each).get("__file__") for name, each in list(sys.modules.items()) if type(each) is ModuleType}
    return {name: file for name, file in files.items() if isinstance(file, str)}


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
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"
    if name not in _pinned and not path.is_file():
        raise UsageError(f"{path} does not exist.")
    # As for a script, the file's neighbours can be imported.
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    source = _pinned[name].text if name in _pinned else path.read_bytes()
    # Not through Python's cache of bytecode, which misses an edit of the same length within a second.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    _digests[path] = _digest(source)
    return module
