"""Reads the model tensors of a Megatron-LM torch_dist folder. torch's own reader would run any code in its pickle."""

import contextlib
import io
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpt.errors import UsageError, require

METADATA_FILE = ".metadata"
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
# With these arguments of Megatron-LM's, tensors of the usual shapes mean something that no family here expresses.
OTHER_MEANINGS = (
    *("apply_layernorm_1p", "layernorm_zero_centered_gamma", "rotary_interleaved"),
    *("apply_residual_connection_post_layernorm", "squared_relu"),
)


class _Record:
    """Takes the place of each listed class and function. It keeps named fields, and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setitem__(self, *_: Any) -> None:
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


def _check_arguments(path: Path) -> None:
    with _reading(path), zipfile.ZipFile(path) as archive:
        content = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        state = _ArgumentsUnpickler(io.BytesIO(content)).load()
    arguments = state.get("args") if isinstance(state, dict) else None
    flags = [f"--{name.replace('_', '-')}" for name in OTHER_MEANINGS if getattr(arguments, name, False)]
    flags += ["--rotary-percent"] * (getattr(arguments, "rotary_percent", 1) != 1)
    require(not flags, f"{path.parent} was trained with {' and '.join(flags)}, which mpt's models cannot express.")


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
        if (folder / "common.pt").is_file():
            _check_arguments(folder / "common.pt")
        with _reading(folder / METADATA_FILE), (folder / METADATA_FILE).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
            places = {(key.fqn, getattr(key, "offset", None)): place for key, place in metadata.storage_data.items()}
            for key, entry in metadata.state_dict_metadata.items():
                if hasattr(entry, "chunks") and (match := MODEL_KEY.fullmatch(key)):
                    for chunk in entry.chunks:
                        self._add(rename(match[1]), match[2], entry.size, chunk, places[key, chunk.offsets])
        self.shapes.update(self._stored_shapes)

    def open(self, name: str) -> Tensor:
        whole, filled = None, 0
        for chunk in self._chunks[name]:
            with _reading(chunk.file), chunk.file.open("rb") as file:
                file.seek(chunk.start)
                content = torch.load(io.BytesIO(file.read(chunk.length)), "cpu", weights_only=True).detach()
                content = content.reshape(-1, *chunk.size)[chunk.layer]
                whole = content.new_zeros(self._stored_shapes[name]) if whole is None else whole
                whole[tuple(slice(at, at + size) for at, size in zip(chunk.offset, chunk.size, strict=True))] = content
                filled += content.numel()
        assert whole is not None
        require(filled == whole.numel(), f"{self.path} holds only a part of {name}.")
        return whole

    def _add(self, name: str, half: str | None, shape: tuple[int, ...], chunk: Any, place: Any) -> None:
        file = (self.path / place.relative_path).resolve()
        if not file.is_relative_to(self.path):
            raise ValueError(f"it points to {place.relative_path!r}, which is outside the folder")
        if not file.is_file() or place.offset + place.length > file.stat().st_size:
            raise ValueError(f"{place.relative_path!r} is missing or cut short")
        offset, size, layers = chunk.offsets, chunk.sizes, {name: 0}
        if STACKED_KEY.match(name):
            layers = {STACKED_KEY.sub(rf"\g<0>{offset[0] + n}.", name): n for n in range(min(size[0], place.length))}
            shape, offset, size = shape[1:], offset[1:], size[1:]
        if half:
            shape, offset = (2 * shape[0], *shape[1:]), (offset[0] + shape[0] * (half == "_v"), *offset[1:])
        for own, layer in layers.items():
            self._stored_shapes[own] = shape
            self._chunks.setdefault(own, []).append(_Chunk(file, place.offset, place.length, offset, size, layer))


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged pickle can raise anything.
        # torch's message for a refused pickle advises turning the check off.
        cause = "it holds more than tensors, and mpt runs no pickled code" if "weights_only" in str(error) else error
        raise UsageError(f"{file} cannot be read: {cause}.") from None
