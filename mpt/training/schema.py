"""The keys of a config class, with their defaults and meanings, read from the dataclasses themselves."""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import typing
from collections.abc import Iterator
from typing import Any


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
        return self.is_text or self.field.type in (list[str], list[str] | None, dict[str, str])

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
    found = {}
    for base in reversed(section.__mro__[:-1]):
        module = ast.parse(inspect.getsource(inspect.getmodule(base)))  # type: ignore[arg-type]
        body = next(node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == base.__name__)
        for statement, following in itertools.pairwise(body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                found[ast.unparse(statement.target)] = ast.literal_eval(following.value)
    return found
