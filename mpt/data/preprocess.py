"""Turns documents into an indexed dataset: streamed, on all cores, and complete or not there at all."""

import functools
import itertools
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

import numpy as np

from mpt.config.data import PreprocessConfig, TextConfig
from mpt.data.indexed import PREFIX_NAME, TOKENIZER_FOLDER, write_indexed
from mpt.data.long_text import encode_long
from mpt.data.readers import is_unicode, stream_tables
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError, require

_BATCH_ROWS = 256
_BATCH_CHARACTERS = 1 << 20  # A tokenizer needs over 100 bytes per character of its batch.
# sentencepiece skips longer texts, and keeps in memory all that it trains on.
_PIECE_CHARACTERS = 1000
_TRAINING_PIECES = 1_000_000

Encoded = tuple[np.ndarray, list[int]]


def preprocess(config: PreprocessConfig) -> tuple[int, int]:
    """Writes the folder `output`, and returns the counts of documents and of tokens."""
    output = Path(config.output).expanduser().resolve()
    given = config.tokenizer
    require(config.data.train, "Set data.train to the files of text.")
    require(bool(given.path) != bool(given.vocab_size), "Set either tokenizer.path or tokenizer.vocab_size.")
    _require_free(output)
    require(next(_documents(config.data), None), f"There is no text in {config.data.train}.")
    # A folder that exists stays itself: it may be a mount point or the working folder, or have its own permissions.
    parent = next(folder for folder in (output, *output.parents) if folder.exists())
    try:
        staging = tempfile.TemporaryDirectory(suffix=".partial", prefix=f".{output.name}.", dir=parent)
    except OSError as error:
        raise UsageError(f"Cannot write to output={output}: {error.strerror}.") from None
    with staging as scratch:
        folder = Path(scratch, "output")
        tokenizer = Tokenizer.load(given.path or _train_sentencepiece(config, Path(scratch)))
        require(tokenizer.eos_id is not None, f"tokenizer.path={given.path} has no EOS token to end documents with.")
        tokenizer.save(folder / TOKENIZER_FOLDER)
        counts = write_indexed(folder / PREFIX_NAME, _encoded(config, folder / TOKENIZER_FOLDER), tokenizer.vocab_size)
        _require_free(output, but=Path(scratch))
        _move(folder, output)
    return counts


def _require_free(output: Path, but: Path | None = None) -> None:
    require(output.is_dir() or not output.exists(), f"{output} exists, and is no folder. Choose another output.")
    found = sorted(path.name for path in output.iterdir() if path != but) if output.exists() else []
    require(not found, f"{output} exists, and holds {', '.join(found[:3])}. Choose a new or empty folder as output.")


def _move(folder: Path, output: Path) -> None:
    if output.exists():
        # The index goes last, since nothing reads the folder without it.
        for path in sorted(folder.iterdir(), key=lambda path: path.suffix == ".idx"):
            path.rename(output / path.name)
    else:
        output.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(output)


def _documents(config: TextConfig) -> Iterator[list[str]]:
    """Batches of the documents that are not blank."""
    for table in stream_tables(config.train, _BATCH_ROWS):
        if not len(table):
            continue
        columns = table.renamed(config.columns).columns
        require(
            "text" in columns,
            f"{table.where(0)} has no text column, only {list(columns)}. Choose one with data.columns.text=NAME.",
        )
        for row, text in enumerate(columns["text"]):
            if not (isinstance(text, str) and is_unicode(text)):
                raise UsageError(f"{table.where(row)}: the text must be a string of valid Unicode, not {text!r:.60}.")
        texts = [text for text in columns["text"] if text.strip()]
        yield from _batches(texts)


def _batches(texts: list[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    length = 0
    for text in texts:
        if batch and (len(batch) == _BATCH_ROWS or length + len(text) > _BATCH_CHARACTERS):
            yield batch
            batch = []
            length = 0
        batch.append(text)
        length += len(text)
    if batch:
        yield batch


def _encoded(config: PreprocessConfig, tokenizer: Path) -> Iterator[Encoded]:
    """Encodes the batches in parallel, and yields them in order. `Executor.map` would read all the input first."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = config.workers or cores
    pending = deque[Future[Encoded]]()
    with ProcessPoolExecutor(workers) as pool:
        for texts in _documents(config.data):
            pending.append(pool.submit(_encode, tokenizer, texts))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@functools.cache
def _worker_tokenizer(folder: Path) -> Tokenizer:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The other workers have the other cores.
    return Tokenizer.load(folder)


def _encode(folder: Path, texts: list[str]) -> Encoded:
    tokenizer = _worker_tokenizer(folder)
    # A text that is longer than a batch is always alone in one.
    encoded = [encode_long(texts[0], tokenizer.encode_batch)] if len(texts) == 1 else tokenizer.encode_batch(texts)
    documents = [tokenizer.as_document(ids) for ids in encoded]
    return np.fromiter(itertools.chain.from_iterable(documents), np.int32), list(map(len, documents))


def _train_sentencepiece(config: PreprocessConfig, folder: Path) -> Path:
    """Trains a BPE model that does not normalize text and falls back to bytes. Returns its file."""
    import sentencepiece

    mistakes = []

    def pieces() -> Iterator[str]:
        try:
            for text in itertools.chain.from_iterable(_documents(config.data)):
                yield from (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
        except UsageError as error:  # sentencepiece would replace the message with one of its own.
            mistakes.append(error)

    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=pieces(),
            model_prefix=folder / "trained",
            vocab_size=config.tokenizer.vocab_size,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            input_sentence_size=_TRAINING_PIECES,
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = str(error).rpartition("] ")[2]
        mistakes.append(
            UsageError(f"tokenizer.vocab_size={config.tokenizer.vocab_size} does not fit the text: {cause}")
        )
    if mistakes:
        raise mistakes[0]
    return folder / "trained.model"
