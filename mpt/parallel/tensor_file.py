"""Reads single tensors out of a safetensors file, whose header is parsed only once.

A mixture of experts has thousands of tensors in a file, so parsing the header for each read would be quadratic.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from mpt.errors import UsageError

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_MAPPED_TYPES = FLOAT_TYPES | {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16}


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        # The library checks the header, so the entries below can be trusted.
        self.metadata: dict[str, str] = self._open_with_library().metadata() or {}
        self._version = self._present_version()
        with path.open("rb") as file:
            self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_start = file.tell()
        self._entries.pop("__metadata__", None)
        self.shapes = {key: tuple(entry["shape"]) for key, entry in sorted(self._entries.items())}

    def is_float(self, key: str) -> bool:
        """Whether the tensor is stored as floats of 16 bits or more."""
        return self._entries[key]["dtype"] in FLOAT_TYPES

    def open(self, key: str) -> Any:
        """Returns an object that reads a part of the tensor when it is sliced.

        Each call makes a mapping of its own, so that the file's pages do not stay in this process.
        """
        entry = self._entries[key]
        dtype = _MAPPED_TYPES.get(entry["dtype"])
        start, stop = (self._data_start + offset for offset in entry["data_offsets"])
        is_mappable = dtype is not None and start < stop and start % dtype.itemsize == 0
        if not is_mappable or self._present_version() != self._version:
            return self._open_with_library().get_slice(key)
        try:
            raw = np.memmap(self.path, np.uint8, "c", start, stop - start)
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from None
        return torch.from_numpy(raw).view(_MAPPED_TYPES[entry["dtype"]]).view(self.shapes[key])

    def _present_version(self) -> tuple[int, int, int]:
        """This changes if the file is written again, which may move its tensors."""
        try:
            status = self.path.stat()
        except OSError as error:
            raise self._unreadable(error) from None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _open_with_library(self) -> Any:
        try:
            return safe_open(self.path, "pt")
        except (SafetensorError, OSError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> UsageError:
        return UsageError(f"{self.path} cannot be read: {error}")
