"""Expands `${key}` and `${oc.env:NAME}`, in OmegaConf's syntax.

OmegaConf itself expands a key again at each use, which takes exponential time, and forgets which text came from the
environment.
"""

import os
import re
from collections.abc import Callable, Collection
from typing import Any

from mpt.config.environment_text import EnvironmentText, Piece, joined, pieces_of
from mpt.config.yaml_files import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, read_yaml
from mpt.errors import UsageError, require, suggestion

Place = tuple[Any, ...]
"""The names and list indices that lead to a value."""
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_BRACE = re.compile(r"[{}]")


class Interpolation:
    def __init__(self, tree: dict[str, Any], here: str | None, convert: Callable[[str, Any], Any]) -> None:
        """`convert(key, value)` gives an expanded value the type of its key."""
        self._tree = tree
        self._here = here
        self._convert = convert
        self._done: dict[Place, tuple[Any, int, int]] = {}
        """Each expanded value, with the values and the characters that it adds at every further use."""
        self._open: list[Place] = []
        self._values = 0
        self._characters = 0

    def expand(self) -> dict[str, Any]:
        return self._value_at((), self._tree)

    def _value_at(self, place: Place, written: Any) -> Any:
        if place in self._done:
            value, values, characters = self._done[place]
            self._count(values, characters)
            return value
        if place in self._open:
            raise self._error(f"refers in a circle to {_key(place)}.")
        values_before = self._values
        characters_before = self._characters
        self._enter(place)
        self._count(1, 0)
        if isinstance(written, dict):
            value = {self._name(name): self._value_at((*place, name), item) for name, item in written.items()}
        elif isinstance(written, list):
            value = [self._value_at((*place, index), item) for index, item in enumerate(written)]
        else:
            value = self._text(written) if isinstance(written, str) else written
        self._open.pop()
        value = self._convert(_key(place), value)
        self._done[place] = value, self._values - values_before, self._characters - characters_before
        return value

    def _name(self, name: Any) -> Any:
        expanded = self._text(name) if isinstance(name, str) else name
        if isinstance(expanded, list | dict):
            raise self._error("has a name that expands to a list or a mapping.")
        return expanded

    def _text(self, text: str) -> Any:
        """A text that is one reference and nothing else has the type of what it refers to."""
        if isinstance(text, EnvironmentText):  # It has been expanded before.
            self._count(0, len(text))
            return text
        pieces = []
        position = 0
        while opening := _OPENING.search(text, position):
            backslashes = len(opening[1])
            self._count(1, opening.end() - position)
            pieces.append(Piece(text[position : opening.start()] + "\\" * (backslashes // 2)))
            position = opening.end()
            if backslashes % 2:
                pieces.append(Piece("${"))
                continue
            end = self._closing_brace(text, position)
            self._enter(self._open[-1])
            value = self._reference(text[position:end].strip())
            self._open.pop()
            position = end + 1
            if opening.span() == (0, 2) and position == len(text):
                return value
            if isinstance(value, list | dict):
                raise self._error("puts a list or a mapping inside text.")
            pieces += pieces_of(value if isinstance(value, str) else str(value))
        self._count(0, len(text) - position)
        return joined(piece for piece in [*pieces, Piece(text[position:])] if piece.text or piece.variable)

    def _closing_brace(self, text: str, start: int) -> int:
        depth = 1
        for brace in _BRACE.finditer(text, start):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return brace.start()
        raise self._error("has a ${ that is not closed. Write \\${ for the text itself.")

    def _reference(self, body: str) -> Any:
        resolver, colon, argument = body.partition(":")
        if not colon or "${" in resolver:
            return self._lookup(str(self._text(body)))
        if resolver.strip() == "oc.env":
            return self._environment(argument)
        if resolver.strip() == "oc.decode":
            return self._decoded(self._argument(argument))
        raise self._error(f"uses ${{{resolver}:...}}, but only oc.env and oc.decode exist.")

    def _argument(self, written: str) -> Any:
        written = written.strip()
        is_quoted = len(written) > 1 and written[0] == written[-1] and written[0] in "'\""
        return None if written == "null" else self._text(written[1:-1] if is_quoted else written)

    def _environment(self, arguments: str) -> Any:
        written_name, comma, default = arguments.partition(",")
        name = str(self._argument(written_name))
        if not re.fullmatch(r"[\w.-]+", name):
            raise self._error("must name a variable, as in ${oc.env:NAME}.")
        if name in os.environ:
            self._count(0, len(os.environ[name]))
            return joined([Piece(os.environ[name], name)])
        if not comma:
            raise self._error(f"reads the environment variable {name}, which is not set.")
        value = self._argument(default)
        return value if value is None or isinstance(value, str) else str(value)

    def _decoded(self, text: Any) -> Any:
        if not isinstance(text, str):
            return text
        value = read_yaml(text, f"What oc.decode reads for {_key(self._open[-1])}")
        if isinstance(value, list | dict):
            raise self._error("decodes a list or a mapping. Write it as YAML, with a reference for each item.")
        return text if isinstance(value, str) else value

    def _lookup(self, key: str) -> Any:
        if key == "here" and self._here is not None:
            self._count(0, len(self._here))
            return self._here
        dots = len(key) - len(key.lstrip("."))
        start = self._open[-1][:-dots] if dots else ()
        place: Place = ()
        value: Any = self._tree
        is_expanded = False
        for name in [*start, *re.findall(r"[^.\[\]]+", key)]:
            if isinstance(value, str) and not is_expanded:
                value = self._value_at(place, value)
                is_expanded = True
            if isinstance(value, list) and re.fullmatch(r"[0-9]{1,9}", str(name)):
                name = int(name)
            names = _names_in(value)
            if name not in names:
                hint = suggestion(str(name), [each for each in names if isinstance(each, str)])
                raise self._error(f"refers to ${{{key}}}, which is no key.{hint} Write \\${{ for the text itself.")
            place = (*place, name)
            value = value[name]
        return value if is_expanded else self._value_at(place, value)

    def _enter(self, place: Place) -> None:
        if len(self._open) > 2 * MAX_DEPTH:
            raise self._error(f"is nested more than {2 * MAX_DEPTH} deep, counting each ${{...}}.")
        self._open.append(place)

    def _count(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        require(self._values <= MAX_VALUES, f"The config expands to more than {MAX_VALUES:,} values.")
        require(self._characters <= MAX_CHARACTERS, f"The config expands to more than {MAX_CHARACTERS:,} characters.")

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"{_key(self._open[-1])} {problem}")


def _names_in(value: Any) -> Collection[Any]:
    """The indices of a list, or the keys of a mapping."""
    if isinstance(value, list):
        return range(len(value))
    return value if isinstance(value, dict) else ()


def _key(place: Place) -> str:
    return ".".join(map(str, place))
