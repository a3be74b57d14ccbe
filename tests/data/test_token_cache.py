"""The cache must give what tokenising gives, whatever has changed or been damaged."""

import datetime
import os
import pickle
import random
import tempfile
from decimal import Decimal
from pathlib import Path
from unittest import mock
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from mpt import PPOTrainer
from mpt.config.data import ExampleConfig
from mpt.data import cache_keys
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.example_formats import SFTFormat
from mpt.data.examples import ExampleSet, tokenise_examples
from mpt.data.readers import read_tables
from mpt.data.stored_rows import read_row
from mpt.data.table import Table
from mpt.data.token_cache import TokenCache
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.reporting.console import Console
from mpt.training.rl import task
from mpt.training.tokenising import tokenise_once
from tests.data.tiny import assistant, user
from tests.ranks import run_ranks
from tests.supervised.runs import make_trainer, write_rows
from tests.tiny import VOCAB, make_tokenizer, ppo_config, ppo_settings, save_model

ROWS = [{"messages": [user(text), assistant(text[::-1])], "id": 1} for text in ("abc", "de", "f" * 40)]
TEMPLATE = "{{ lead }}{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
DATED = "{{ strftime_now('%d') }}" + TEMPLATE


def read(source, template=TEMPLATE, day=1, vocab=VOCAB, limit=60, ranks=None, **keys):
    """The examples of a file or of rows, and whether this rank had to tokenise them."""
    config = ExampleConfig(**{"overlong": "drop"} | keys)
    tokenizer = Tokenizer(make_tokenizer(vocab))
    renderer = ChatRenderer(tokenizer, template, config.chat_template_kwargs, datetime.date(2020, 1, day))
    form = SFTFormat(renderer, config, limit)
    sources = {"set": source} if isinstance(source, str) else {}
    tables = {} if sources else {"set": [Table.from_python("examples", source, "text")]}
    tokenise = mock.Mock(side_effect=lambda: {"set": tokenise_examples(tables.get("set") or read_tables(source), form)})
    inputs = {"sources": sources, "tables": tables, "job": limit}
    sets = tokenise_once(tokenise, renderer, config, ranks or Axis(), Console(True), **inputs)
    return ExampleSet(sets["set"], form, None), tokenise.called


def contents(examples):
    rows = [examples[index] for index in range(len(examples))]
    tokens = [(ids.tolist(), trained.tolist()) for (side,) in rows for ids, trained in side]
    renderer = examples.form.renderer
    warnings = examples.dropped, examples.cut, examples.unused
    return tokens, warnings, examples.fingerprint, renderer.end_ids(), renderer.writes_date


def entries():
    return sorted(TokenCache(1).folder.glob("*.tokens"))


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


def test_each_change_misses_the_cache_once(source):
    changes = [
        *({}, {"limit": 200}, {"overlong": "cut_left"}, {"vocab": VOCAB[:1] + VOCAB[:0:-1]}),
        *({"chat_template_kwargs": {"lead": "a"}}, {"template": DATED}, {"template": DATED, "day": 2}),
    ]
    for change in changes:
        (first, missed), (second, missed_again) = read(source, **change), read(source, **change)
        assert missed and not missed_again, change
        assert contents(first) == contents(second) == contents(read(source, cache_gib=0, **change)[0])
    assert len(entries()) == len(changes)
    assert not read(source, day=2)[1], "a template without a date need not expire"
    with mock.patch.object(cache_keys, "_code_digest", lambda: ["another release"]):
        assert read(source)[1]

    before, status = contents(read(source)[0]), os.stat(source)
    Path(source).write_text(Path(source).read_text().replace("abc", "abd"))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert contents(read(source)[0]) != before


def test_rows_from_python_are_cached_only_if_they_are_plain_values():
    assert [read(rows)[1] for rows in (ROWS, ROWS, ROWS[::-1])] == [True, False, True]
    assert all(read([row | {"id": print} for row in ROWS])[1] for _ in range(2))


def test_a_file_that_changes_while_it_is_read_is_not_cached(source):
    def edit_and_read(path, read_tables=read_tables):
        return read_tables(write_rows(Path(path), ROWS[:1]))

    with mock.patch(f"{__name__}.read_tables", edit_and_read):
        assert len(read(source)[0]) == 1
    assert not entries()


def test_a_damaged_entry_is_made_again(source):
    expected = contents(read(source)[0])
    (entry,) = entries()
    assert entry.stat().st_mode & 0o077 == entry.parent.stat().st_mode & 0o077 == 0
    intact = entry.read_bytes()
    read(source, limit=200)
    (other,) = set(entries()) - {entry}
    places = random.Random(0).sample(range(len(intact)), 5)
    flipped = [intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :] for at in places]
    for damaged in (b"", intact[:-1], other.read_bytes(), *flipped):
        entry.write_bytes(damaged)
        examples, missed = read(source)
        assert missed and contents(examples) == expected
        assert not read(source)[1]


def test_the_entries_that_were_used_longest_ago_make_room():
    cache = TokenCache(3500 / 2**30)
    keys = [f"{number:064x}" for number in range(4)]
    for number, key in enumerate(keys[:3]):
        cache.write(key, bytearray(1000))
        os.utime(cache.path(key), (number, number))
    (cache.folder / "mine.tokens").write_bytes(bytes(5000))
    cache.read(keys[0])
    cache.write(keys[3], bytearray(1000))
    assert [path.stem for path in entries()] == [keys[0], keys[2], keys[3], "mine"]


def test_a_cache_that_cannot_be_written_only_gives_a_notice(source, monkeypatch, capsys):
    expected = contents(read(source, cache_gib=1e-9)[0])
    monkeypatch.setenv("MPT_CACHE_DIR", source)
    assert contents(read(source)[0]) == expected
    assert capsys.readouterr().out.count("are not cached") == 2


@pytest.mark.parametrize("job", ["dpo", "ppo"])
def test_a_second_start_has_the_same_data_and_warnings(job, tmp_path, capsys):
    rows = [{"prompt": [user(text) | {"mood": 1}], "chosen": "a", "rejected": "b"} for text in ("g" * 40, "abc", "de")]
    keys = {"data.train": write_rows(tmp_path / "rows.jsonl", rows), "data.overlong": "drop"}
    if job == "ppo":
        config = ppo_config(ppo_settings(tmp_path) | keys | {"data.max_prompt_tokens": 30})
    else:
        keys |= {"model.path": save_model(tmp_path / "model"), "data.max_tokens": 35}
    starts = []
    for notice in ("are now cached in", "come from the cache in"):
        trainer = PPOTrainer(config) if job == "ppo" else make_trainer(job, keys)
        first_line, *lines = capsys.readouterr().out.splitlines()
        assert notice in first_line
        assert "1 overlong" in lines[0] and "mood" in lines[1]
        starts.append((lines, trainer.preview(), trainer.job_state(), trainer.loader.tokenizer.end_ids))
    assert starts[0] == starts[1]


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_second_start_reads_no_prompt_file_and_has_the_same_rows(is_plain, tmp_path):
    import pyarrow
    import pyarrow.parquet

    values = {"day": datetime.date(2020, 1, 2), "price": Decimal("1.10"), "raw": b"\xff", "pair": {"a": [0.1, None]}}
    if not is_plain:
        values["time"] = datetime.datetime(2020, 1, 2, tzinfo=ZoneInfo("Europe/Paris"))
    rows = [{"question": text, "data_source": text[0], **values} for text in ("abc", "g" * 40, "de")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    keys = {"data.train": str(tmp_path / "rows.parquet"), "data.columns.prompt": "question", "data.overlong": "drop"}
    config = ppo_config(ppo_settings(tmp_path) | keys | {"data.max_prompt_tokens": 30})
    for reads in (True, not is_plain):
        with mock.patch.object(task, "read_tables", wraps=read_tables) as read_file:
            sets = PPOTrainer(config, eval_prompts=["x"]).source.task.data.sets
        assert read_file.called == reads
        found = [(each.content, each.source, each.columns) for each in sets["data.train"]]
        assert found == [(text, text[0], {"data_source": text[0], **values}) for text in ("abc", "de")]
        assert sets["data.train"].other_columns == ["data_source", *values]
        assert sets["data.eval"][0].content == "x"


def test_a_stored_row_cannot_name_a_function():
    forged = pickle.dumps(len)
    arrays = {"rows": np.frombuffer(forged, np.uint8), "row offsets": np.array([0, len(forged)])}
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.len"):
        read_row(arrays, 0)


def mapped_file(examples):
    """The inode of the deleted file that holds the tokens, or None."""
    address = examples[0][0][0].ids.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *_ = line.split()
        start, stop = (int(each, 16) for each in span.split("-"))
        if start <= address < stop and line.endswith("(deleted)"):
            return inode
    return None


def read_on_two_nodes(folder, source):
    ranks = Layout.create().world
    node = ranks.rank // 2
    os.environ["GROUP_RANK"] = str(node)
    found = {}

    def attempt(case, cache, rows=source):
        os.environ["MPT_CACHE_DIR"] = str(folder / cache)
        examples, missed = read(rows, ranks=ranks)
        found[case] = examples, missed

    attempt("shared", "shared")
    attempt("again", "shared")
    attempt("apart", f"node {node}")
    attempt("unwritable", source)
    attempt("own rows", "shared", ROWS[ranks.rank % 2 :])
    with pytest.raises(UsageError, match="row 2"):
        read([ROWS[0], {"other": 1}], ranks=ranks)
    tempfile.tempdir = source
    attempt("no temporary folder", "shared")
    return {case: (contents(each), missed, mapped_file(each)) for case, (each, missed) in found.items()}


@pytest.mark.slow
def test_nodes_tokenise_once_and_hold_one_copy(tmp_path, source):
    ranks = run_ranks(4, read_on_two_nodes, tmp_path, source)
    tokenising = {case: [rank for rank, found in enumerate(ranks) if found[case][1]] for case in ranks[0]}
    assert tokenising == {
        "shared": [0],
        "again": [],
        "apart": [0, 2],
        "unwritable": [0, 2],
        "own rows": [0, 1],
        "no temporary folder": [1, 3],
    }
    for case in ranks[0]:
        results, _, files = zip(*(found[case] for found in ranks), strict=True)
        for rank, result in enumerate(results):
            rows = ROWS[rank % 2 :] if case == "own rows" else ROWS
            assert result == contents(read(rows, cache_gib=0)[0])
        if case not in ("own rows", "no temporary folder"):
            assert all(files) and files[0] == files[1] != files[2] == files[3]
