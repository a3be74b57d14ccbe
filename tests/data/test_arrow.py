import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from datasets import Features, Json, List, Value

from mpt.data.readers import read_tables, stream_tables
from mpt.data.table import Table
from mpt.errors import UsageError


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "user", "content": "1"}, {"role": "assistant", "tool_calls": [call]}]


CHATS = [calling("add", a=0.3, b=None), calling("find", city="Zürich", near={"km": [1, None]})]
CALL = {"type": Value("string"), "function": {"name": Value("string"), "arguments": Json()}}
MESSAGE = {"role": Value("string"), "content": Value("string"), "tool_calls": List(CALL)}


def tables_of(dataset, tmp_path, monkeypatch):
    dataset.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: dataset)
    return [*read_tables([tmp_path / "a.parquet", "org/set"]), Table.from_python("examples", dataset, "text")]


@pytest.mark.parametrize("feature", [Json(), List(Json()), List(MESSAGE)], ids=["column", "items", "field"])
def test_json_at_any_depth_is_read_as_from_json_lines(tmp_path, monkeypatch, feature):
    dataset = datasets.Dataset.from_dict({"Chat": CHATS}, features=Features({"Chat": feature}))
    tables = tables_of(dataset, tmp_path, monkeypatch)
    for table in tables:
        columns = table.renamed({"messages": "chat"}).without_padding("messages").columns
        assert json.dumps(columns) == json.dumps({"messages": CHATS})
    pieces = [table.without_padding("Chat").columns["Chat"] for table in stream_tables(tmp_path / "a.parquet", 1)]
    assert pieces == [[chat] for chat in CHATS]


def test_padding_is_dropped_only_in_the_named_columns(tmp_path, monkeypatch):
    chats = [calling("add", a=1), calling("find", city="Bern")]
    dataset = datasets.Dataset(pyarrow.table({"messages": chats, "info": [{"a": 1}, {"b": 2}]}))
    streamed = Table.from_python("examples", dataset.to_iterable_dataset(), "text")
    for table in [*tables_of(dataset, tmp_path, monkeypatch), streamed]:
        columns = table.without_padding("messages", "absent").columns
        assert columns == {"messages": chats, "info": [{"a": 1, "b": None}, {"a": None, "b": 2}]}


def test_invalid_json_in_parquet_names_its_row(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"a": pyarrow.array(["1", "{"], pyarrow.json_())}), tmp_path / "a.parquet"
    )
    with pytest.raises(UsageError, match="row 2: invalid JSON in the column 'a'"):
        read_tables(tmp_path / "a.parquet")
