"""Builds a config from its defaults, then a recipe or file, then `key=value` pairs."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mpt.errors import UsageError, require, suggestion
from mpt.training.rl.config import PPOConfig
from mpt.training.schema import Key, schema_keys

Config = TypeVar("Config")
RECIPES = Path(__file__).parents[1] / "recipes"


class _AsWritten(yaml.SafeLoader):
    """Leaves every scalar but null as text, where YAML would read `no` as false and `010` as 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_config(
    source: str | Path | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    schema: type[Config] = PPOConfig,  # type: ignore[assignment]
) -> Config:
    """`source` is a recipe's name or a YAML file. `overrides` are `key=value` strings, or dotted keys with values."""
    keys = schema_keys(schema)
    pairs = _read_file(source, keys) if source else []
    given = _flatten(overrides, keys) if isinstance(overrides, Mapping) else (_parse(each, keys) for each in overrides)
    pairs += ((key, _map_text(value, _escape)) for key, value in given)
    config = OmegaConf.structured(schema)
    for key, value in pairs:
        _assign(config, key, value, keys)
    with _reporting("The config"):
        return OmegaConf.to_object(config)  # type: ignore[return-value]


def checked_copy(config: Config) -> Config:
    """Validates a config again, since Python code may have changed its fields."""
    return load_config(None, _fields_of(config), type(config))


def flat_settings(config: Any) -> dict[str, Any]:
    return dict(_flatten(_fields_of(config), schema_keys(type(config))))


def to_yaml(config: Any) -> str:
    """Text that `load_config` reads back as the same config."""
    return OmegaConf.to_yaml(_map_text(_fields_of(config), _escape))


def _fields_of(config: Any) -> dict[str, Any]:
    return {key: _fields_of(value) if dataclasses.is_dataclass(value) else value for key, value in vars(config).items()}


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return change(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def _escape(text: str) -> str:
    """Only a file's `${...}` are expanded. Elsewhere they belong to a template or a stop string."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


@contextlib.contextmanager
def _reporting(subject: str) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UsageError(f"{subject}: {str(error).splitlines()[0]}") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{subject}: position {error.position} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, OSError) as error:
        advice = ". Indent with spaces, not tabs, and quote text." if "cannot start any token" in str(error) else ""
        raise UsageError(f"{subject}: {' '.join(str(error).split())}{advice}") from None


def _read_file(source: str | Path, keys: Mapping[str, Key]) -> list[tuple[str, Any]]:
    path = RECIPES / f"{source}.yaml" if source in recipe_names() else Path(source).expanduser()
    require(path.is_file(), f"{source} is neither a file nor one of the recipes: {', '.join(recipe_names())}.")
    with _reporting(str(path)), path.open("rb") as file:
        content: Any = OmegaConf.to_container(OmegaConf.load(file))
        written = yaml.load(path.read_bytes(), _AsWritten) or {}
    require(isinstance(written, dict), f"{path} must hold keys with values, as in `train: {{steps: 10}}`.")
    texts, here = dict(_flatten(written, keys)), str(path.resolve().parent)
    pairs: dict[str, Any] = {}
    for key, value in _flatten(content, keys):
        require(key not in pairs, f"{path} sets {key} twice.")
        pairs[key] = texts[key] if _keeps_spelling(key, keys) else value
    return list(_map_text(pairs, lambda text: text.replace("${here}", here)).items())


def _owner(key: str, keys: Mapping[str, Key]) -> str | None:
    """The key itself, or the key of which it is an entry."""
    return next((known for known in keys if f"{key}.".startswith(f"{known}.")), None)


def _keeps_spelling(key: str, keys: Mapping[str, Key]) -> bool:
    """Whether the key's own type, and not YAML, decides what a value means."""
    owner = _owner(key, keys)
    return owner is not None and (keys[owner].holds_text or keys[owner].field.type in (int, int | None))


def _flatten(values: Mapping[str, Any], keys: Mapping[str, Key], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if any(known.startswith(f"{key}.") for known in keys) and (value is None or isinstance(value, Mapping)):
            yield from _flatten(value or {}, keys, f"{key}.")
        else:
            yield key, value


def _parse(override: str, keys: Mapping[str, Key]) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    require(equals, f"{override!r} should have the form key=value. A recipe or a file comes first.")
    # An unset shell variable must not make the current folder the output.
    require(text or key in ("prompt", "system"), f"{override} has no value. Give one, or null for none.")
    # Text stays as it was typed: YAML would turn 007 into 7, and read a colon as a mapping.
    if key in keys and keys[key].is_text and text != "null":
        return key, text
    with _reporting(override):
        if _keeps_spelling(key, keys):
            return key, yaml.load(text, _AsWritten)
        value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index, call-overload]
    # In a path, " #" starts no comment.
    return key, text if isinstance(value, str) and text[0] not in "'\"" else value


def _assign(config: DictConfig, key: str, value: Any, keys: Mapping[str, Key]) -> None:
    owner = _owner(key, keys)
    if owner is None or (owner != key and not keys[owner].has_entries):
        namesakes = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
        sections = {known.partition(".")[0] for known in keys}
        require(key not in sections, f"{key} is a section: set its keys, as in {key}.name=value.")
        hint = suggestion(key, [*keys, *sections]) if len(namesakes) != 1 else f" Did you mean {namesakes[0]}?"
        raise UsageError(f"Unknown key {key}.{hint or ' --help lists the keys.'}")
    is_list = keys[owner].field.type in (list[str], list[str] | None, list[int])
    require(not (is_list and isinstance(value, str) and "${" not in value), f"{key} is a list: write [{value!r}].")
    require(keys[owner].field.type is not bool or type(value) is not int or value in (0, 1), f"{key} is true or false.")
    require(value is not None or owner != key or keys[key].is_optional, f"{key} needs a value.")
    with _reporting(f"{key} cannot be {value!r}"):
        if owner != key and not OmegaConf.is_dict(OmegaConf.select(config, owner)):
            OmegaConf.update(config, owner, {}, merge=False)
        OmegaConf.update(config, key, value, merge=False)
