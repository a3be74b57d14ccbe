"""`mpt generate` on a file gives what `generate` gives for a list, on any layout and after any interruption."""

import datetime
import json
import os
import random
import shutil

import pyarrow
import pyarrow.parquet
import pytest
import torch

from mpt import Actor, UsageError, generate
from mpt.generation.engine import Engine
from mpt.inference import batch_input
from tests.daily.commands import contents, mpt
from tests.ranks import run_ranks
from tests.tiny import PROMPTS, read_rows, save_model

KEYS = ("rollout.max_new_tokens=6", "rollout.stop=[a,e,i,o,u,A,E,I,O,U]", "rollout.max_batch=4", "train.precision=fp32")
OPTIONS = {"max_new_tokens": 6, "stop": list("aeiouAEIOU"), "seed": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "qwen3_moe", num_hidden_layers=2)


@pytest.fixture
def rows():
    prompts = [f"{PROMPTS[index % 5]}{index}" for index in range(23)]
    chats = [[{"role": "user", "content": text}] if index % 3 == 0 else text for index, text in enumerate(prompts)]
    return [{"id": index, "prompt": prompt, "note": {"é": [index]}} for index, prompt in enumerate(chats)]


@pytest.fixture
def words(model, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_input, "TABLE_ROWS", 5)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "generate", f"model.path={model}", f"data.input={tmp_path / 'in.jsonl'}", *KEYS


@pytest.fixture
def expected(model, rows):
    actor = Actor.from_pretrained(model, dtype=torch.float32)
    texts = generate(actor, [row["prompt"] for row in rows], **OPTIONS)
    return [row | {"completion": text} for row, text in zip(rows, texts, strict=True)]


def watch_steps(monkeypatch, fails_after=None):
    """Returns a list that gets the size of each step's batch, and the prompts that had been added by then."""
    steps = []
    added = []
    step, add = Engine.step, Engine.add

    def watched_step(engine):
        if len(steps) == fails_after:
            raise InterruptedError
        batch = step(engine)
        steps.append((len(batch), len(added)))
        return batch

    monkeypatch.setattr(Engine, "step", watched_step)
    monkeypatch.setattr(Engine, "add", lambda *each, **more: added.append(1) or add(*each, **more))
    return steps


def interrupt(words, output, steps):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        watch_steps(patch, fails_after=steps)
        mpt(*words, f"output={output}")


def test_rows_keep_their_order_and_the_batch_stays_full(words, expected, tmp_path, monkeypatch):
    steps = watch_steps(monkeypatch)
    assert "23/23" in mpt(*words, f"output={tmp_path / 'out.jsonl'}")
    assert read_rows(tmp_path / "out.jsonl") == expected
    sizes = [size for size, _ in steps]
    assert sizes[0] == 4
    assert sizes == sorted(sizes, reverse=True)
    assert steps[0][1] <= 8
    steps.clear()
    assert "already" in mpt(*words, f"output={tmp_path / 'out.jsonl'}")
    assert not steps


def test_it_resumes_from_logs_that_end_anywhere(words, expected, tmp_path, monkeypatch):
    output = tmp_path / "out.jsonl"
    rng = random.Random(0)
    for _ in range(3):
        interrupt(words, output, steps=8)
        assert not output.exists()
        log = tmp_path / ".out.jsonl.mpt/replica_0.log"
        written = log.read_bytes()
        log.write_bytes(written[: rng.randrange(len(written) // 2, len(written))] + b"\0" * rng.randrange(3))
    # A kill while the logs are merged leaves rows in two of them.
    shutil.copyfile(log.with_name("earlier.log"), log.with_name("replica_7.log"))
    steps = watch_steps(monkeypatch)
    assert "Resuming" in mpt(*words, f"output={output}")
    assert read_rows(output) == expected
    assert steps[-1][1] < 20


@pytest.mark.slow
def test_other_work_is_neither_resumed_nor_overwritten(words, keys, tmp_path):
    partial, own = tmp_path / "partial.jsonl", tmp_path / "own.jsonl"
    interrupt(words, partial, steps=8)
    mpt(*words, f"output={own}")
    (tmp_path / "other.txt").write_text("a\n")
    before = contents(tmp_path)
    changes = {
        "the model": f"model.path={keys['model.path']}",
        "the input": f"data.input={tmp_path / 'other.txt'}",
        "sampling": "rollout.temperature=0.5",
        "train.seed": "train.seed=1",
    }
    for cause, change in changes.items():
        for output in (partial, own):
            with pytest.raises(UsageError, match=cause):
                mpt(*words, change, f"output={output}")
    with pytest.raises(UsageError, match="not as mpt generate wrote it"):
        mpt(*words, f"output={tmp_path / 'in.jsonl'}")
    assert contents(tmp_path) == before
    own.write_text(own.read_text() + "{}\n")
    with pytest.raises(UsageError, match="not as mpt generate wrote it"):
        mpt(*words, f"output={own}")


def test_columns_templates_and_overlong_rows(model, tmp_path):
    (tmp_path / "in.csv").write_text(f"Question,completion\nwhy?,old\n{'x' * 95},older\n")
    words = "generate", f"model.path={model}", f"data.input={tmp_path / 'in.csv'}", f"output={tmp_path / 'o.jsonl'}"
    words += (*KEYS, "data.columns.prompt=question", "system=Be brief.")
    with pytest.raises(UsageError, match=r"in\.csv, line 3: the prompt has"):
        mpt(*words)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]
    mpt(*words, "data.overlong=drop")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "why?"}]
    text = generate(Actor.from_pretrained(model, dtype=torch.float32), chat, **OPTIONS)
    assert read_rows(tmp_path / "o.jsonl") == [
        {"Question": "why?", "original_completion": "old", "completion": text},
        {"Question": "x" * 95, "original_completion": "older", "completion": None},
    ]


def test_each_row_keeps_its_own_columns_and_their_values(model, tmp_path):
    chat = [{"role": "user", "content": [{"type": "text", "text": "b"}], "name": None}]
    rows = [
        {"prompt": "a", "id": "007", "big": 2**70, "x": 1.0, "null": None},
        {"x": 1, "prompt": chat, "flag": True, "deep": [{"a": None}, {}]},
        {"prompt": "c", "completion": "old"},
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = f"model.path={model}", f"data.input={tmp_path / 'in.jsonl'}", f"output={tmp_path / 'out.jsonl'}"
    mpt("generate", *words, *KEYS, "system=Hi")
    found = read_rows(tmp_path / "out.jsonl")
    assert all(isinstance(row.pop("completion"), str) for row in found)
    assert json.dumps(found) == json.dumps([*rows[:2], {"prompt": "c", "original_completion": "old"}])


def test_values_that_json_lacks_can_be_read_back(model, tmp_path):
    columns = {"prompt": ["a"], "day": [datetime.date(2020, 1, 2)], "raw": [b"\xff\x00a"], "id": [2**62]}
    by_bytes = pyarrow.array([[(b"a", 1)]], pyarrow.map_(pyarrow.binary(), pyarrow.int8()))
    columns |= {"scores": [[0.5, float("nan"), float("-inf")]], "by_bytes": by_bytes}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    words = f"model.path={model}", f"data.input={tmp_path / 'in.parquet'}", f"output={tmp_path / 'out.jsonl'}"
    mpt("generate", *words, *KEYS)
    (row,) = read_rows(tmp_path / "out.jsonl")
    assert (row["day"], row["raw"], row["id"]) == ("2020-01-02", "/wBh", 2**62)
    assert (row["scores"], row["by_bytes"]) == ([0.5, "nan", "-inf"], {"YQ==": 1})


def test_a_pipe_is_refused(model, tmp_path):
    os.mkfifo(tmp_path / "in.jsonl")
    words = f"model.path={model}", f"data.input={tmp_path / 'in.jsonl'}", f"output={tmp_path / 'out.jsonl'}"
    with pytest.raises(UsageError, match="cannot be a pipe"):
        mpt("generate", *words, *KEYS)


def generate_on_ranks(commands):
    batch_input.TABLE_ROWS = 5
    for words in commands:
        mpt(*words)


@pytest.mark.slow
def test_every_layout_gives_the_same_file(words, expected, tmp_path):
    layouts = ["parallel.tp=1", "parallel.tp=2", "parallel.pp=2", "parallel.ep=4"]
    outputs = [tmp_path / f"{number}.jsonl" for number in range(len(layouts))]
    interrupt(words, outputs[1], steps=8)
    # So little is left that some replicas only lend their experts.
    interrupt(words, outputs[3], steps=8)
    lines = (f"{row['id']} {json.dumps(row)}\n" for row in expected[:-2])
    (tmp_path / ".3.jsonl.mpt/replica_0.log").write_text("".join(lines))
    commands = [(*words, layout, f"output={output}") for layout, output in zip(layouts, outputs, strict=True)]
    run_ranks(4, generate_on_ranks, commands)
    for output in outputs:
        assert read_rows(output) == expected
