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
from mpt.models.files import Tensors

METADATA_FILE = ".metadata"
COMMON_FILE = "common.pt"
COMMON_KEY = "common_state/shard_0_1"
"""megatron-core 0.19 keeps the arguments under this key among the tensors, and no longer in `COMMON_FILE`."""
MAX_COMMON_MIB = 256
TRACKER_FILE = "latest_checkpointed_iteration.txt"
# The optimizer's state does not match this. Some savers keep the halves of a gated MLP apart, as _w and _v.
MODEL_KEY = re.compile(r"(?:module\.|model\.)*(?P<name>(?:embedding|decoder|output_layer|mtp)\..*?)(?P<half>_w|_v)?")
# A key without a layer's number holds that tensor of all layers, stacked along a first dimension.
# Experts are stacked in the same way, along the next one.
STACKED_KEYS = (re.compile(r"^decoder\.layers\.(?=\D)"), re.compile(r"\.mlp\.experts\.experts\.(?=\D)"))
# The metadata's pickle may name only these classes and functions, by module. None of them is imported or called.
ALLOWED_GLOBALS = {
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
    """Stands in for a class or function that a pickle names. It keeps the object's attributes, and runs no code."""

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
        if is_dtype or name in ALLOWED_GLOBALS.get(module, ()):
            return _Record
        raise pickle.UnpicklingError(f"it names {f'{module}.{name}'!r}, and mpt runs no pickled code")


class _ArgumentsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Record

    def persistent_load(self, _: Any) -> None:
        """Tensors are not needed."""


def _parse_arguments(file: BinaryIO) -> dict[str, Any]:
    """Returns Megatron-LM's arguments, if any, from a state that `torch.save` wrote alone or in a list."""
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
class _ByteRange:
    """The part of a file that holds one object, in the format of `torch.save`."""

    file: Path
    start: int
    length: int

    def read(self) -> io.BytesIO:
        with self.file.open("rb") as file:
            file.seek(self.start)
            return io.BytesIO(file.read(self.length))


@dataclass(frozen=True)
class _StoredShard:
    """The rectangle of a tensor that one of Megatron's ranks saved."""

    stored: _ByteRange
    offset: tuple[int, ...]
    size: tuple[int, ...]
    place_in_stack: int
    """Which of the stored rectangles it is, if those of several layers or experts were saved as one tensor."""

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.size, strict=True))

    def read(self) -> Tensor:
        stack = torch.load(self.stored.read(), "cpu", weights_only=True).detach()
        return stack.reshape(-1, *self.size)[self.place_in_stack]


def find_torch_dist(folder: Path) -> Path | None:
    """`folder` itself or, if it is Megatron-LM's save directory, its newest iteration."""
    if (folder / TRACKER_FILE).is_file():
        latest = (folder / TRACKER_FILE).read_bytes().strip()
        folder /= f"iter_{int(latest):07}" if latest.isdigit() else "release"
        require((folder / METADATA_FILE).is_file(), f"{folder} has no {METADATA_FILE}; mpt reads only torch_dist.")
    return folder if (folder / METADATA_FILE).is_file() else None


class TorchDistFiles(Tensors):
    """Stacked layers and experts are taken apart, so each has tensors under its own names."""

    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        self.folder = folder.resolve()
        super().__init__(str(self.folder))
        self._rename = rename
        self.arguments: dict[str, Any] = {}
        """The arguments that Megatron-LM was run with, if it saved them."""
        self._shards: dict[str, list[_StoredShard]] = {}
        self._stored_shapes: dict[str, tuple[int, ...]] = {}
        with _reading(folder / METADATA_FILE), (folder / METADATA_FILE).open("rb") as file:
            self._read_metadata(_MetadataUnpickler(file).load())
        # megatron-core also prefers this file where there are both.
        if (folder / COMMON_FILE).is_file():
            with _reading(folder / COMMON_FILE), (folder / COMMON_FILE).open("rb") as file:
                self.arguments = _parse_arguments(file)
        # This is a copy, because the caller cuts the vocabulary's padding off these shapes.
        self.shapes = dict(self._stored_shapes)

    def open(self, name: str) -> Tensor:
        """Assembles the whole tensor from its shards."""
        whole = None
        filled = 0
        for shard in self._shards[name]:
            with _reading(shard.stored.file):
                values = shard.read()
                if whole is None:
                    whole = values.new_zeros(self._stored_shapes[name])
                whole[shard.index] = values
                filled += values.numel()
        assert whole is not None
        require(filled == whole.numel(), f"{self.path} holds only a part of {name}.")
        return whole

    def _read_metadata(self, metadata: Any) -> None:
        """`metadata` has the attributes of torch's `Metadata`, whose word for a shard is chunk."""
        storage = {(index.fqn, getattr(index, "offset", None)): info for index, info in metadata.storage_data.items()}
        for key, tensor in metadata.state_dict_metadata.items():
            is_tensor = hasattr(tensor, "chunks")
            match = MODEL_KEY.fullmatch(key) if is_tensor else None
            if match:
                for chunk in tensor.chunks:
                    stored = self._locate(storage[key, chunk.offsets])
                    self._add_chunk(match, tensor.size, chunk, stored)
        if common_state := storage.get((COMMON_KEY, None)):
            self.arguments = _parse_arguments(self._locate(common_state).read())

    def _locate(self, info: Any) -> _ByteRange:
        """`info` has the attributes of torch's `_StorageInfo`."""
        file = (self.folder / info.relative_path).resolve()
        if not file.is_relative_to(self.folder):
            raise ValueError(f"it points to {info.relative_path!r}, which is outside the folder")
        if not file.is_file() or info.offset + info.length > file.stat().st_size:
            raise ValueError(f"{info.relative_path!r} is missing or cut short")
        return _ByteRange(file, info.offset, info.length)

    def _add_chunk(self, key: re.Match[str], shape: tuple[int, ...], chunk: Any, stored: _ByteRange) -> None:
        offset = chunk.offsets
        size = chunk.sizes
        half = key["half"]
        names = [key["name"]]
        for stack in (pattern for pattern in STACKED_KEYS if pattern.search(key["name"])):
            # A tensor takes at least one byte, which bounds the count that damaged metadata can claim.
            count = min(size[0], stored.length // max(1, len(names)))
            names = [stack.sub(rf"\g<0>{offset[0] + place}.", name) for name in names for place in range(count)]
            shape = shape[1:]
            offset = offset[1:]
            size = size[1:]
        # The two halves of a gated MLP are joined, with the rows of _v after those of _w.
        if half == "_v":
            offset = (offset[0] + shape[0], *offset[1:])
        if half:
            shape = (2 * shape[0], *shape[1:])
        for place_in_stack, name in enumerate(map(self._rename, names)):
            self._stored_shapes[name] = shape
            self._shards.setdefault(name, []).append(_StoredShard(stored, offset, size, place_in_stack))


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged pickle can raise anything.
        # torch's message for a refused pickle advises turning the check off.
        cause = "it holds more than tensors, and mpt runs no pickled code" if "weights_only" in str(error) else error
        raise UsageError(f"{file} cannot be read: {cause}.") from None
