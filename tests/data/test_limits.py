import gzip
import json
import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from mpt.data import limits, readers
from mpt.data.readers import read_tables, stream_tables
from mpt.data.table import Renames, Table
from mpt.errors import UsageError
from tools.fuzz.readers import fuzz, valid_inputs


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 10_000)
    monkeypatch.setattr(limits, "MAX_DOCUMENT_CHARACTERS", 40_000)
    monkeypatch.setattr(limits, "MAX_BLANK_LINES", 1000)
    monkeypatch.setattr(readers, "_CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(readers, "_TABLE_CHARACTERS", 10_000)


def write(path, content):
    if isinstance(content, str):
        path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    else:
        pyarrow.parquet.write_table(pyarrow.table(content), path, compression="zstd")
    return path


@pytest.mark.parametrize(
    ("name", "start", "repeated", "message"),
    [
        ("a.jsonl.gz", '"fine"\n"', "a", "line 2: the row is larger than"),
        ("a.txt.gz", "", "\n", "blank lines"),
        ("a.txt.gz", "", "a", "line 1: the row is larger than"),
        ("a.csv.gz", "prompt\n", "a", "line 2: the row is larger than"),
        ("a.csv.gz", 'prompt\n"', "a\n", "line 2: the row is larger than.*open quote"),
        ("a.json.gz", '["fine",\n"', "a", "line 2: the row is larger than"),
        ("a.json.gz", "[[", "1,\n", "line 1: the row is larger than"),
        ("a.json.gz", '{"prompt": "', "a", "the limit for a file that is one JSON object"),
    ],
)
def test_a_huge_row_is_refused_without_being_read(tmp_path, small_limits, name, start, repeated, message):
    path = write(tmp_path / name, start + repeated * 5_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=message):
            read_tables(path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_row_of_30_mb_is_read(tmp_path, suffix):
    text = "a" * 30_000_000
    content = {"jsonl": f'"{text}"', "json": f'["{text}"]', "csv": f"prompt\n{text}", "parquet": {"prompt": [text]}}
    (table,) = read_tables(write(tmp_path / f"a.{suffix}", content[suffix]))
    assert [len(each) for each in table.columns["prompt"]] == [len(text)]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_long_rows_stream_in_short_tables(tmp_path, small_limits, suffix):
    texts = [random.Random(row).randbytes(2000).hex() for row in range(20)]
    content = {"jsonl": "\n".join(map(json.dumps, texts)), "json": json.dumps(texts), "parquet": {"prompt": texts}}
    path = write(tmp_path / f"a.{suffix}", content[suffix])
    tables = list(stream_tables(path, 256))
    assert max(map(len, tables)) <= 3
    assert [text for table in tables for text in table.columns["prompt"]] == texts
    assert [table.columns["prompt"] for table in read_tables(path)] == [texts]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"prompt": ["a", "b" * 15_000, "c"]}, "row 2: the row is larger than"),
        ({"prompt": ["a" * 15_000]}, "from row 1 on: the row is larger than"),
        ({"prompt": ["a" * 9000] * 1000}, "unpacks to more than"),
        ({"prompt": [{"a": [None] * 2000}]}, "row 1: the row is larger than"),
        ({"prompt": pyarrow.nulls(1_000_000)}, "unpacks to more than"),
    ],
)
def test_parquet_that_unpacks_to_too_much_is_refused(tmp_path, small_limits, columns, message):
    with pytest.raises(UsageError, match=message):
        read_tables(write(tmp_path / "a.parquet", columns))


def test_a_repeated_column_in_parquet_is_refused(tmp_path):
    with pytest.raises(UsageError, match="has the column 'a' twice"):
        read_tables(write(tmp_path / "a.parquet", pyarrow.table([[1], [2]], names=["a", "a"])))


@pytest.mark.parametrize("depth", [101, 600, 100_000])
def test_deep_json_is_refused(tmp_path, depth):
    deep = "[" * depth + "]" * depth
    contents = {"a.jsonl": f'{{"a": {deep}}}', "a.json": f"[{deep}]", "b.json": f'{{"data": {deep}}}'}
    for name, content in {**contents, "a.parquet": {"a": pyarrow.array([deep], pyarrow.json_())}}.items():
        with pytest.raises(UsageError, match="nested more than 100 deep"):
            read_tables(write(tmp_path / name, content))


def test_depth_counts_no_brackets_in_text_and_applies_to_python_rows(tmp_path):
    row = {"prompt": "[" * 1000, "tests": [[1]] * 1000, "deep": json.loads("[" * 99 + "]" * 99)}
    (table,) = read_tables(write(tmp_path / "a.jsonl", json.dumps(row)))
    assert table.columns == Table.from_python("prompts", [row], "prompt").columns == {key: [row[key]] for key in row}
    with pytest.raises(UsageError, match="column 'deep': lists and objects are nested more than 100 deep"):
        Table.from_python("prompts", [{"deep": [row["deep"]]}], "prompt")


def test_rows_that_each_bring_a_new_column_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 50)
    with pytest.raises(UsageError, match="line 51: there are more than"):
        read_tables(write(tmp_path / "a.jsonl", "\n".join(json.dumps({row: 1}) for row in range(100))))


@pytest.mark.parametrize("seed", range(5))
def test_a_json_list_read_in_chunks_agrees_with_pythons_parser(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    values = ["é😀\n\\", -1.5e-30, 10**30, True, None, float("-inf"), [], {"a": ["]", "x" * 40]}]
    for _ in range(60):
        monkeypatch.setattr(readers, "_CHUNK_CHARACTERS", rng.randint(1, 30))
        rows = [{"value": rng.choice(values)} for _ in range(rng.randint(1, 6))]
        text = json.dumps(rows, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        (table,) = read_tables(write(tmp_path / "a.json", text))
        assert table.columns == {"value": [row["value"] for row in rows]}
        place = rng.choice([index for index, character in enumerate(text) if character == ":"])
        broken = f"{text[:place]};{text[place + 1 :]}"
        with pytest.raises(json.JSONDecodeError) as wanted:
            json.loads(broken)
        with pytest.raises(UsageError, match=rf"line {wanted.value.lineno}: .*column {wanted.value.colno}\)"):
            read_tables(write(tmp_path / "a.json", broken))


def test_a_renamed_column_must_be_in_some_file_but_not_in_all():
    math, code = (Table.from_columns(name, {"prompt": ["p"], name: [1]}) for name in ("gold", "tests"))
    renames = Renames({"answer": "gold"})
    assert list(renames.apply(code).columns) == ["prompt", "tests"]
    with pytest.raises(UsageError, match=r"no column 'gold' \(data\.columns\.answer\)"):
        renames.require_all_used()
    assert renames.apply(math).columns == {"prompt": ["p"], "answer": [1]}
    renames.require_all_used()


def test_damaged_inputs_raise_nothing_but_usage_errors(tmp_path):
    counts = fuzz(tmp_path, seed=0, count=700)
    assert all(counts[suffix, True] and counts[suffix, False] for suffix, _ in valid_inputs())
