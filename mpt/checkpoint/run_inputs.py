"""The files that a run's keys name: what it reads, and the user's code that it runs."""

import contextlib
import dis
import fnmatch
import functools
import glob
import hashlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mpt.config.run import RunConfig
from mpt.errors import require
from mpt.files.ownership import require_apart
from mpt.plugins import source_digests

DATA_KEYS = ("data.train", "data.eval")
PATH_KEYS = (
    *("model.path", "reference.path", "critic.path", "reward.model", "lora.path", "train.init_from"),
    *("data.chat_template", "data.tokenizer", "teacher.path", "teacher.by_source"),
)
CODE_KEYS = (
    *("reward.function", "eval.function", "rollout.function", "rollout.engine"),
    *("rollout.tools", "rollout.environment", "reward.by_source"),
    *("algorithm.loss", "algorithm.advantage"),
)

Fingerprints = dict[str, str]
"""By a name for the user, such as "rewards.py (reward.function)"."""


def require_inputs_apart(config: RunConfig, written: Sequence[Path]) -> None:
    """Refuses a run that would write where it reads."""
    for key, name in _texts(config, (*DATA_KEYS, *PATH_KEYS)):
        require_apart(written, {key: name})
    for key, spec in _code_specs(config):
        require_apart(written, {key: spec.rpartition(":")[0]})
    for key, name in _texts(config, DATA_KEYS):
        if glob.has_magic(name) and not os.path.exists(pattern := os.path.expanduser(name)):
            for target in written:
                require(
                    not _would_match(pattern, target),
                    f"{key}={name} would also read {target}, which the run writes. Choose another output or pattern.",
                )


def code_fingerprints(config: RunConfig, given: Mapping[str, Any]) -> Fingerprints:
    """Of the code that the keys name, of the chat template's file, and of the functions `given` from Python."""
    # One key can name files of the same name in several folders.
    digests: dict[str, set[str]] = {}
    for key, spec in _code_specs(config):
        for file, digest in source_digests(spec).items():
            digests.setdefault(f"{file} ({key})", set()).add(digest)
    prints = {name: " ".join(sorted(each)) for name, each in digests.items()}
    for key, name in _texts(config, ["data.chat_template"]):
        if os.path.isfile(path := os.path.expanduser(name)):
            prints[key] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
    for argument, functions in given.items():
        sources = map(_definition_of, [functions] if callable(functions) else functions)
        prints[argument] = hashlib.sha256("\n".join(sources).encode()).hexdigest()
    return prints


def changed_code(saved: Fingerprints, current: Fingerprints) -> list[str]:
    """A module that only one side has imported so far is no change."""
    return [name for name, digest in current.items() if saved.get(name, digest) != digest]


def _definition_of(function: Any) -> str:
    """Its source, and the plain values that were bound to it or that it reads as constants."""
    values: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        values |= {f"argument {index}": value for index, value in enumerate(function.args)} | function.keywords
        function = function.func
    if inspect.isfunction(function):
        # A variable that the function assigns to is its state, such as a count of calls, and no part of its meaning.
        assigned = {each.argval for each in dis.get_instructions(function) if each.opname.startswith("STORE_")}
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name in cells.keys() - assigned:
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                values[name] = cells[name].cell_contents
        source_names = set(re.findall(r"\b[A-Z][A-Z_0-9]*\b", _source_of(function)))
        values |= {name: function.__globals__[name] for name in source_names & function.__globals__.keys() - assigned}
    plain = sorted((name, repr(value)) for name, value in values.items() if _is_plain(value))
    return f"{_source_of(function)}{plain}"


def _is_plain(value: Any) -> bool:
    """Whether it cannot change, and reads the same in every process."""
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, str | int | float | None)


def _source_of(function: Any) -> str:
    defined = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    try:
        return inspect.getsource(defined)
    except (OSError, TypeError):
        return defined.__qualname__


def _would_match(pattern: str, target: Path) -> bool:
    """Whether the pattern takes in `target` or a file in it, now or once the run has written it."""
    real = Path(os.path.realpath(pattern))
    for future in (target.resolve(), target.resolve() / "step_1.jsonl")[: 1 + (target.name == "rollouts")]:
        if len(real.parts) == len(future.parts) and all(map(fnmatch.fnmatchcase, future.parts, real.parts)):
            return True
        if "**" in real.parts[-2:-1] and future.is_relative_to(real.parents[1]) and future.match(real.name):
            return True
    return False


def _code_specs(config: RunConfig) -> Iterator[tuple[str, str]]:
    return ((key, spec) for key, spec in _texts(config, CODE_KEYS) if ":" in spec)


def _texts(config: RunConfig, keys: Sequence[str]) -> Iterator[tuple[str, str]]:
    for key in keys:
        section, name = key.split(".")
        value = getattr(getattr(config, section, None), name, None)
        yield from ((key, text) for text in _leaves(value))


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Mapping):
        # A mapping either gives its keys weights, or gives its values names.
        for name, item in value.items():
            yield from _leaves(name if isinstance(item, int | float) else item)
    elif isinstance(value, Sequence):
        for item in value:
            yield from _leaves(item)
