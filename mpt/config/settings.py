"""Builds a config from its defaults, then a recipe or file, then `key=value` pairs."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from mpt.config.environment_text import (
    EnvironmentText,
    comparable,
    escape,
    expression,
    map_text,
    recorded,
    variables_in,
)
from mpt.config.foreign_keys import foreign_key_hint
from mpt.config.interpolation import Interpolation
from mpt.config.rl import PPOConfig
from mpt.config.schema import Key, schema_keys
from mpt.config.yaml_files import MAX_CHARACTERS, MAX_DEPTH, read_yaml, write_yaml
from mpt.errors import UsageError, require, suggestion
from mpt.nesting import is_nested_deeper

Config = TypeVar("Config")
Keys = Mapping[str, Key]
RECIPES = Path(__file__).parents[1] / "recipes"
_FREE_TEXT = ("chat_template", "chat_template_kwargs", "stop", "prompt", "system", "loss_args", "advantage_args")
"""The keys whose text may hold a `${` of its own, by their last name."""
_ALTERNATIVES = ({"train.steps", "train.epochs"}, {"optim.warmup_steps", "optim.warmup_ratio"})
_CLEAR_REFERENCE = re.compile(r"(?<!\\)\$\{(?:oc\.env:[^{}]+|(?P<key>\w+(?:\.\w+)+))\}")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_config(
    source: str | Path | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    schema: type[Config] = PPOConfig,  # type: ignore[assignment]
) -> Config:
    """`source` is a recipe's name or a YAML file. `overrides` are `key=value` strings, or dotted keys with values."""
    keys = schema_keys(schema)
    path = _find_file(source) if source else None
    if isinstance(overrides, Mapping):
        pairs = [(key, _literal(value, key)) for key, value in _flatten(overrides, keys)]
    else:
        pairs = [_parse(override, keys) for override in overrides]
    if path:
        pairs = _without_replaced(_read_file(path, keys), pairs) + pairs
    defaults = [(name, _literal(key.default, name)) for name, key in keys.items()]
    tree: dict[str, Any] = {}
    for key, value in defaults + pairs:
        _assign(tree, key, value, keys)

    def convert(key: str, value: Any) -> Any:
        if key not in keys:
            return value
        require(not is_nested_deeper(value, MAX_DEPTH), f"{key} is nested more than {MAX_DEPTH} deep.")
        return keys[key].convert(key, value)

    values = Interpolation(tree, str(path.resolve().parent) if path else None, convert).expand()
    try:
        return _build(schema, values)
    except UsageError as error:
        raise UsageError(_naming_variables(str(error), values)) from None


def _without_replaced(in_file: list[tuple[str, Any]], overrides: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """An override also replaces the file's value of the key that is its alternative."""
    given = {key for key, value in overrides if value is not None}
    replaced = {key for alternatives in _ALTERNATIVES if given & alternatives for key in alternatives - given}
    return [(key, value) for key, value in in_file if key not in replaced]


def checked_copy(config: Config) -> Config:
    """Validates a config again, since Python code may have changed its fields."""
    return load_config(None, _fields_of(config), type(config))


def flat_settings(config: Any) -> dict[str, Any]:
    """The settings by key, safe to store and to show: no text from the environment, and no password of a URL."""
    return {key: recorded(value, key) for key, value in _flat_values(config).items()}


def comparable_settings(saved: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """A checkpoint's settings, safe to show. Each equals that of `flat_settings(config)` if it means the same."""
    current = _flat_values(config)
    return {key: comparable(value, current.get(key), key) for key, value in saved.items()}


def to_yaml(config: Any) -> str:
    """Text that `load_config` reads back as the same config, given the same environment."""
    passwords: dict[str, str] = {}
    return write_yaml(map_text(_fields_of(config), lambda text: expression(text, passwords)))


def _flat_values(config: Any) -> dict[str, Any]:
    return dict(_flatten(_fields_of(config), schema_keys(type(config))))


def _fields_of(config: Any) -> dict[str, Any]:
    return {key: _fields_of(value) if dataclasses.is_dataclass(value) else value for key, value in vars(config).items()}


def _build(schema: Any, values: dict[str, Any]) -> Any:
    fields = dataclasses.fields(schema)
    sections = {
        each.name: _build(each.type, values[each.name]) for each in fields if dataclasses.is_dataclass(each.type)
    }
    return schema(**values | sections)


def _naming_variables(message: str, values: Any) -> str:
    """Puts the names of environment variables in place of their values."""
    for name, text in variables_in(values).items():
        if text.strip():
            message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", f"${{oc.env:{name}}}", message)
    return message


def _literal(value: Any, key: str, depth: int = 0) -> Any:
    """A Python value in the form of a file's values, so that none of its text is expanded."""
    require(depth <= MAX_DEPTH, f"{key} is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, str | os.PathLike):
        return value if isinstance(value, EnvironmentText) else escape(os.fspath(value))
    if isinstance(value, Mapping):
        return {_literal(name, key): _literal(item, key, depth + 1) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_literal(item, key, depth + 1) for item in value]
    return value


def _find_file(source: str | Path) -> Path:
    path = RECIPES / f"{source}.yaml" if source in recipe_names() else Path(os.path.expanduser(source))
    require(os.path.isfile(path), f"{source} is neither a file nor one of the recipes: {', '.join(recipe_names())}.")
    return path


def _read_file(path: Path, keys: Keys) -> list[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
    written = read_yaml(content, str(path), keep_spelling=True) or {}
    require(isinstance(written, dict), f"{path} must hold keys with values, as in `train: {{steps: 10}}`.")
    typed = dict(_flatten(read_yaml(content, str(path)) or {}, keys))
    pairs: dict[str, Any] = {}
    for key, text in _flatten(written, keys):
        require(key not in pairs, f"{path} sets {key} twice.")
        pairs[key] = text if _keeps_spelling(key, keys) else typed.get(key, text)
    return list(pairs.items())


def _owner(key: str, keys: Keys) -> str | None:
    """The key itself, or the key of which it is an entry."""
    return key if key in keys else next((known for known in keys if key.startswith(f"{known}.")), None)


def _keeps_spelling(key: str, keys: Keys) -> bool:
    """Whether the key's own type, and not YAML, decides what a value means."""
    owner = _owner(key, keys)
    return owner is not None and (keys[owner].holds_text or keys[owner].holds_integers)


def _flatten(values: Mapping[str, Any], keys: Keys, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if (value is None or isinstance(value, Mapping)) and any(known.startswith(f"{key}.") for known in keys):
            yield from _flatten(value or {}, keys, f"{key}.")
        else:
            yield key, value


def _parse(override: str, keys: Keys) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    require(equals, f"{override!r} should have the form key=value. A recipe or a file comes first.")
    # An unset shell variable must not make the current folder the output.
    require(text or key in ("prompt", "system"), f"{override} has no value. Give one, or null for none.")
    value = _parse_value(key, text, keys)
    if (_owner(key, keys) or "").rpartition(".")[2] in _FREE_TEXT:
        value = map_text(value, lambda each: _escape_unclear(each, keys))
    return key, value


def _parse_value(key: str, text: str, keys: Keys) -> Any:
    # Text stays as it was typed: YAML would turn 007 into 7, and read a colon as a mapping.
    if key in keys and keys[key].is_text and text != "null":
        return text
    if _keeps_spelling(key, keys):
        return read_yaml(text, key, keep_spelling=True)
    value = read_yaml(text, key)
    # In a path, " #" starts no comment.
    return text if isinstance(value, str) and text[0] not in "'\"" else value


def _escape_unclear(text: str, keys: Keys) -> str:
    """Makes every `${` literal but those of `${oc.env:NAME}` and of a known `${section.key}`."""
    parts = []
    position = 0
    for match in _CLEAR_REFERENCE.finditer(text):
        if match["key"] is None or _owner(match["key"], keys):
            parts += [escape(text[position : match.start()]), match[0]]
            position = match.end()
    return "".join([*parts, escape(text[position:])])


def _assign(tree: dict[str, Any], key: str, value: Any, keys: Keys) -> None:
    owner = _owner(key, keys)
    if owner is None or (owner != key and not keys[owner].has_entries):
        raise _unknown_key_error(key, value, keys)
    *parents, name = key.split(".")
    require(len(parents) < MAX_DEPTH, f"{key} is nested more than {MAX_DEPTH} deep.")
    for parent in parents:
        # A copy, because a YAML alias may share the mapping with another key.
        tree[parent] = dict(tree[parent]) if isinstance(tree.get(parent), dict) else {}
        tree = tree[parent]
    tree[name] = value


def _unknown_key_error(key: str, value: Any, keys: Keys) -> UsageError:
    sections = {known.partition(".")[0] for known in keys}
    if key in sections:
        return UsageError(f"{key} is a section: set its keys, as in {key}.name=value.")
    if hint := foreign_key_hint(key, value, keys):
        return UsageError(f"Unknown key {key}.{hint}")
    namesakes = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f" Did you mean {namesakes[0]}?" if len(namesakes) == 1 else suggestion(key, [*keys, *sections])
    return UsageError(f"Unknown key {key}.{hint or ' --help lists the keys.'}")
