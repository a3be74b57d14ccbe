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
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from mpt.config.data import source_names
from mpt.data import limits
from mpt.data.json_text import JsonList, decode_json, json_error
from mpt.data.table import Table
from mpt.errors import UsageError, require

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:(?::(?P<subset>[\w.-]+))?:(?P<split>[\w.+-]+(?:\[.*\])?))?")
_CHUNK_CHARACTERS = 1 << 20
_TABLE_CHARACTERS = 16 << 20
"""A streamed table ends early once its rows are this long together."""

_RawRow = tuple[int, Any, int]
"""A row's number, its value, and the characters that it takes in the file."""
_UNLIMITED = sys.maxsize


def read_tables(source: Any) -> list[Table]:
    """Returns a table for each file or hub dataset that a config value names, in order."""
    return list(stream_tables(source, _UNLIMITED))


def stream_tables(source: Any, max_rows: int) -> Iterator[Table]:
    """Yields the rows of `read_tables` in smaller tables. Only a `.json` file that is one object is held whole."""
    if isinstance(source, Mapping):
        for label, files in source.items():
            yield from (replace(table, source=label) for table in stream_tables(files, max_rows))
        return
    for name in _expanded(source):
        if isinstance(name, str):
            yield from _stream_file(name, max_rows)
        else:
            yield from _read_hub(name, max_rows)


def source_files(source: Any) -> Iterator[tuple[str, list[str]]]:
    """For each file or hub dataset of a config value: what decides how it is read, and the files that hold its rows."""
    if isinstance(source, Mapping):
        for label, own in source.items():
            yield from ((f"{label!r} {reading}", files) for reading, files in source_files(own))
        return
    for name in _expanded(source):
        if isinstance(name, str):
            yield "".join(Path(name).suffixes), [name]
        else:
            yield name.string, [each["filename"] for each in _load_hub(name).cache_files]


def hub_dataset(name: str) -> str | None:
    """The repository that `name` means, unless it is a file or a glob."""
    hub_id = _HUB_ID.fullmatch(name)
    return hub_id["repo"] if hub_id and _suffix(name) not in _READERS else None


def _expanded(source: Any) -> Iterator[str | re.Match[str]]:
    """Each file's path, and each hub id in its parts."""
    for name in source_names(source, "A data source"):
        files = _matching_files(name)
        hub_id = _HUB_ID.fullmatch(name)
        if files:
            yield from files
        elif hub_id and hub_dataset(name):
            yield hub_id
        else:
            raise UsageError(f"No file matches {name} (the working folder is {Path.cwd()}).")


def _matching_files(name: str) -> list[str]:
    """A path that exists is never taken for a glob."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return [path]
    return sorted(filter(os.path.isfile, glob.glob(path, recursive=True)))


def _stream_file(path: str, max_rows: int) -> Iterator[Table]:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Name a file in it, or a glob such as {os.path.join(path, '*.jsonl')}.")
    read = _READERS.get(_suffix(path))
    if read is None:
        raise UsageError(f"{path}: unknown format. The name must end in one of {', '.join(_READERS)}.")
    try:
        yield from read(path, max_rows)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None


def _max_table_characters(max_rows: int) -> int:
    return _UNLIMITED if max_rows == _UNLIMITED else _TABLE_CHARACTERS


def _tables_of(path: str, rows: Iterator[_RawRow], max_rows: int, unit: str = "line") -> Iterator[Table]:
    """Yields at least one table, so that messages can name an empty file too."""

    def rows_of_next_table() -> Iterator[tuple[int, Any]]:
        characters_left = _max_table_characters(max_rows)
        for number, value, length in itertools.islice(rows, max_rows):
            yield number, value
            characters_left -= length
            if characters_left <= 0:
                return

    yield Table.from_rows(path, rows_of_next_table(), unit)
    while table := Table.from_rows(path, rows_of_next_table(), unit):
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
    limit = limits.MAX_ROW_CHARACTERS
    blank = 0
    with _open_text(path) as file:
        # Iterating over the file would read a line of any length into memory.
        read_line = functools.partial(file.readline, limit + 1)
        for number, line in enumerate(iter(read_line, ""), 1):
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
    """False if the text has a lone surrogate, which UTF-8 cannot encode."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def _nonblank_lines(path: str) -> Iterator[tuple[int, str]]:
    return ((number, line.removesuffix("\n")) for number, line in enumerate(_lines(path), 1) if not line.isspace())


def _read_text(path: str, max_rows: int) -> Iterator[Table]:
    rows = ((number, {"text": line}, len(line)) for number, line in _nonblank_lines(path))
    return _tables_of(path, rows, max_rows)


def _read_json_lines(path: str, max_rows: int) -> Iterator[Table]:
    def rows() -> Iterator[_RawRow]:
        for number, line in _nonblank_lines(path):
            try:
                yield number, decode_json(line), len(line)
            except ValueError as error:
                raise json_error(path, error, number) from None

    return _tables_of(path, rows(), max_rows)


def _read_json(path: str, max_rows: int) -> Iterable[Table]:
    # `datasets` and pandas save JSON Lines under this suffix.
    if _is_json_lines(path):
        return _read_json_lines(path, max_rows)
    if _first_character(path) != "[":
        return _read_json_object(path, max_rows)
    items = JsonList(path, _chunks(path))
    rows = ((number, value, length) for number, (value, length) in enumerate(items, 1))
    return _tables_of(path, rows, max_rows, unit="row")


def _is_json_lines(path: str) -> bool:
    """Whether the first line is a whole JSON value, and another line follows it."""
    # A line that is too long or badly encoded is no error yet, since a whole list may be on one line.
    with contextlib.suppress(ValueError):
        opening = [line for _, line in itertools.islice(_nonblank_lines(path), 2)]
        if len(opening) == 2:
            decode_json(opening[0])
            return True
    return False


def _first_character(path: str) -> str:
    """The first character that is not whitespace, or an empty string."""
    for chunk in _chunks(path):
        if stripped := chunk.lstrip():
            return stripped[0]
    return ""


def _whole_json_text(path: str) -> str:
    chunks = []
    length = 0
    for chunk in _chunks(path):
        chunks.append(chunk)
        length += len(chunk)
        require(
            length <= limits.MAX_DOCUMENT_CHARACTERS,
            f"{path} is larger than {limits.MAX_DOCUMENT_CHARACTERS >> 20} MiB, the limit for a file that is one JSON "
            "object. Save its rows as a list or as JSON Lines.",
        )
    return "".join(chunks)


def _read_json_object(path: str, max_rows: int) -> Iterable[Table]:
    """The object may hold a list of rows under a usual name, or hold columns, or be a single row on one line."""
    text = _whole_json_text(path)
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
        return _read_json_lines(path, max_rows)
    raise UsageError(f"{path} must hold a list of rows, or columns as lists of one length.")


class _CsvDialect(NamedTuple):
    header_line: int
    separator: str
    skips_spaces: bool
    """Whether the spaces after a separator are dropped."""


def _detect_csv_dialect(path: str) -> _CsvDialect:
    opening = list(itertools.islice(_nonblank_lines(path), 2)) or [(1, "")]
    header_line, header = opening[0]
    # Excel can state the separator in a line before the header.
    if stated := re.fullmatch(r'sep=([^"])', header):
        separator = stated[1]
        header_line += 1
        _, header = opening[-1]
    else:
        # The most frequent candidate is taken, and the first wins a tie.
        candidates = "\t,;|" if _suffix(path) == ".tsv" else ",;\t|"
        unquoted = re.sub(r'"[^"]*"', "", header)
        separator = max(candidates, key=unquoted.count)
    # A cell's leading space is part of its value, unless the header too was typed with one after every separator.
    is_spaced = 0 < header.count(separator) == header.count(f"{separator} ")
    return _CsvDialect(header_line, separator, skips_spaces=is_spaced and separator != " ")


def _csv_records(path: str) -> Iterator[_RawRow]:
    """Yields the cells of each record that is not blank, numbered by the line on which it starts."""
    start, separator, skips_spaces = _detect_csv_dialect(path)
    # The limit on a row's characters takes the place of the csv module's limit on a cell's.
    csv.field_size_limit(2**31 - 1)
    number = start
    length = 0

    def lines() -> Iterator[str]:
        nonlocal length
        for line in itertools.islice(_lines(path), start - 1, None):
            length += len(line)
            if length > limits.MAX_ROW_CHARACTERS:
                raise UsageError(f"{path}, line {number}: {limits.ROW_TOO_LARGE}, or close its open quote.")
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=skips_spaces, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells, length
            number = start + reader.line_num
            length = 0
    except csv.Error as error:
        raise UsageError(f"{path}, line {number}: a cell's quotes are unbalanced ({error}).") from None


def _read_csv(path: str, max_rows: int) -> Iterator[Table]:
    records = _csv_records(path)
    header_line, header, _ = next(records, (1, [], 0))
    require(len(header) <= limits.MAX_COLUMNS, f"{path}, line {header_line}: {limits.TOO_WIDE}.")
    names = [cell.strip() or f"column_{i}" for i, cell in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{path}, line {header_line}: the header names the column {repeated[0]!r} twice.")

    def rows() -> Iterator[_RawRow]:
        for number, cells, length in records:
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise UsageError(
                    f"{path}, line {number}: {len(cells)} cells, but the header on line {header_line} has "
                    f"{len(names)}: {names}. The header must come first, and a cell with a separator needs quotes."
                )
            yield number, dict(zip(names, cells, strict=False)), length

    for table in _tables_of(path, rows(), max_rows):
        for name, cell in zip(names, header, strict=True):
            # Spreadsheets often save empty columns without a name.
            if not cell.strip() and not any(table.columns.get(name, ())):
                table.columns.pop(name, None)
        yield table


def _read_parquet(path: str, max_rows: int) -> Iterator[Table]:
    from mpt.data.parquet import read_parquet  # pyarrow is slow to import.

    return read_parquet(path, max_rows, _max_table_characters(max_rows))


def _load_hub(hub_id: re.Match[str]) -> Any:
    import datasets

    try:
        return datasets.load_dataset(hub_id["repo"], hub_id["subset"], split=hub_id["split"] or "train")
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(
            f"{hub_id.string} is no file, and the hub did not give it: {error}\n"
            "A hub dataset is written owner/name, owner/name:split or owner/name:subset:split."
        ) from None


def _read_hub(hub_id: re.Match[str], max_rows: int) -> Iterator[Table]:
    dataset = _load_hub(hub_id)
    for start in range(0, max(1, len(dataset)), max_rows):
        yield Table.from_dataset(hub_id.string, dataset, slice(start, min(start + max_rows, len(dataset))))


_READERS: dict[str, Callable[[str, int], Iterable[Table]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
