"""The keys of a config class, with their defaults and meanings, read from the dataclasses themselves."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import json
import numbers
import sys
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from mpt.errors import UsageError, require

_TRUTH = {"true": True, "yes": True, "y": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "n": False, "off": False, "0": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_EXPECTED |= {list: "a list", Sequence: "a list", dict: "a mapping"}


@dataclasses.dataclass(frozen=True)
class Key:
    section: type
    field: dataclasses.Field
    default: Any

    @property
    def default_text(self) -> str:
        return json.dumps(self.default).strip('"')

    @property
    def is_text(self) -> bool:
        return self.field.type in (str, str | None)

    @property
    def holds_text(self) -> bool:
        return self.is_text or self.field.type in (list[str], list[str] | None, Sequence[str], dict[str, str])

    @property
    def holds_integers(self) -> bool:
        return self.field.type in (int, int | None, list[int], Sequence[int])

    @property
    def is_optional(self) -> bool:
        return self.field.type is Any or type(None) in typing.get_args(self.field.type)

    @property
    def has_entries(self) -> bool:
        """Whether `key.name=value` makes sense."""
        return self.field.type is Any or typing.get_origin(self.field.type) is dict

    @property
    def meaning(self) -> str:
        return _field_docstrings(self.section)[self.field.name]

    def convert(self, name: str, value: Any) -> Any:
        """A new copy of the value, of this key's type."""
        require(value is not None or self.is_optional, f"{name} needs a value.")
        return _converted(name, value, self.field.type)


def _converted(name: str, value: Any, kind: Any) -> Any:
    """Converts `value` to the type `kind`. `name` is the key, for messages.

    pydantic's conversions do not serve here. They take true for a number, and they copy an `EnvironmentText` into a
    plain string, which would put the values of environment variables into checkpoints.
    """
    origin = typing.get_origin(kind) or kind
    arguments = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _converted_to_first(name, value, arguments)
    if origin in (list, Sequence):
        require(not isinstance(value, str), f"{name} is a list: write [{value!r}].")
        if isinstance(value, list):
            return [_converted(name, item, arguments[0]) for item in value]
    elif origin is dict:
        if isinstance(value, dict):
            key_kind, item_kind = arguments
            return {_converted(name, key, key_kind): _converted(name, item, item_kind) for key, item in value.items()}
    elif origin is Any and isinstance(value, list):
        return _converted(name, value, list[Any])
    elif origin is Any and isinstance(value, dict):
        return _converted(name, value, dict[Any, Any])
    else:
        with contextlib.suppress(ValueError, KeyError, OverflowError):
            return _plain_scalar(value) if origin is Any else _scalar(value, origin)
    expected = _EXPECTED.get(origin, "text, a number, a list or a mapping")
    raise UsageError(f"{name} cannot be {value!r:.200}: {name} is {expected}.")


def _converted_to_first(name: str, value: Any, kinds: tuple[Any, ...]) -> Any:
    """Converts to the first type of a union that fits. If none does, the error is that of the last."""
    if value is None and types.NoneType in kinds:
        return None
    *others, last = (kind for kind in kinds if kind is not types.NoneType)
    for kind in others:
        with contextlib.suppress(UsageError):
            return _converted(name, value, kind)
    return _converted(name, value, last)


def _plain_scalar(value: Any) -> Any:
    """A value that YAML and JSON can hold. NumPy's numbers become Python's."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise ValueError


def _scalar(value: Any, kind: type) -> Any:
    if not isinstance(value, str | numbers.Real):
        raise ValueError
    if kind is str:
        return value if isinstance(value, str) else str(value)
    if kind is bool:
        return _TRUTH[str(value).lower()]
    if isinstance(value, bool) or (kind is int and not isinstance(value, str | numbers.Integral)):
        raise ValueError
    number = kind(value)
    # Larger integers overflow the floats and the 64-bit integers that they meet later.
    if kind is int and abs(number) >= 1 << 64:
        raise OverflowError
    return number


def schema_keys(schema: type) -> dict[str, Key]:
    return dict(_walk(schema, ""))


def _walk(schema: type, prefix: str, defaults: Any = None) -> Iterator[tuple[str, Key]]:
    for field in dataclasses.fields(schema):
        own = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        default = getattr(defaults, field.name, own)
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            yield from _walk(field.type, f"{prefix}{field.name}.", default)
        else:
            yield prefix + field.name, Key(schema, field, default)


@functools.cache
def _field_docstrings(section: type) -> dict[str, str]:
    """Python keeps no docstrings of fields, so they are read from the source of the class and of its bases."""
    found = {}
    for base in reversed(section.__mro__[:-1]):
        for statement, following in itertools.pairwise(_class_definitions(base.__module__)[base.__name__].body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                found[ast.unparse(statement.target)] = ast.literal_eval(following.value)
    return found


@functools.cache
def _class_definitions(module: str) -> dict[str, ast.ClassDef]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
