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
from collections.abc import Callable, Mapping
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
    if location.endswith(".py"):
        paths = {*_loaded_neighbours(folder), *_imported_files(Path(file), None, folder)}
    else:
        # The folder that holds a package may hold unrelated code too, so only its imports count.
        package = sys.modules[location].__package__
        paths = _imported_files(Path(file), package, Path(file).parents[package.count(".") + 1 if package else 0])
    loaded = {file, *_module_files().values()}
    found = {}
    for path in sorted(paths):
        if path in _digests or path.is_file():
            found[os.path.relpath(path, folder)] = digest = _digests.get(path) or _digest(path.read_bytes())
            if str(path) in loaded:
                _digests[path] = digest
    return found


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


def _imported_files(first: Path, package: str | None, root: Path) -> set[Path]:
    """`first` and the user's modules that it imports, in any number of steps. Those not yet loaded lie under `root`."""
    loaded = _module_files()
    found = {first}
    waiting = [(first, package)]
    while waiting:
        path, package = waiting.pop()
        for name in _imported_names(path.read_bytes(), package) if path.suffix == ".py" and path.is_file() else ():
            stem = root.joinpath(*name.split("."))
            for file in [Path(loaded[name])] if name in loaded else [stem / "__init__.py", stem.with_suffix(".py")]:
                if file not in found and is_users_file(str(file)) and file.is_file():
                    found.add(file)
                    waiting.append((file, name if file.stem == "__init__" else name.rpartition(".")[0]))
    return found


@functools.cache
def _imported_names(source: bytes, package: str | None) -> set[str]:
    """With the packages that hold them, and the module's own. Not all of these are modules."""
    names = [package] if package else []
    # An import that cannot work may be one of several that the module tries, or in a module that it never loads.
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with contextlib.suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{base}.{alias.name}" for alias in node.names]
    return {name.rsplit(".", count)[0] for name in names for count in range(name.count(".") + 1)}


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
