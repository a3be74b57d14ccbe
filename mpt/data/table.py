"""Rows in memory, with their origin for error messages."""

import os
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mpt.data import limits
from mpt.data.arrow import json_decoder, padding_remover
from mpt.data.json_text import decode_json
from mpt.errors import UsageError
from mpt.nesting import is_nested_deeper

_KNOWN_COLUMNS = ("prompt", "text", "messages", "completion", "chosen", "rejected", "tools", "chat_template_kwargs")
_MEDIA_COLUMNS = ("image", "images", "video", "videos")


@dataclass
class Table:
    """Rows of a data set. They are stored by column, because a dict for each would take several times the memory."""

    name: str
    columns: dict[str, list[Any]]
    numbers: Sequence[int]
    """Each row's place in its source, from 1, counted in `unit`."""
    unit: str = "row"
    arrow_types: dict[str, Any] = field(default_factory=dict)
    """The type of each column that came from Arrow: Parquet, the hub or a `datasets.Dataset`."""
    source: str = ""
    """The name under which `data.train` lists these rows, if it is a mapping."""
    given_columns: Sequence[tuple[str, ...]] = field(default=(), compare=False)
    """For each row, the columns that it came with. It is empty for a format in which every row has them all."""

    @classmethod
    def from_rows(cls, name: str, numbered_rows: Iterable[tuple[int, Any]], unit: str = "row") -> "Table":
        """A row is a dict of columns, or a bare prompt. Rows that lack a column get None."""
        columns: dict[str, list[Any]] = {}
        numbers = array("q")
        given_columns = []
        # Rows with the same columns share one tuple.
        distinct: dict[tuple[str, ...], tuple[str, ...]] = {}
        for count, (number, row) in enumerate(numbered_rows):
            if isinstance(row, str | list):
                row = {"prompt": row}
            elif not isinstance(row, dict | Mapping):
                raise UsageError(f"{name}, {unit} {number}: expected columns or a prompt, found {row!r:.60}.")
            if row.keys() != columns.keys():
                new = [key for key in row if key not in columns]
                if len(columns) + len(new) > limits.MAX_COLUMNS:
                    raise UsageError(f"{name}, {unit} {number}: {limits.TOO_WIDE}.")
                columns |= {key: [None] * count for key in new}
            for key, values in columns.items():
                values.append(row.get(key))
            numbers.append(number)
            names = tuple(row)
            given_columns.append(distinct.setdefault(names, names))
        return cls(name, columns, numbers, unit, given_columns=given_columns)

    @classmethod
    def from_python(cls, what: str, rows: Any, column: str) -> "Table":
        """Takes dicts or a `datasets.Dataset`. Bare strings and chats go into `column`."""
        if isinstance(rows, str | os.PathLike | Mapping) or not isinstance(rows, Iterable) or hasattr(rows, "iloc"):
            kind = type(rows).__name__
            raise UsageError(f"{what.title()} must be a list of strings, chats or dicts, or a Dataset, not {kind}.")
        name = f"the given {what}"
        datasets = sys.modules.get("datasets")
        if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] is None:
            return cls.from_dataset(name, rows, slice(0, len(rows)))
        named = ({column: row} if isinstance(row, str | list) else row for row in rows)
        table = cls.from_rows(name, enumerate(named, 1))
        for key, values in table.columns.items():
            if is_nested_deeper(values, limits.MAX_DEPTH):
                raise UsageError(f"{name}, column {key!r}: {limits.TOO_DEEP}.")
        if datasets and isinstance(rows, datasets.Dataset | datasets.IterableDataset) and rows.features:
            table.arrow_types = {each.name: each.type for each in rows.features.arrow_schema}
        return table

    @classmethod
    def from_arrow(cls, name: str, batch: Any, first: int = 1) -> "Table":
        """Takes an Arrow table or record batch. Values of Arrow's JSON type become Python objects."""
        table = cls.from_columns(name, batch.to_pydict(maps_as_pydicts="strict"), first)
        table.arrow_types = {each.name: each.type for each in batch.schema}
        for column, kind in table.arrow_types.items():
            if decode := json_decoder(kind, decode_json):
                values = table.columns[column]
                try:
                    for row, value in enumerate(values):
                        values[row] = decode(value)
                except ValueError as error:
                    raise UsageError(f"{table.where(row)}: invalid JSON in the column {column!r} ({error}).") from None
        return table

    @classmethod
    def from_dataset(cls, name: str, dataset: Any, rows: slice) -> "Table":
        """Takes a slice of a `datasets.Dataset`."""
        types = {each.name: each.type for each in dataset.features.arrow_schema}
        # The JSON parser of `datasets` rounds floats wrongly, so those columns are read from the stored text.
        with_json = [column for column, kind in types.items() if json_decoder(kind, decode_json)]
        columns = dataset[rows]
        if with_json:
            stored = dataset.with_format("arrow", columns=with_json)[rows]
            columns |= cls.from_arrow(name, stored, rows.start + 1).columns
        return replace(cls.from_columns(name, columns, rows.start + 1), arrow_types=types)

    @classmethod
    def from_columns(cls, name: str, columns: dict[str, list[Any]], first: int = 1) -> "Table":
        rows = max(map(len, columns.values()), default=0)
        return cls(name, columns, range(first, first + rows))

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def row_as_given(self, row: int) -> dict[str, Any]:
        """Without the columns that only other rows have. The table must be as a reader made it."""
        names = self.given_columns[row] if self.given_columns else self.columns
        return {name: self.columns[name][row] for name in names if name in self.columns}

    def without_padding(self, *names: str) -> "Table":
        """Arrow gives every object in a column the keys of all the others, set to None. Drops them in these columns."""
        columns = dict(self.columns)
        for name in columns.keys() & self.arrow_types.keys() & set(names):
            if remove := padding_remover(self.arrow_types[name]):
                columns[name] = list(map(remove, columns[name]))
        return replace(self, columns=columns)

    def source_of(self, name: str, given: str) -> str | None:
        """The column that `data.columns.name=given` means. Some files may use the wanted name already."""
        return find_column(given, self.columns) or find_column(name, self.columns)

    def renamed(self, wanted: Mapping[str, str]) -> "Table":
        """Applies `data.columns`, and gives the columns that mpt knows their usual spelling."""
        sources = {}
        for name, given in wanted.items():
            source = self.source_of(name, given)
            if source is None:
                raise UsageError(
                    f"{self.name} has no column {given!r} (data.columns.{name}). Its columns: {list(self.columns)}."
                )
            sources[name] = source
        for name in _KNOWN_COLUMNS:
            source = find_column(name, self.columns)
            if source is not None and name not in sources and source not in sources.values():
                sources[name] = source
        renamed_sources = set(sources.values())
        for source in self.columns:
            if source not in renamed_sources:
                name = source
                while name in sources:
                    name = f"original_{name}"
                sources[name] = source
        columns = {name: self.columns[source] for name, source in sources.items()}
        types = {name: self.arrow_types[source] for name, source in sources.items() if source in self.arrow_types}
        return replace(self, columns=columns, arrow_types=types)


class Renames:
    """Applies `data.columns` to all the data of a run. A file may lack a column, as long as some file has it."""

    def __init__(self, wanted: Mapping[str, str], refuses_media: bool = False) -> None:
        """`refuses_media` is for a multimodal model, whose user may expect it to see a column of images."""
        self._wanted = wanted
        self._refuses_media = refuses_media
        self._unused = dict(wanted)
        self._first: Table | None = None

    def apply(self, table: Table) -> Table:
        if self._first is None:
            self._first = Table(table.name, {name: [] for name in table.columns}, ())
        present = {name: given for name, given in self._wanted.items() if table.source_of(name, given) is not None}
        self._unused = {name: given for name, given in self._unused.items() if name not in present}
        table = table.renamed(present)
        if self._refuses_media:
            _require_no_media(table)
        return table

    def require_all_used(self, others: Iterable[Table] = ()) -> None:
        """Refuses a column name that no file had. Call it after the last table. `others` are read only if needed."""
        remaining = iter(others)
        try:
            while self._unused and (table := next(remaining, None)) is not None:
                self.apply(table)
        except UsageError as error:
            advice = "If only the training data needs that, remove it, as with 'data.columns={}'."
            raise UsageError(f"{error} It is read to check data.columns.{min(self._unused)}. {advice}") from None
        if self._first is not None:
            self._first.renamed(self._unused)


def _require_no_media(table: Table) -> None:
    for column in filter(None, (find_column(name, table.columns) for name in _MEDIA_COLUMNS)):
        for row, value in enumerate(table.columns[column]):
            is_empty = value is None or (isinstance(value, str | list) and not value)
            if not is_empty:
                raise UsageError(
                    f"{table.where(row)}: the column {column!r} holds an image or a video, but mpt trains only this "
                    f"model's text part. Remove such rows, or train on their text alone with "
                    f"data.columns.unused_{column.lower()}={column}."
                )


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column called `name`, or else the only one that differs from it just in case and spacing."""

    def folded(text: str) -> str:
        return "_".join(str(text).casefold().split())

    similar = [column for column in columns if folded(column) == folded(name)]
    if name in similar:
        return name
    return similar[0] if len(similar) == 1 else None
