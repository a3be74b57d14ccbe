"""Reads a request's JSON into a pydantic model, and words what is wrong with it."""

import json
import reprlib
import types
import typing
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from mpt.errors import UsageError, require, suggestion
from mpt.nesting import is_nested_deeper

Json = dict[str, Any]
MAX_DEPTH = 64
_KINDS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_TOO_DEEP = f"The body's JSON may be nested {MAX_DEPTH} levels deep at most."


class Fields(BaseModel):
    """A JSON object. No value is converted from another type, and null counts as absent."""

    model_config = ConfigDict(strict=True, frozen=True)

    @classmethod
    def read(cls, values: Any, where: str = "") -> Self:
        """`where` names an object inside the body. Names that are not fields are left to the caller."""
        if not isinstance(values, dict):
            raise UsageError(f"{where} must be an object, not {shown(values)}.")
        given = {name: values[name] for name in cls.model_fields.keys() & values if values[name] is not None}
        try:
            return cls.model_validate(given)
        except ValidationError as failure:
            raise cls._first_error(failure, given, where) from None

    @classmethod
    def refuse_others(
        cls, values: Json, neutral: Mapping[str, list[Any]], without_effect: typing.Container[str]
    ) -> None:
        """A name that is not a field must be without effect, or have one of its `neutral` values."""
        fields = cls.model_fields
        for name, value in values.items():
            if value is None or name in fields or name in without_effect or value in neutral.get(name, ()):
                continue
            if name in neutral:
                raise unsupported(name, value, neutral[name])
            raise UsageError(f"{unsupported(name, value)}{suggestion(name[:60], list(fields))}")

    @classmethod
    def _first_error(cls, failure: ValidationError, given: Json, where: str) -> UsageError:
        error = failure.errors(include_url=False, include_input=False)[0]
        if error["type"] == "value_error":
            return UsageError(error["ctx"]["error"])
        name = str(error["loc"][0])
        field, path = cls.model_fields[name], f"{where}.{name}" if where else name
        if error["type"] == "missing":
            return UsageError(f"{path} is required.")
        if error["type"] in ("greater_than_equal", "less_than_equal"):
            bounds = {key: getattr(each, key) for each in field.metadata for key in ("ge", "le") if hasattr(each, key)}
            return UsageError(f"{path} must be from {bounds['ge']} to {bounds['le']}, not {shown(given[name])}.")
        return UsageError(f"{path} must be {_kinds(field.annotation)}, not {shown(given[name])}.")


def decode_body(body: bytes) -> Json:
    try:
        values = json.loads(body)
    except ValueError as error:
        raise UsageError(f"The body is not valid JSON: {error}") from None
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None
    require(isinstance(values, dict), "The body must be a JSON object.")
    if body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        require(not is_nested_deeper(values, MAX_DEPTH), _TOO_DEEP)
    return values


def unsupported(name: str, value: Any, allowed: list[Any] | None = None) -> UsageError:
    advice = f" Here it can only be {' or '.join(map(json.dumps, allowed))}." if allowed else ""
    return UsageError(f"mpt does not support {name[:60]!a}={shown(value)}.{advice}")


def shown(value: Any) -> str:
    return reprlib.repr(value)[:60]


def _kinds(annotation: Any) -> str:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    options = typing.get_args(annotation) if is_union else (annotation,)
    return " or ".join(_KINDS[typing.get_origin(each) or each] for each in options if each is not types.NoneType)
