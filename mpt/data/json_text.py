"""Decodes JSON from outside: no name may appear twice in an object, and the depth is limited."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mpt.data import limits
from mpt.errors import UsageError
from mpt.nesting import is_nested_deeper

_SPACE = re.compile(r"[ \t\n\r]*")
_LONGEST_TOKEN = 16  # An error this close to the end of the text may only mean that the rest has not been read.


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"the name {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.60} appears twice")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def decode_json(text: str) -> Any:
    """Like `json.loads`, with this module's limits. It raises nothing but ValueError."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None
    _check_depth(value, text, 0, len(text))
    return value


def _check_depth(value: Any, text: str, start: int, end: int) -> None:
    # Counting brackets is much faster than walking the value, and clears nearly every row.
    may_be_deep = end - start > 2 * limits.MAX_DEPTH and (
        text.count("[", start, end) + text.count("{", start, end) > limits.MAX_DEPTH
    )
    if may_be_deep and is_nested_deeper(value, limits.MAX_DEPTH):
        raise ValueError(limits.TOO_DEEP)


def json_error(path: str, error: ValueError, line: int | None, columns_before: int = 0) -> UsageError:
    """`columns_before` is the length of the start of the line that the decoder was not given."""
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg}, column {columns_before + error.colno}"
    where = f"{path}, line {line}" if line else path
    return UsageError(f"{where}: invalid JSON ({cause}).")


class JsonList:
    """The items of one JSON list that arrives in chunks, each with its length. Only one item is held at a time."""

    def __init__(self, path: str, chunks: Iterator[str]) -> None:
        self._path = path
        self._chunks = chunks
        self._text = ""
        self._position = 0
        self._lines_before = 0
        self._columns_before = 0

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        self._expect("[")
        if self._peek() == "]":
            self._expect("]")
        else:
            yield self._item()
            while self._expect(",]") == ",":
                yield self._item()
        if self._peek():
            raise self._error(json.JSONDecodeError("Extra data", self._text, self._position))

    def _item(self) -> tuple[Any, int]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
                _check_depth(value, self._text, self._position, end)
                break
            except RecursionError:
                raise self._error(ValueError(limits.TOO_DEEP)) from None
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_TOKEN
                if not (may_be_cut and self._read_more()):
                    raise self._error(error) from None
            except ValueError as error:
                raise self._error(error) from None
        length = end - self._position
        self._require_fits(length)
        self._position = end
        return value, length

    def _peek(self) -> str:
        """Skips whitespace, and returns the next character, or an empty string at the end of the file."""
        while True:
            self._position = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _expect(self, allowed: str) -> str:
        found = self._peek()
        if not found or found not in allowed:
            wanted = " or ".join(map(repr, allowed))
            raise self._error(json.JSONDecodeError(f"Expecting {wanted}", self._text, self._position))
        self._position += 1
        return found

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long item is decoded only a few times. False at the end of the file."""
        unread = len(self._text) - self._position
        self._require_fits(unread)
        chunks = []
        length = 0
        for chunk in self._chunks:
            chunks.append(chunk)
            length += len(chunk)
            if length >= unread or unread + length > limits.MAX_ROW_CHARACTERS:
                break
        if not chunks:
            return False
        self._count_read_text()
        self._text = "".join([self._text[self._position :], *chunks])
        self._position = 0
        return True

    def _count_read_text(self) -> None:
        """The text that has been read is about to be dropped, but errors must still name its lines and columns."""
        self._lines_before += self._text.count("\n", 0, self._position)
        line_start = self._text.rfind("\n", 0, self._position) + 1
        if line_start:
            self._columns_before = 0
        self._columns_before += self._position - line_start

    def _line_at(self, position: int) -> int:
        return self._lines_before + self._text.count("\n", 0, position) + 1

    def _require_fits(self, length: int) -> None:
        if length > limits.MAX_ROW_CHARACTERS:
            raise UsageError(f"{self._path}, line {self._line_at(self._position)}: {limits.ROW_TOO_LARGE}.")

    def _error(self, error: ValueError) -> UsageError:
        line = self._line_at(getattr(error, "pos", self._position))
        is_first_line_in_memory = line == self._lines_before + 1
        return json_error(self._path, error, line, self._columns_before if is_first_line_in_memory else 0)
