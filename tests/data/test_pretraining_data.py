import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from mpt.config.data import CorpusConfig, PreprocessConfig, TextConfig, TokenizerConfig, weighted_prefixes
from mpt.data import long_text
from mpt.data.corpus import Corpus, SequenceFormat
from mpt.data.indexed import open_indexed, write_indexed
from mpt.data.preprocess import preprocess
from mpt.data.readers import stream_tables
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError
from tests.data.tiny import BOS, EOS, tiny_tokenizer

TEXTS = [f"document {number}" + "!" * (number % 7) for number in range(1500)]


def write_texts(path, texts=TEXTS):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)
    elif "json" in path.suffix:
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    else:
        path.write_text("text\n" * (path.suffix == ".csv") + "\n".join(texts))
    return str(path)


def run(folder, source, **tokenizer):
    tiny_tokenizer().save(folder / "tokenizer")
    given = TokenizerConfig(**tokenizer or {"path": str(folder / "tokenizer")})
    return preprocess(PreprocessConfig(str(folder / "out"), 2, TextConfig(source), given))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "txt", "parquet"])
def test_every_format_streams(tmp_path, suffix):
    tables = list(stream_tables(write_texts(tmp_path / f"texts.{suffix}"), 600))
    assert [len(table) for table in tables] == [600, 600, 300]
    assert [text for table in tables for text in table.columns["text"]] == TEXTS
    assert tables[2].where(0).endswith("1202" if suffix == "csv" else "1201")


def test_megatron_reads_what_preprocess_writes(tmp_path):
    counts = run(tmp_path, write_texts(tmp_path / "texts.jsonl", [*TEXTS, " "]))
    dataset = open_indexed(str(tmp_path / "out" / "tokens"))
    expected = [[BOS, *ids, EOS] for ids in tiny_tokenizer().encode_batch(TEXTS)]
    assert [dataset[index].tolist() for index in range(len(dataset))] == expected
    assert counts == (len(TEXTS), sum(map(len, expected)))
    with pytest.raises(UsageError, match="exists"):
        run(tmp_path, str(tmp_path / "texts.jsonl"))


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65536, np.uint16), (65537, np.int32)])
def test_the_files_are_those_of_megatrons_own_writer(tmp_path, vocab_size, dtype):
    tokens = np.array([5, vocab_size - 1, 0, 7, 8])
    write_indexed(tmp_path / "ours", [(tokens[:4], [3, 1]), (tokens[4:], [1])], vocab_size)
    open_indexed(str(tmp_path / "ours"))
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for document in np.split(tokens, [3, 4]):
        builder.add_document(document, [len(document)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()


def test_a_trained_tokenizer_loses_no_text(tmp_path):
    texts = [*TEXTS, "  two\nlines\twith ﬁ and 日本 "]
    run(tmp_path, write_texts(tmp_path / "texts.jsonl", texts), vocab_size=300)
    tokenizer, dataset = Tokenizer.load(tmp_path / "out" / "tokenizer"), open_indexed(str(tmp_path / "out" / "tokens"))
    assert tokenizer.vocab_size == 300 and dataset[0][-1] == tokenizer.eos_id
    assert tokenizer.decode_batch([dataset[index] for index in range(len(texts))]) == texts
    assert len(dataset[0]) < len(TEXTS[0])


@pytest.mark.parametrize(
    ("last", "tokenizer", "message"),
    [
        (None, {}, "line 1501: the text must be a string"),
        (7, {"vocab_size": 300}, "line 1501: the text must be a string"),
        ("fine", {"vocab_size": 50}, "tokenizer.vocab_size=50 does not fit"),
        ("fine", {"path": None}, "either tokenizer.path or"),
    ],
)
def test_a_failure_leaves_nothing_behind(tmp_path, last, tokenizer, message):
    with pytest.raises(UsageError, match=message):
        run(tmp_path, write_texts(tmp_path / "texts.jsonl", [*TEXTS, last]), **tokenizer)
    assert {path.name for path in tmp_path.iterdir()} == {"texts.jsonl", "tokenizer"}


def numbered(prefix, first, lengths):
    """A dataset whose tokens count up from `first`."""
    write_indexed(prefix, [(np.arange(first, first + sum(lengths)), lengths)], 1000)
    return str(prefix)


def corpus_of(source, part=(0, 1), seed=3, vocab_size=1000):
    return Corpus(weighted_prefixes(source, ""), part, SequenceFormat(CorpusConfig(), 4, None, vocab_size), seed)


def test_an_epoch_has_each_token_once_in_a_new_order(tmp_path):
    prefix = numbered(tmp_path / "a", 0, [1, 9, 0, 2, 13, 4, 1, 11])
    corpus = corpus_of(prefix)
    epochs = np.array([corpus.sequence(position) for position in range(30)]).reshape(3, 10, 5)
    for epoch in epochs:
        assert len(set(epoch[:, 1:].ravel())) == 40 and len(set(epoch.ravel())) == 41
    assert len({epoch.tobytes() for epoch in epochs}) == 3
    assert corpus_of(f"{prefix}.bin").sequence(17).tolist() == epochs[1, 7].tolist()


def test_a_split_deals_out_whole_documents(tmp_path):
    prefix, edges = numbered(tmp_path / "a", 0, [5] * 100), CorpusConfig(split="900,50,50").split_edges()
    for index, tokens in enumerate([range(450), range(450, 475), range(475, 500)]):
        corpus = corpus_of(prefix, edges[index : index + 2])
        assert {token for position in range(20 * len(corpus)) for token in corpus.sequence(position)} == set(tokens)


def test_a_blend_keeps_its_proportions_in_every_stretch(tmp_path):
    a, b = numbered(tmp_path / "a", 0, [121]), numbered(tmp_path / "b", 500, [41])
    for source, expected in [([1, a, 4.0, b], 20), ({a: 0.2, b: 0.8}, 20), ([a, b], 75)]:
        corpus = corpus_of(source)
        for start in (0, 99_950):
            firsts = Counter(int(corpus.sequence(position)[0]) for position in range(start, start + 100))
            own = [count for token, count in firsts.items() if token < 500]
            assert sum(own) == expected and (start or max(own) - min(own) <= 1)


def test_bad_datasets_are_named(tmp_path):
    prefix = numbered(tmp_path / "a", 0, [3000])
    with pytest.raises(UsageError, match="token id 100, outside the model's vocabulary of 100"):
        corpus_of(prefix, vocab_size=100)
    with pytest.raises(UsageError, match="token id 2500"):  # Beyond what is read at the start.
        corpus_of(prefix, seed=None, vocab_size=2500).sequence(624)
    Path(f"{prefix}.bin").write_bytes(b"\0" * 10)
    with pytest.raises(UsageError, match="has 10 bytes, but its index describes 6000"):
        corpus_of(prefix)
    Path(f"{prefix}.idx").write_text("text")
    with pytest.raises(UsageError, match="not an indexed dataset"):
        corpus_of(prefix)


def test_an_empty_output_folder_stays_the_same_folder(tmp_path):
    (tmp_path / "out").mkdir()
    inode = (tmp_path / "out").stat().st_ino
    run(tmp_path, write_texts(tmp_path / "a.jsonl", TEXTS[:3]))
    assert (tmp_path / "out").stat().st_ino == inode
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["tokenizer", "tokens.bin", "tokens.idx"]


def test_a_file_that_appears_in_the_output_meanwhile_is_kept(tmp_path, monkeypatch):
    def write_beside_the_user(*arguments):
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "tokens.bin").write_text("mine")
        return write_indexed(*arguments)

    monkeypatch.setattr("mpt.data.preprocess.write_indexed", write_beside_the_user)
    with pytest.raises(UsageError, match=r"holds tokens\.bin"):
        run(tmp_path, write_texts(tmp_path / "a.jsonl", TEXTS[:3]))
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["trained", pytest.param("openai-community/gpt2", marks=pytest.mark.hub)])
def test_a_long_document_has_the_tokens_of_the_whole_text(tmp_path, monkeypatch, name):
    if name == "trained":
        run(tmp_path, write_texts(tmp_path / "a.jsonl"), vocab_size=300)
    tokenizer = Tokenizer.load(tmp_path / "out" / "tokenizer" if name == "trained" else name)
    words = ["document", " ", " ", "  ", "\n", "\n\n", "!", "1234", "é", "語", "'s", tokenizer.hf.eos_token]
    text = "".join(random.Random(0).choices(words, k=5000))
    whole = tokenizer.hf(text, add_special_tokens=False)["input_ids"]
    lengths, encode_batch = [], tokenizer.encode_batch
    monkeypatch.setattr(tokenizer, "encode_batch", lambda texts: lengths.extend(map(len, texts)) or encode_batch(texts))
    monkeypatch.setattr(long_text, "PIECE_CHARACTERS", 100)
    assert long_text.encode_long(text, tokenizer.encode_batch) == whole
    assert max(lengths) < len(text) / 3
