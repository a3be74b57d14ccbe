"""Reads the model tensors of a Megatron-LM torch_dist folder. torch's own reader would run any code in its pickle."""

import contextlib
import io
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from mpt.errors import UsageError, require

METADATA_FILE = ".metadata"
COMMON_FILE = "common.pt"
COMMON_KEY = "common_state/shard_0_1"
"""megatron-core 0.19 keeps the arguments under this key among the tensors, and no longer in `COMMON_FILE`."""
MAX_COMMON_MIB = 256
TRACKER_FILE = "latest_checkpointed_iteration.txt"
# Leaves out optimizer state. Some savers keep the halves of a gated MLP apart, as _w and _v.
MODEL_KEY = re.compile(r"(?:module\.|model\.)*((?:embedding|decoder|output_layer|mtp)\..*?)(_w|_v)?")
STACKED_KEY = re.compile(r"decoder\.layers\.(?=\D)")
RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo", "_StoragePrefix"),
    "torch.distributed.checkpoint.planner": (
        *("SavePlan", "WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData"),
    ),
    "torch.serialization": ("_get_layout",),
    "megatron.core.dist_checkpointing.strategies.torch": ("MCoreMetadata", "MCoreSavePlan"),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
    "builtins": ("getattr",),  # Some releases of Python 3.11 pickle an enum's members with it.
}


class _Record:
    """Takes the place of each listed class and function. It keeps named fields, and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setitem__(self, *_: Any) -> None:
        pass

    def extend(self, _: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in RECORDS.get(module, ()):
            return _Record
        raise pickle.UnpicklingError(f"it names {f'{module}.{name}'!r}, and mpt runs no pickled code")


class _ArgumentsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Record

    def persistent_load(self, _: Any) -> None:
        """Tensors are not needed."""


def _parse_arguments(file: BinaryIO) -> dict[str, Any]:
    """From the state that `torch.save` wrote to `file`, alone or in a list. Empty if it has none."""
    with zipfile.ZipFile(file) as archive:
        entry = next(each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
        if entry.file_size > MAX_COMMON_MIB << 20:
            raise ValueError(f"its arguments unpack to over the limit of {MAX_COMMON_MIB} MiB")
        with archive.open(entry) as pickled:
            content = pickled.read(entry.file_size)
    state = _ArgumentsUnpickler(io.BytesIO(content)).load()
    if isinstance(state, list):
        (state,) = state
    arguments = state.get("args") if isinstance(state, dict) else None
    if isinstance(arguments, _Record):
        return vars(arguments)
    return arguments if isinstance(arguments, dict) else {}


@dataclass(frozen=True)
class _Chunk:
    file: Path
    start: int
    length: int
    offset: tuple[int, ...]
    size: tuple[int, ...]
    layer: int
    """Which of the layers that the chunk stacks."""


def find_torch_dist(folder: Path) -> Path | None:
    """`folder` itself or, if it is Megatron-LM's save directory, its newest iteration."""
    if (folder / TRACKER_FILE).is_file():
        latest = (folder / TRACKER_FILE).read_bytes().strip()
        folder /= f"iter_{int(latest):07}" if latest.isdigit() else "release"
        require((folder / METADATA_FILE).is_file(), f"{folder} has no {METADATA_FILE}; mpt reads only torch_dist.")
    return folder if (folder / METADATA_FILE).is_file() else None


class TorchDistFiles:
    """Like `TensorFiles`, with each layer's tensors under names of their own."""

    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        self.path = folder.resolve()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._chunks: dict[str, list[_Chunk]] = {}
        self._stored_shapes: dict[str, tuple[int, ...]] = {}
        self.arguments: dict[str, Any] = {}
        """Megatron-LM's, if it saved any."""
        with _reading(folder / METADATA_FILE), (folder / METADATA_FILE).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
            places = {(key.fqn, getattr(key, "offset", None)): place for key, place in metadata.storage_data.items()}
            for key, entry in metadata.state_dict_metadata.items():
                if hasattr(entry, "chunks") and (match := MODEL_KEY.fullmatch(key)):
                    for chunk in entry.chunks:
                        self._add(rename(match[1]), match[2], entry.size, chunk, places[key, chunk.offsets])
            if place := places.get((COMMON_KEY, None)):
                self.arguments = _parse_arguments(_read_bytes(self._file(place), place.offset, place.length))
        # megatron-core also prefers this file where there are both.
        if (folder / COMMON_FILE).is_file():
            with _reading(folder / COMMON_FILE), (folder / COMMON_FILE).open("rb") as file:
                self.arguments = _parse_arguments(file)
        self.shapes.update(self._stored_shapes)

    def open(self, name: str) -> Tensor:
        whole, filled = None, 0
        for chunk in self._chunks[name]:
            with _reading(chunk.file):
                stored = _read_bytes(chunk.file, chunk.start, chunk.length)
                content = torch.load(stored, "cpu", weights_only=True).detach()
                content = content.reshape(-1, *chunk.size)[chunk.layer]
                whole = content.new_zeros(self._stored_shapes[name]) if whole is None else whole
                whole[tuple(slice(at, at + size) for at, size in zip(chunk.offset, chunk.size, strict=True))] = content
                filled += content.numel()
        assert whole is not None
        require(filled == whole.numel(), f"{self.path} holds only a part of {name}.")
        return whole

    def _file(self, place: Any) -> Path:
        file = (self.path / place.relative_path).resolve()
        if not file.is_relative_to(self.path):
            raise ValueError(f"it points to {place.relative_path!r}, which is outside the folder")
        if not file.is_file() or place.offset + place.length > file.stat().st_size:
            raise ValueError(f"{place.relative_path!r} is missing or cut short")
        return file

    def _add(self, name: str, half: str | None, shape: tuple[int, ...], chunk: Any, place: Any) -> None:
        file = self._file(place)
        offset, size, layers = chunk.offsets, chunk.sizes, {name: 0}
        if STACKED_KEY.match(name):
            layers = {STACKED_KEY.sub(rf"\g<0>{offset[0] + n}.", name): n for n in range(min(size[0], place.length))}
            shape, offset, size = shape[1:], offset[1:], size[1:]
        if half:
            shape, offset = (2 * shape[0], *shape[1:]), (offset[0] + shape[0] * (half == "_v"), *offset[1:])
        for own, layer in layers.items():
            self._stored_shapes[own] = shape
            self._chunks.setdefault(own, []).append(_Chunk(file, place.offset, place.length, offset, size, layer))


def _read_bytes(path: Path, start: int, length: int) -> io.BytesIO:
    with path.open("rb") as file:
        file.seek(start)
        return io.BytesIO(file.read(length))


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged pickle can raise anything.
        # torch's message for a refused pickle advises turning the check off.
        cause = "it holds more than tensors, and mpt runs no pickled code" if "weights_only" in str(error) else error
        raise UsageError(f"{file} cannot be read: {cause}.") from None
