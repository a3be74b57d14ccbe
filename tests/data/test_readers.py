import csv
import gzip
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from mpt.data.readers import read_tables
from mpt.errors import UsageError

CLEAN = {"prompt": ["a, b", "é"], "answer": ["007", "NA"]}
ROWS = ['{"prompt": "a, b", "answer": "007"}', '{"prompt": "é", "answer": "NA"}']


@pytest.fixture
def read(tmp_path):
    def read(name, content, **renames):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        (table,) = read_tables(path)
        return table.renamed(renames).columns

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt,answer\n"a, b",007\né,NA'),
        ("my data [1].CSV", "\ufeff\r\n Prompt ;answer ;\r\na, b;007;\r\n;;\r\n\r\né;NA;\r\n"),
        ("a.csv", "sep=|\nprompt|answer\na, b|007\né|NA\n"),
        ("a.csv", 'prompt, answer\n"a, b", 007\né, "NA"'),
        ("a.tsv", "prompt\tanswer\ra, b\t007\ré\tNA\r"),
        ("a.jsonl", "\ufeff" + "\r\n \r\n".join(ROWS)),
        ("a.jsonl.gz", gzip.compress("\n".join(ROWS).encode(), mtime=0)),
        ("a.json", "\n".join(ROWS)),
        ("a.json", f"\ufeff[{','.join(ROWS)}]"),
        ("a.json", f'{{"data": [{",".join(ROWS)}]}}'),
        ("a.json", json.dumps(CLEAN)),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == CLEAN


def test_text_has_a_row_a_line(read):
    assert read("a.txt", "\ufeff one \r\n\r\ntwo\u2028still two") == {"text": [" one ", "two\u2028still two"]}


def test_json_values_stay_as_they_are(read):
    values = [1, 1.0, "1", True, None, "2024-01-02", 2**70, {"a": 1}, {"b": [2, "x"]}]
    rows = [{"early": 0}, *({"value": value} for value in values)]
    columns = read("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert repr(columns) == repr({"early": [0] + [None] * len(values), "value": [None, *values]})


@pytest.mark.parametrize("seed", range(10))
def test_any_cells_survive_every_format(tmp_path, seed):
    rng = random.Random(seed)
    pieces = [",", ";", "\t", '"', "\n", " ", "é", "0", "NA", "\\", "\u2028", "1e5"]
    columns = {name: ["".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(20)] for name in "abc"}
    columns["b"] = [f"{cell}x" for cell in columns["b"]]
    rows = list(zip(*columns.values(), strict=True))
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=rng.choice(",;\t")).writerows([list(columns), *rows])
    lines = [json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) for row in rows]
    (tmp_path / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert [table.columns for table in read_tables(tmp_path / "a.*")] == [columns] * 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '"fine"\n\n{"prompt": }', r"a.jsonl, line 3: invalid JSON"),
        ("a.jsonl", '{"a": 1, "a": 2}', "line 1: .*'a' appears twice"),
        ("a.jsonl", '"fine"\n7', "line 2: expected columns or a prompt"),
        ("a.json", '[\n"a",\n]', "a.json, line [23]: invalid JSON"),
        ("a.json", '{\n"prompt": {"0": "a"}}', "must hold a list of rows"),
        ("a.csv", 'prompt,n\n"two\nlines",1\na,b,c', "line 4: 3 cells, but the header on line 1 has 2"),
        ("a.csv", "prompt,n\na", "line 2: 1 cells"),
        ("a.csv", 'prompt\nfine\n"open\nmore', "line 3: .*quotes"),
        ("a.csv", "n,n\n1,2", "'n' twice"),
        ("a.txt", "fine\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "fine".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.parquet", "text", "as Parquet"),
        ("a.txt.gz", "text", "Cannot read"),
        ("a.xlsx", "", "unknown format"),
    ],
)
def test_a_broken_file_names_its_line_and_the_cause(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_renaming_loses_no_column(read):
    content = "Question,prompt,\nq,p,0"
    assert read("a.csv", content, prompt="question") == {"prompt": ["q"], "original_prompt": ["p"], "column_3": ["0"]}
    assert read("a.csv", "prompt\np", prompt="question") == {"prompt": ["p"]}
    with pytest.raises(UsageError, match=r"no column 'gold' \(data.columns.answer\).*Question"):
        read("a.csv", content, answer="gold")


def test_missing_files_and_folders_are_refused(tmp_path):
    for source, message in [(tmp_path, "is a folder"), (tmp_path / "*.csv", "No file"), ("data/a.jsonl", "No file")]:
        with pytest.raises(UsageError, match=message):
            read_tables(source)


@pytest.mark.parametrize(
    ("name", "subset", "split"),
    [("org/set", None, "train"), ("org/set:test", None, "test"), ("org/set:main:test[:5%]", "main", "test[:5%]")],
)
def test_hub_ids(monkeypatch, name, subset, split):
    import datasets

    def load_dataset(*arguments, **options):
        if (arguments, options) != (("org/set", subset), {"split": split}):
            raise FileNotFoundError("no such dataset")
        return datasets.Dataset.from_dict(CLEAN)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_tables(name)[0].columns == CLEAN
    with pytest.raises(UsageError, match=r"org/other is no file.*no such dataset"):
        read_tables("org/other")
