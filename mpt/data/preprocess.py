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

from mpt.data.config import PreprocessConfig, TextConfig
from mpt.data.indexed import PREFIX_NAME, TOKENIZER_FOLDER, write_indexed
from mpt.data.readers import is_unicode, stream_tables
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError, require

_BATCH_ROWS = 256
# sentencepiece skips longer texts, and keeps in memory all that it trains on.
_PIECE_CHARACTERS, _TRAINING_PIECES = 1000, 1_000_000

Encoded = tuple[np.ndarray, list[int]]


def preprocess(config: PreprocessConfig) -> tuple[int, int]:
    """Writes the folder `output`, and returns the counts of documents and of tokens."""
    output, given = Path(config.output).expanduser().resolve(), config.tokenizer
    require(config.data.train, "Set data.train to the files of text.")
    require(bool(given.path) != bool(given.vocab_size), "Set either tokenizer.path or tokenizer.vocab_size.")
    is_free = not output.exists() or (output.is_dir() and not any(output.iterdir()))
    require(is_free, f"{output} exists. Remove it, or choose another output.")
    require(next(_documents(config.data), None), f"There is no text in {config.data.train}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{output.name}.", output.parent) as scratch:
        folder = Path(scratch, "output")
        tokenizer = Tokenizer.load(given.path or _train_sentencepiece(config, Path(scratch)))
        require(tokenizer.eos_id is not None, f"tokenizer.path={given.path} has no EOS token to end documents with.")
        tokenizer.save(folder / TOKENIZER_FOLDER)
        counts = write_indexed(folder / PREFIX_NAME, _encoded(config, folder / TOKENIZER_FOLDER), tokenizer.vocab_size)
        folder.replace(output)
    return counts


def _documents(config: TextConfig) -> Iterator[list[str]]:
    """Batches of the documents that are not blank."""
    for table in filter(len, stream_tables(config.train, _BATCH_ROWS)):
        columns = table.renamed(config.columns).columns
        require(
            "text" in columns,
            f"{table.where(0)} has no text column, only {list(columns)}. Choose one with data.columns.text=NAME.",
        )
        for row, text in enumerate(columns["text"]):
            if not (isinstance(text, str) and is_unicode(text)):
                raise UsageError(f"{table.where(row)}: the text must be a string of valid Unicode, not {text!r:.60}.")
        texts = [text for text in columns["text"] if text.strip()]
        yield from (texts[start : start + _BATCH_ROWS] for start in range(0, len(texts), _BATCH_ROWS))


def _encoded(config: PreprocessConfig, tokenizer: Path) -> Iterator[Encoded]:
    """In the order of the input. `Executor.map` would read all of it first."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers, pending = config.workers or cores, deque[Future[Encoded]]()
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
    documents = [tokenizer.as_document(ids) for ids in tokenizer.encode_batch(texts)]
    return np.fromiter(itertools.chain.from_iterable(documents), np.int32), list(map(len, documents))


def _train_sentencepiece(config: PreprocessConfig, folder: Path) -> Path:
    """BPE that changes no text, and falls back to bytes."""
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
