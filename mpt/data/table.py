"""Rows in memory, with their origin for error messages."""

import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mpt.errors import UsageError

_KNOWN_COLUMNS = ("prompt", "text", "messages", "completion", "chosen", "rejected", "tools", "chat_template_kwargs")


@dataclass
class Table:
    """Stored by column, because a dict for each row would take several times the memory."""

    name: str
    columns: dict[str, list[Any]]
    numbers: Sequence[int]
    """Each row's place in its source, from 1, counted in `unit`."""
    unit: str = "row"
    pads_objects: bool = False
    """Arrow gives every object in a column the keys of all the others, set to None."""

    @classmethod
    def from_rows(cls, name: str, numbered_rows: Iterable[tuple[int, Any]], unit: str = "row") -> "Table":
        """A row is a dict of columns, or a bare prompt. Rows that lack a column get None."""
        columns: dict[str, list[Any]] = {}
        numbers = array("q")
        for count, (number, row) in enumerate(numbered_rows):
            if isinstance(row, str | list):
                row = {"prompt": row}
            elif not isinstance(row, dict | Mapping):
                raise UsageError(f"{name}, {unit} {number}: expected columns or a prompt, found {row!r:.60}.")
            if row.keys() != columns.keys():
                columns |= {key: [None] * count for key in row if key not in columns}
            for key, values in columns.items():
                values.append(row.get(key))
            numbers.append(number)
        return cls(name, columns, numbers, unit)

    @classmethod
    def from_python(cls, what: str, rows: Any, column: str) -> "Table":
        """From dict rows or a `datasets.Dataset`. Bare strings and chats go into `column`."""
        if isinstance(rows, str | os.PathLike | Mapping) or not isinstance(rows, Iterable) or hasattr(rows, "iloc"):
            kind = type(rows).__name__
            raise UsageError(f"{what.title()} must be a list of strings, chats or dicts, or a Dataset, not {kind}.")
        named = ({column: row} if isinstance(row, str | list) else row for row in rows)
        return cls.from_rows(f"the given {what}", enumerate(named, 1))

    @classmethod
    def from_columns(cls, name: str, columns: dict[str, list[Any]], first: int = 1) -> "Table":
        return cls(name, columns, range(first, first + max(map(len, columns.values()), default=0)))

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def renamed(self, wanted: Mapping[str, str]) -> "Table":
        """Applies `data.columns`, and gives the columns that mpt knows their usual spelling."""
        sources = {}
        for name, given in wanted.items():
            # One mapping serves all files, and some may use the wanted name already.
            source = find_column(given, self.columns) or find_column(name, self.columns)
            if source is None:
                raise UsageError(
                    f"{self.name} has no column {given!r} (data.columns.{name}). Its columns: {list(self.columns)}."
                )
            sources[name] = source
        for name in _KNOWN_COLUMNS:
            source = find_column(name, self.columns)
            if source is not None and name not in sources and source not in sources.values():
                sources[name] = source
        columns = {name: self.columns[source] for name, source in sources.items()}
        for name, values in self.columns.items():
            if name not in sources.values():
                while name in columns:
                    name = f"original_{name}"
                columns[name] = values
        return replace(self, columns=columns)


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column called `name`, or else the only one that differs from it just in case and spacing."""

    def folded(text: str) -> str:
        return "_".join(str(text).casefold().split())

    similar = [column for column in columns if folded(column) == folded(name)]
    return name if name in similar else similar[0] if len(similar) == 1 else None
