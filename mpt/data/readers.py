"""Reads files, globs and hub datasets into tables. No value is converted on the way."""

import contextlib
import csv
import glob
import gzip
import itertools
import json
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from mpt.data.config import source_names
from mpt.data.table import Table
from mpt.errors import UsageError

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:(?::(?P<subset>[\w.-]+))?:(?P<split>[\w.+-]+(?:\[.*\])?))?")


def read_tables(source: Any) -> list[Table]:
    """A table for each file or hub dataset that a config value names, in order."""
    return list(stream_tables(source, sys.maxsize))


def stream_tables(source: Any, size: int) -> Iterator[Table]:
    """The same rows, read `size` at a time. Only a JSON list is held whole."""
    for name in source_names(source, "A data source"):
        path = os.path.expanduser(name)
        files = [path] if os.path.exists(path) else sorted(filter(os.path.isfile, glob.glob(path, recursive=True)))
        if files:
            for file in files:
                yield from _stream_file(file, size)
        elif _suffix(name) not in _READERS and (match := _HUB_ID.fullmatch(name)):
            yield from _read_hub(name, size, **match.groupdict())
        else:
            raise UsageError(f"No file matches {name} (the working folder is {Path.cwd()}).")


def read_file(path: str) -> Table:
    (table,) = _stream_file(path, sys.maxsize)
    return table


def _stream_file(path: str, size: int) -> Iterator[Table]:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Name a file in it, or a glob such as {os.path.join(path, '*.jsonl')}.")
    if _suffix(path) not in _READERS:
        raise UsageError(f"{path}: unknown format. The name must end in one of {', '.join(_READERS)}.")
    try:
        yield from _READERS[_suffix(path)](path, size)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None


def _tables_of_lines(path: str, rows: Iterator[tuple[int, Any]], size: int) -> Iterator[Table]:
    """At least one table, so that an empty file too has a name in messages."""
    yield Table.from_rows(path, itertools.islice(rows, size), "line")
    while table := Table.from_rows(path, itertools.islice(rows, size), "line"):
        yield table


def _suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def _lines(path: str) -> Iterator[str]:
    opener: Any = gzip.open if path.lower().endswith(".gz") else open
    # Bad bytes are let through as surrogates so that the message can name their line.
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if "\0" in line or not is_unicode(line):
                cause = "a NUL byte, as in UTF-16 or a damaged file" if "\0" in line else "bytes of another encoding"
                raise UsageError(f"{path}, line {number}: this is not UTF-8 text ({cause}). Save the file as UTF-8.")
            yield line


def is_unicode(text: str) -> bool:
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def _filled_lines(path: str) -> Iterator[tuple[int, str]]:
    return ((number, line.removesuffix("\n")) for number, line in enumerate(_lines(path), 1) if not line.isspace())


def _read_text(path: str, size: int) -> Iterator[Table]:
    return _tables_of_lines(path, ((number, {"text": line}) for number, line in _filled_lines(path)), size)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"the name {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return values


_decode_json = json.JSONDecoder(object_pairs_hook=_unique_keys).decode


def _read_json_lines(path: str, size: int) -> Iterator[Table]:
    def rows() -> Iterator[tuple[int, Any]]:
        for number, line in _filled_lines(path):
            try:
                yield number, _decode_json(line)
            except ValueError as error:
                raise _json_error(path, error, number) from None

    return _tables_of_lines(path, rows(), size)


def _read_json(path: str, size: int) -> Iterable[Table]:
    opening = [line for _, line in itertools.islice(_filled_lines(path), 2)]
    with contextlib.suppress(ValueError):
        if len(opening) == 2:  # `datasets` and pandas save JSON Lines under this suffix.
            _decode_json(opening[0])
            return _read_json_lines(path, size)
    text = "".join(_lines(path))
    try:
        document = _decode_json(text)
    except ValueError as error:
        raise _json_error(path, error, getattr(error, "lineno", None)) from None
    if isinstance(document, dict) and all(isinstance(values, list) for values in document.values()):
        if list(document) in (["data"], ["rows"], ["prompts"]):
            (document,) = document.values()
        elif len({len(values) for values in document.values()}) == 1:
            return [Table.from_columns(path, document)]
    if isinstance(document, dict) and text.strip().count("\n") == 0:
        return _read_json_lines(path, size)
    if not isinstance(document, list):
        raise UsageError(f"{path} must hold a list of rows, or columns as lists of one length.")
    return [Table.from_rows(path, enumerate(document, 1))]


def _json_error(path: str, error: ValueError, line: int | None) -> UsageError:
    cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return UsageError(f"{path}{f', line {line}' if line else ''}: invalid JSON ({cause}).")


def _csv_records(path: str) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line on which it starts."""
    opening = list(itertools.islice(_filled_lines(path), 2)) or [(1, "")]
    start, header = opening[0]
    if hint := re.fullmatch(r"sep=(.)", header):  # Excel's way to state the separator
        separator, start, header = hint[1], start + 1, opening[-1][1]
    else:
        candidates = "\t,;|" if _suffix(path) == ".tsv" else ",;\t|"  # The first wins a tie.
        separator = max(candidates, key=re.sub(r'"[^"]*"', "", header).count)
    csv.field_size_limit(2**31 - 1)
    # A cell's leading space is part of its value, unless the header too was typed with one after every separator.
    spaced = 0 < header.count(separator) == header.count(f"{separator} ")
    lines = itertools.islice(_lines(path), start - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    number = start
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells
            number = start + reader.line_num
    except csv.Error as error:
        raise UsageError(f"{path}, line {number}: a cell's quotes are unbalanced ({error}).") from None


def _read_csv(path: str, size: int) -> Iterator[Table]:
    records = _csv_records(path)
    header_line, header = next(records, (1, []))
    names = [cell.strip() or f"column_{i}" for i, cell in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{path}, line {header_line}: the header names the column {repeated[0]!r} twice.")

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        for number, cells in records:
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise UsageError(
                    f"{path}, line {number}: {len(cells)} cells, but the header on line {header_line} has "
                    f"{len(names)}: {names}. The header must come first, and a cell with a separator needs quotes."
                )
            yield number, dict(zip(names, cells, strict=False))

    for table in _tables_of_lines(path, rows(), size):
        for name, cell in zip(names, header, strict=True):
            if not cell.strip() and not any(table.columns.get(name, ())):  # a spreadsheet's empty margin
                table.columns.pop(name, None)
        yield table


def _read_parquet(path: str, size: int) -> Iterator[Table]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            first = 1
            for batch in file.iter_batches(size) if file.metadata.num_rows > size else [file.read()]:
                yield Table.from_arrow(path, batch, first)
                first += len(batch)
    except pyarrow.ArrowException as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}") from None


def _read_hub(name: str, size: int, repo: str, subset: str | None, split: str | None) -> Iterator[Table]:
    import datasets

    try:
        dataset = datasets.load_dataset(repo, subset, split=split or "train")
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(
            f"{name} is no file, and the hub did not give it: {error}\n"
            "A hub dataset is written owner/name, owner/name:split or owner/name:subset:split."
        ) from None
    for start in range(0, max(1, len(dataset)), size):
        yield Table.from_dataset(name, dataset, slice(start, min(start + size, len(dataset))))


_READERS: dict[str, Callable[[str, int], Iterable[Table]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
