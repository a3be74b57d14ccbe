"""Reads and writes a tokenizer's files. Importing transformers takes seconds, so it waits until needed."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpt.errors import UsageError


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    with loading("a tokenizer", path):
        hf = _load_hf(os.path.expanduser(path))
        # For a folder with only a config.json, transformers makes up a tokenizer with no words.
        if len(hf) <= len(hf.all_special_ids) + 1:
            raise ValueError("it has no tokenizer files")
    return hf


def save_tokenizer(hf: Any, folder: str | os.PathLike[str]) -> None:
    hf.save_pretrained(folder)


@contextlib.contextmanager
def loading(what: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Keeps transformers quiet while it loads from `path`, and reports a failure as the user's to mend."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load {what} from {os.fspath(path)}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _load_hf(path: str) -> Any:
    import transformers

    if Path(path).is_file():
        return _load_sentencepiece(path)
    files = {file.name for file in Path(path).glob("*")}
    if {"vocab.json", "merges.txt"} <= files and not files & {"config.json", "tokenizer_config.json"}:
        return transformers.GPT2Tokenizer.from_pretrained(path)
    return transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)


def _load_sentencepiece(path: str) -> Any:
    import sentencepiece
    from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

    try:
        model = sentencepiece.SentencePieceProcessor(model_file=path)
    except RuntimeError:
        raise ValueError("it is not a sentencepiece model. For other tokenizers, name the folder.") from None
    ids = {"unk": model.unk_id(), "bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id()}
    special = {f"{name}_token": model.id_to_piece(token) for name, token in ids.items() if token >= 0}
    return SentencePieceBackend(vocab_file=path, special_tokens_pattern="none", **special)
