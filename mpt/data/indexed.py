"""megatron-core's `.bin`/`.idx` files, and the folder in which `mpt preprocess` keeps them with their tokenizer."""

import contextlib
import io
import os
import struct
import warnings
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mpt.errors import UsageError, require

PREFIX_NAME = "tokens"
TOKENIZER_FOLDER = "tokenizer"
_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_TYPE_CODES: dict[Any, int] = {np.uint16: 8, np.int32: 4}


def write_indexed(prefix: Path, batches: Iterable[tuple[np.ndarray, list[int]]], vocab_size: int) -> tuple[int, int]:
    """Writes batches of (tokens, document lengths), and returns the counts of documents and of tokens.

    megatron-core's own writer keeps three Python integers for each document, and needs torch.
    """
    dtype = np.uint16 if vocab_size <= 1 << 16 else np.int32
    lengths = array("i")
    with open(f"{prefix}.bin", "wb") as data, open(f"{prefix}.idx", "wb") as index:
        for tokens, sizes in batches:
            data.write(tokens.astype(dtype).data)
            lengths.extend(sizes)
        count = len(lengths)
        token_offsets = np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))
        byte_offsets = token_offsets[:-1] * dtype().itemsize
        # Megatron's documents are runs of sequences. Here each is one sequence.
        document_starts = np.arange(count + 1, dtype=np.int64)
        index.write(_MAGIC + struct.pack("<QBQQ", _VERSION, _TYPE_CODES[dtype], count, len(document_starts)))
        index.write(lengths)
        index.write(byte_offsets.data)
        index.write(document_starts.data)
        for file in (data, index):
            file.flush()
            os.fsync(file.fileno())
    return count, int(token_offsets[-1])


def find_prefix(name: str) -> str:
    """`name` may be the prefix itself, either of its two files, or a folder from `mpt preprocess`."""
    path = os.path.expanduser(name)
    prefix = path.removesuffix(".bin").removesuffix(".idx")
    # Megatron-LM keeps its index cache in a folder that has the prefix's name.
    if os.path.isdir(path) and not os.path.isfile(f"{prefix}.idx"):
        prefix = os.path.join(path, PREFIX_NAME)
    for file in (f"{prefix}.idx", f"{prefix}.bin"):
        require(os.path.isfile(file), f"{file} is missing. Pretraining reads what mpt preprocess makes of text.")
    return prefix


def stored_tokenizer(name: str) -> str | None:
    prefix = Path(find_prefix(name))
    folder = prefix.with_name(TOKENIZER_FOLDER)
    return str(folder) if prefix.name == PREFIX_NAME and folder.is_dir() else None


def open_indexed(prefix: str) -> Any:
    """An `IndexedDataset`. All that it returns is a view of a mapping that closes with it: copy what must last."""
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            from megatron.core.datasets.indexed_dataset import IndexedDataset
    except ImportError as error:
        raise UsageError(f"Pretraining needs megatron-core, which runs on Linux: {error}") from None
    try:
        dataset = IndexedDataset(prefix)
    except (AssertionError, ValueError, OSError, struct.error) as error:
        raise UsageError(f"{prefix}.idx and .bin are not an indexed dataset ({error}).") from None
    size = int(dataset.sequence_lengths.sum(dtype=np.int64)) * dataset.index.dtype_size
    found = os.path.getsize(f"{prefix}.bin")
    require(found == size, f"{prefix}.bin has {found} bytes, but its index describes {size}. Copy or make both again.")
    return dataset
