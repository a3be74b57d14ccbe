"""Loads a user's function or class from `file.py:name` or `module:name`."""

import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mpt.errors import UsageError, suggestion


def load_callable(spec: str) -> Callable[..., Any]:
    """Errors raised while the user's module runs keep their traceback."""
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise UsageError(f"{spec!r} should have the form file.py:name or module:name.")
    is_file = location.endswith(".py")
    module = _import_file(Path(location).expanduser().resolve()) if is_file else _import_module(location)
    found = getattr(module, name, None)
    if not callable(found):
        raise UsageError(f"{location} has no function named {name!r}.{suggestion(name, dir(module))}")
    return found


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"No module named {name!r}. Name a file as path/to/file.py:function.") from None
        raise


@functools.cache
def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    # As for a script, the file's neighbours can be imported.
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{zlib.crc32(bytes(path)):08x}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
