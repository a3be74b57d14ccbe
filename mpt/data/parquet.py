"""Reads Parquet files in batches, so that one which unpacks to far too much is refused before it has."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from mpt.data import limits
from mpt.data.table import Table
from mpt.errors import UsageError, require

_BATCH_ROWS = 4096
_BYTES_PER_CELL = 8  # A run of equal values takes no room in the file, but each needs a place in a Python list.


def read_parquet(path: str, max_rows: int, max_bytes: int) -> Iterator[Table]:
    """A table has at most `max_rows` rows, and about `max_bytes`. With `sys.maxsize` rows there is one table."""
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_schema(path, file.schema_arrow)
            batches = _checked_batches(path, file, max_rows, max_bytes)
            if max_rows == sys.maxsize or not file.metadata.num_rows:
                whole = pyarrow.Table.from_batches([batch for _, batch in batches], file.schema_arrow)
                yield Table.from_arrow(path, whole)
            else:
                yield from (Table.from_arrow(path, batch, first) for first, batch in batches)
    except UsageError:
        raise
    # Python's own errors come from values that it cannot hold: broken text, distant dates, maps with a repeated key.
    except (pyarrow.ArrowException, ValueError, OverflowError, KeyError, TypeError) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}") from None


def _check_schema(path: str, schema: pyarrow.Schema) -> None:
    require(len(schema) <= limits.MAX_COLUMNS, f"{path}: {limits.TOO_WIDE}.")
    for name, count in Counter(schema.names).items():
        require(count == 1, f"{path} has the column {name!r} twice.")
    level = schema.types
    for _ in range(limits.MAX_DEPTH):
        level = [kind.field(index).type for kind in level for index in range(kind.num_fields)]
    require(not level, f"{path}: {limits.TOO_DEEP}.")


def _checked_batches(path: str, file: Any, max_rows: int, max_bytes: int) -> Iterator[tuple[int, Any]]:
    """Yields the number of each batch's first row, and the batch."""
    allowed = max(limits.MAX_DOCUMENT_CHARACTERS, limits.MAX_EXPANSION * os.path.getsize(path))
    too_large = (
        f"{path} unpacks to more than {allowed >> 20:,} MiB, over {limits.MAX_EXPANSION:,} times its size. "
        "If its content is right, save it as JSON Lines."
    )
    # Only the row groups' metadata is read: pyarrow aborts the process when that of a column is damaged.
    groups = [file.metadata.row_group(index) for index in range(file.metadata.num_row_groups)]
    sizes = [max(1, group.total_byte_size, _BYTES_PER_CELL * group.num_rows * group.num_columns) for group in groups]
    require(sum(sizes) <= allowed, too_large)

    first = 1
    batch_rows = min(max_rows, _BATCH_ROWS)
    for group, size in zip(groups, sizes, strict=True):
        row_size = max(1, size // max(1, group.num_rows))
        require(row_size <= limits.MAX_ROW_CHARACTERS, f"{path}, from row {first} on: {limits.ROW_TOO_LARGE}.")
        # At worst, every row repeats one value that fills its whole group.
        safe_rows = allowed // max(1, group.total_byte_size)
        batch_rows = max(1, min(batch_rows, max_bytes // row_size, safe_rows))
        first += group.num_rows

    first = 1
    unpacked = 0
    for batch in file.iter_batches(batch_rows):
        unpacked += _checked_size(path, batch, first)
        require(unpacked <= allowed, too_large)
        batch.validate(full=True)
        yield first, batch
        first += len(batch)
    expected = file.metadata.num_rows
    require(first - 1 == expected, f"{path} is damaged: it should have {expected:,} rows, but has {first - 1:,}.")


def _checked_size(path: str, batch: Any, first: int) -> int:
    """Returns the batch's size in bytes. A large batch is halved again and again, to find any row over the limit."""
    size = sum(map(_bytes_in_python, batch.columns))
    if size > limits.MAX_ROW_CHARACTERS:
        require(len(batch) > 1, f"{path}, row {first}: {limits.ROW_TOO_LARGE}.")
        half = len(batch) // 2
        _checked_size(path, batch.slice(0, half), first)
        _checked_size(path, batch.slice(half), first + half)
    return size


def _bytes_in_python(values: pyarrow.Array) -> int:
    """A lower bound on what the values take as Python objects."""
    if isinstance(values, pyarrow.StructArray):
        return sum(_bytes_in_python(values.field(index)) for index in range(values.type.num_fields))
    if pyarrow.types.is_list(values.type) or pyarrow.types.is_large_list(values.type):
        return _bytes_in_python(values.flatten())
    # A slice of a dictionary column would count the whole dictionary.
    stored = 0 if pyarrow.types.is_dictionary(values.type) else values.nbytes
    return max(stored, _BYTES_PER_CELL * len(values))
