"""Reads files, globs and hub datasets into tables. No value is converted on the way."""

import contextlib
import csv
import functools
import glob
import gzip
import itertools
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from mpt.config.data import source_names
from mpt.data import limits
from mpt.data.json_text import JsonList, decode_json, json_error
from mpt.data.table import Table
from mpt.errors import UsageError, require

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:(?::(?P<subset>[\w.-]+))?:(?P<split>[\w.+-]+(?:\[.*\])?))?")
_CHUNK_CHARACTERS = 1 << 20
_TABLE_CHARACTERS = 16 << 20
"""A streamed table ends early once its rows are this long together."""

Row = tuple[int, Any, int]
"""A row's number, its value, and its length in the file."""


def read_tables(source: Any) -> list[Table]:
    """A table for each file or hub dataset that a config value names, in order."""
    return list(stream_tables(source, sys.maxsize))


def stream_tables(source: Any, size: int) -> Iterator[Table]:
    """The same rows, at most `size` at a time. Only a `.json` file that is one object is held whole."""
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


def _stream_file(path: str, size: int) -> Iterator[Table]:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Name a file in it, or a glob such as {os.path.join(path, '*.jsonl')}.")
    if _suffix(path) not in _READERS:
        raise UsageError(f"{path}: unknown format. The name must end in one of {', '.join(_READERS)}.")
    try:
        yield from _READERS[_suffix(path)](path, size)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None


def _table_length(size: int) -> int:
    return sys.maxsize if size == sys.maxsize else _TABLE_CHARACTERS


def _tables_of(path: str, rows: Iterator[Row], size: int, unit: str = "line") -> Iterator[Table]:
    """At least one table, so that an empty file too has a name in messages."""

    def next_rows() -> Iterator[tuple[int, Any]]:
        room = _table_length(size)
        for number, value, length in itertools.islice(rows, size):
            yield number, value
            room -= length
            if room <= 0:
                return

    yield Table.from_rows(path, next_rows(), unit)
    while table := Table.from_rows(path, next_rows(), unit):
        yield table


def _suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def _open_text(path: str) -> TextIO:
    opener: Any = gzip.open if path.lower().endswith(".gz") else open
    # Bad bytes are let through as surrogates so that the message can name their line.
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _encoding_error(path: str, text: str, first_line: int) -> UsageError:
    wrong = re.search("[\0\ud800-\udfff]", text)
    assert wrong
    line = first_line + text.count("\n", 0, wrong.start())
    cause = "a NUL byte, as in UTF-16 or a damaged file" if "\0" in text else "bytes of another encoding"
    return UsageError(f"{path}, line {line}: this is not UTF-8 text ({cause}). Save the file as UTF-8.")


def _lines(path: str) -> Iterator[str]:
    limit, blank = limits.MAX_ROW_CHARACTERS, 0
    with _open_text(path) as file:
        for number, line in enumerate(iter(functools.partial(file.readline, limit + 1), ""), 1):
            if "\0" in line or not is_unicode(line):
                raise _encoding_error(path, line, number)
            if len(line) > limit:
                raise UsageError(f"{path}, line {number}: {limits.ROW_TOO_LARGE}.")
            if line.isspace():
                blank += 1
                if blank > limits.MAX_BLANK_LINES and blank > 0.99 * number:
                    raise UsageError(f"{path} has more than {limits.MAX_BLANK_LINES:,} blank lines, and little else.")
            yield line


def _chunks(path: str) -> Iterator[str]:
    line = 1
    with _open_text(path) as file:
        while chunk := file.read(_CHUNK_CHARACTERS):
            if "\0" in chunk or not is_unicode(chunk):
                raise _encoding_error(path, chunk, line)
            line += chunk.count("\n")
            yield chunk


def is_unicode(text: str) -> bool:
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def _filled_lines(path: str) -> Iterator[tuple[int, str]]:
    return ((number, line.removesuffix("\n")) for number, line in enumerate(_lines(path), 1) if not line.isspace())


def _read_text(path: str, size: int) -> Iterator[Table]:
    return _tables_of(path, ((number, {"text": line}, len(line)) for number, line in _filled_lines(path)), size)


def _read_json_lines(path: str, size: int) -> Iterator[Table]:
    def rows() -> Iterator[Row]:
        for number, line in _filled_lines(path):
            try:
                yield number, decode_json(line), len(line)
            except ValueError as error:
                raise json_error(path, error, number) from None

    return _tables_of(path, rows(), size)


def _read_json(path: str, size: int) -> Iterable[Table]:
    # A line that is too long or badly encoded is left to the readers below, since a whole list may be one line.
    with contextlib.suppress(ValueError):
        opening = [line for _, line in itertools.islice(_filled_lines(path), 2)]
        if len(opening) == 2:  # `datasets` and pandas save JSON Lines under this suffix.
            decode_json(opening[0])
            return _read_json_lines(path, size)
    first = next(filter(None, (chunk.lstrip()[:1] for chunk in _chunks(path))), "")
    if first != "[":
        return _read_json_object(path, size)
    items = enumerate(JsonList(path, _chunks(path)), 1)
    return _tables_of(path, ((number, value, length) for number, (value, length) in items), size, "row")


def _read_json_object(path: str, size: int) -> Iterable[Table]:
    chunks, length = [], 0
    for chunk in _chunks(path):
        chunks.append(chunk)
        length += len(chunk)
        require(
            length <= limits.MAX_DOCUMENT_CHARACTERS,
            f"{path} is larger than {limits.MAX_DOCUMENT_CHARACTERS >> 20} MiB, the limit for a file that is one JSON "
            "object. Save its rows as a list or as JSON Lines.",
        )
    text = "".join(chunks)
    chunks.clear()
    try:
        document = decode_json(text)
    except ValueError as error:
        raise json_error(path, error, getattr(error, "lineno", None)) from None
    if isinstance(document, dict) and all(isinstance(values, list) for values in document.values()):
        if list(document) in (["data"], ["rows"], ["prompts"]):
            (rows,) = document.values()
            return [Table.from_rows(path, enumerate(rows, 1))]
        if len({len(values) for values in document.values()}) == 1:
            require(len(document) <= limits.MAX_COLUMNS, f"{path}: {limits.TOO_WIDE}.")
            return [Table.from_columns(path, document)]
    if isinstance(document, dict) and text.strip().count("\n") == 0:
        return _read_json_lines(path, size)
    raise UsageError(f"{path} must hold a list of rows, or columns as lists of one length.")


def _csv_records(path: str) -> Iterator[Row]:
    """The cells of each record that is not blank, with the line on which it starts."""
    opening = list(itertools.islice(_filled_lines(path), 2)) or [(1, "")]
    start, header = opening[0]
    if hint := re.fullmatch(r'sep=([^"])', header):  # Excel's way to state the separator
        separator, start, header = hint[1], start + 1, opening[-1][1]
    else:
        candidates = "\t,;|" if _suffix(path) == ".tsv" else ",;\t|"  # The first wins a tie.
        separator = max(candidates, key=re.sub(r'"[^"]*"', "", header).count)
    csv.field_size_limit(2**31 - 1)
    # A cell's leading space is part of its value, unless the header too was typed with one after every separator.
    spaced = 0 < header.count(separator) == header.count(f"{separator} ")
    number, length = start, 0

    def lines() -> Iterator[str]:
        nonlocal length
        for line in itertools.islice(_lines(path), start - 1, None):
            length += len(line)
            if length > limits.MAX_ROW_CHARACTERS:
                raise UsageError(f"{path}, line {number}: {limits.ROW_TOO_LARGE}, or close its open quote.")
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced and separator != " ", strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells, length
            number, length = start + reader.line_num, 0
    except csv.Error as error:
        raise UsageError(f"{path}, line {number}: a cell's quotes are unbalanced ({error}).") from None


def _read_csv(path: str, size: int) -> Iterator[Table]:
    records = _csv_records(path)
    header_line, header, _ = next(records, (1, [], 0))
    require(len(header) <= limits.MAX_COLUMNS, f"{path}, line {header_line}: {limits.TOO_WIDE}.")
    names = [cell.strip() or f"column_{i}" for i, cell in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{path}, line {header_line}: the header names the column {repeated[0]!r} twice.")

    def rows() -> Iterator[Row]:
        for number, cells, length in records:
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise UsageError(
                    f"{path}, line {number}: {len(cells)} cells, but the header on line {header_line} has "
                    f"{len(names)}: {names}. The header must come first, and a cell with a separator needs quotes."
                )
            yield number, dict(zip(names, cells, strict=False)), length

    for table in _tables_of(path, rows(), size):
        for name, cell in zip(names, header, strict=True):
            if not cell.strip() and not any(table.columns.get(name, ())):  # a spreadsheet's empty margin
                table.columns.pop(name, None)
        yield table


def _read_parquet(path: str, size: int) -> Iterator[Table]:
    from mpt.data.parquet import read_parquet  # pyarrow is slow to import.

    return read_parquet(path, size, _table_length(size))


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
