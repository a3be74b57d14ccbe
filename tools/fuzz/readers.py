"""Feeds damaged data files and configs to their readers, which may raise nothing but UsageError.

python -m tools.fuzz.readers --seconds 600           # seeded mutations of valid files
python -m tools.fuzz.readers --seconds 600 --guided  # coverage-guided; needs `pip install atheris`
"""

import argparse
import contextlib
import copy
import datetime
import gzip
import io
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from mpt.config.settings import comparable_settings, flat_settings, load_config, to_yaml
from mpt.data.readers import read_tables, stream_tables
from mpt.errors import UsageError

ROWS = [
    {"prompt": [{"role": "user", "content": "é\n"}], "answer": "007", "info": {"n": 1.5e-7}},
    {"prompt": [{"role": "user", "content": 'a, "b"'}], "answer": None, "info": {"n": -2.0}},
]
CONFIG = """output: runs/${optim.lr}_${oc.env:HOME,none}
optim: {lr: 1e-5, schedule: constant}
data.eval: &sets {a: "${here}/a.txt", b: [b.csv]}
rollout:
  stop: ["\\n", '\\${x}', no]
  stop_ids: [1]
algorithm.loss_args:
  <<: *sets
  clip: ${oc.decode:0.2}
  url: http://me:pw@127.0.0.1/${.clip}
reward.function: {a.py:f: 2}
"""
WORDS = 'output=a${train.steps}\ntrain.steps=3\nrollout.stop=["${"]\ndata.eval.a=[a, b]\nalgorithm.reward_scale=2'
TOKENS = [
    *(bytes([byte]) for byte in b"[]{}\"',:;|\t\n\r \\&*!#?-.=0\x00\xff"),
    *(b"${", b"null", b"true", b".nan", b"1e999", b"\\ud800", b"sep=", b"<<: ", b"!!int ", b"oc.env:", b"\xef\xbb\xbf"),
]


def _parquet(**options: object) -> bytes:
    table = pyarrow.Table.from_pylist(ROWS)
    pairs = pyarrow.map_(pyarrow.string(), pyarrow.int8())
    table = table.append_column("json", pyarrow.array(['{"a": [1]}', None], pyarrow.json_()))
    table = table.append_column("map", pyarrow.array([[("a", 1), ("b", 2)], []], pairs))
    table = table.append_column("time", pyarrow.array([datetime.datetime(2024, 1, 2), None]))
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(table, buffer, **options)
    return buffer.getvalue()


def valid_inputs() -> list[tuple[str, bytes]]:
    """Each with its suffix. `words` is a command line, with a word per line."""
    lines = "\n".join(map(json.dumps, ROWS)).encode()
    return [
        ("jsonl", lines),
        ("jsonl.gz", gzip.compress(lines, mtime=0)),
        ("json", lines),
        ("json", json.dumps(ROWS, indent=1).encode()),
        ("json", json.dumps({"data": ROWS}).encode()),
        ("json", b'{"prompt": ["a", "b"], "n": [1, 2]}'),
        ("csv", b'prompt,answer,\r\n"a, ""b""\nc",007,\r\nd,NA,'),
        ("csv", b"sep=;\nprompt; n\na; 1\n"),
        ("tsv", b"prompt\tn\na\t1\nb\t2\n"),
        ("txt", "one\n\ntwo é\n".encode()),
        ("parquet", _parquet()),
        ("parquet", _parquet(compression="none", store_schema=False, write_statistics=False)),
        ("yaml", CONFIG.encode()),
        ("words", WORDS.encode()),
    ]


def read(folder: Path, suffix: str, content: bytes) -> bool:
    """Whether the input is accepted. What is accepted must also survive what a run does with it."""
    path = folder / f"input.{suffix}"
    path.write_bytes(content)
    try:
        if suffix == "yaml":
            config = load_config(path)
        elif suffix == "words":
            config = load_config(None, content.decode(errors="surrogateescape").split("\n"))
        else:
            (table,) = read_tables(path)
    except UsageError:
        return False
    if suffix in ("yaml", "words"):
        stored = json.dumps(flat_settings(config))
        comparable_settings(json.loads(stored), config)
        saved = folder / "saved.yaml"
        saved.write_text(to_yaml(config))
        assert json.dumps(flat_settings(load_config(saved))) == stored
    else:
        copy.deepcopy(table.renamed({}).without_padding("prompt").columns)
        # A damaged Parquet file may fail only when it is read in smaller pieces.
        with contextlib.suppress(UsageError) if suffix == "parquet" else contextlib.nullcontext():
            assert sum(map(len, stream_tables(path, 1))) == len(table)
    return True


def mutations(seed: int) -> Iterator[tuple[str, bytes]]:
    rng = random.Random(seed)
    inputs = valid_inputs()
    while True:
        suffix, original = rng.choice(inputs)
        content = bytearray(original)
        for _ in range(rng.choice([1, 1, 2, 4])):
            start = rng.randrange(len(content) + 1)
            source = rng.randrange(len(original))
            token = rng.choice(TOKENS)
            new = rng.choice([b"", rng.randbytes(1), token, token * rng.choice([2, 2000]), original[source:][:20]])
            if suffix == "parquet":  # Any change of length would only break its offsets.
                new = new[:2]
                content[start : start + len(new)] = new
            else:
                content[start : start + rng.choice([0, 1, 5])] = new
        yield suffix, bytes(content)


def fuzz(folder: Path, seed: int, count: int | None = None, seconds: float = float("inf")) -> Counter[tuple[str, bool]]:
    """Counts the inputs by their suffix and by whether they were accepted. One that fails stays in `folder`."""
    counts: Counter[tuple[str, bool]] = Counter()
    deadline = time.process_time() + seconds
    for suffix, content in itertools.islice(mutations(seed), count):
        counts[suffix, read(folder, suffix, content)] += 1
        if time.process_time() > deadline:
            break
    return counts


def _loaded_functions() -> Iterator[object]:
    """The functions and methods that mpt's imported modules define."""
    for name, module in list(sys.modules.items()):
        if not name.startswith("mpt."):
            continue
        classes = [member for member in vars(module).values() if isinstance(member, type)]
        for owner in (module, *classes):
            for member in vars(owner).values():
                if getattr(member, "__module__", None) == name and hasattr(member, "__code__"):
                    yield member


def fuzz_guided(folder: Path, seed: int, seconds: float) -> None:
    """An input's first byte chooses its format."""
    import atheris

    inputs = valid_inputs()
    corpus = folder / "corpus"
    corpus.mkdir()
    for index, (_, content) in enumerate(inputs):
        (corpus / str(index)).write_bytes(bytes([index]) + content)
    for function in _loaded_functions():
        atheris.instrument_func(function)

    def run(data: bytes) -> None:
        if data:
            read(folder, inputs[data[0] % len(inputs)][0], data[1:])

    options = [f"-max_total_time={int(seconds)}", f"-seed={seed + 1}", "-timeout=30", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], str(corpus), *options], run)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--guided", action="store_true")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="fuzz_readers_"))
    print(f"An input that fails stays in {folder}", flush=True)
    if options.guided:
        fuzz_guided(folder, options.seed, options.seconds)
    else:
        counts = fuzz(folder, options.seed, seconds=options.seconds)
        for suffix in sorted({suffix for suffix, _ in counts}):
            print(f"{suffix}: {counts[suffix, True]:,} accepted, {counts[suffix, False]:,} refused")


if __name__ == "__main__":
    main()
