"""Which named source each row of a data set belongs to.

A row's source is its name in `data.train`, if that is a mapping, and otherwise its `data_source` column, as in verl.
A row with neither has the source "".
"""

from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import xxhash

from mpt.data.table import Table, find_column
from mpt.data.token_cache import TokenisedSet
from mpt.errors import require, suggestion

SOURCE_COLUMN = "data_source"
MAX_REPORTED = 64
"""Only this many sources get metrics, since a column may have another value in every row."""


@dataclass(frozen=True, eq=False)
class Sources:
    names: list[str]
    """Each has at least one row."""
    codes: np.ndarray
    """For each row, the index of its source in `names`."""

    @staticmethod
    def of(tokenised: TokenisedSet) -> "Sources":
        return Sources(tokenised.facts["source_names"], tokenised.arrays["sources"])

    def added_to(self, tokenised: TokenisedSet) -> TokenisedSet:
        return TokenisedSet(tokenised.arrays | {"sources": self.codes}, tokenised.facts | {"source_names": self.names})

    def name_of(self, row: int) -> str:
        return self.names[self.codes[row]]

    def sizes(self) -> dict[str, int]:
        return dict(zip(self.names, np.bincount(self.codes).tolist(), strict=True))

    def first_rows(self) -> dict[str, int]:
        return dict(zip(self.names, np.unique(self.codes, return_index=True)[1].tolist(), strict=True))

    def reported(self) -> list[str]:
        """The sources that get metrics of their own. A lone source would only repeat those of the whole set."""
        if len(self.names) == 1:
            return []
        sizes = self.sizes()
        largest = sorted(filter(None, self.names), key=lambda name: -sizes[name])[:MAX_REPORTED]
        return sorted(largest)

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(repr(self.names).encode() + self.codes.tobytes())

    def in_evaluation_set(self, name: str, sources: Collection[str]) -> "Sources":
        """A set that is named like one of `sources` belongs to it. So does a set whose rows name no source."""
        if name and (name in sources or self.names == [""]):
            return Sources([name], np.zeros_like(self.codes))
        return self


class SourceCollector:
    """Notes the source of each row that a data set keeps."""

    def __init__(self) -> None:
        self._codes_by_name: dict[str, int] = {}
        self._codes = array("i")

    def add(self, table: Table, rows: Iterable[int]) -> None:
        column = source_column(table)
        for row in rows:
            cell = table.columns[column][row] if column else table.source
            name = "" if cell is None else str(cell)
            self._codes.append(self._codes_by_name.setdefault(name, len(self._codes_by_name)))

    def result(self) -> Sources:
        return Sources(list(self._codes_by_name), np.array(self._codes, np.int32))


def source_column(table: Table) -> str | None:
    """The column that names the sources of the table's rows, if one does."""
    return None if table.source else find_column(SOURCE_COLUMN, table.columns)


def require_known_sources(key: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuses an entry of a key that is given by source, such as `data.weights`, if no row has that source."""
    named = sorted(filter(None, known))
    remedy = f"Name the sources in data.train, as in data.train.NAME=FILE, or in a {SOURCE_COLUMN} column."
    for name in given:
        hint = f"{suggestion(name, named)} The sources are {', '.join(named):.500}." if named else f" {remedy}"
        require(name in named, f"{key} names the source {name!r}, but no row belongs to it.{hint}")
