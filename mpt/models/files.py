"""The weight files of a Hugging Face folder or hub repository, and slices of the tensors in them."""

import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from mpt.data.hub_files import fetch, read_json
from mpt.errors import UsageError, require
from mpt.models.families.stored import Shapes, Stored
from mpt.parallel.shards import Shard
from mpt.parallel.tensor_file import FLOAT_TYPES, TensorFile

BLOCK_ELEMENTS = 1 << 24


class Tensors(ABC):
    """Named tensors that are read a slice at a time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.non_floats: set[str] = set()
        """The tensors that cannot be weights, such as quantized ones."""

    @abstractmethod
    def open(self, name: str) -> Any:
        """Returns an object that reads a part of the tensor when it is sliced."""

    def is_quantized(self, name: str) -> bool:
        """Whether the values that `open` gives are computed from others."""
        return False

    def dtype(self, name: str) -> torch.dtype:
        return self.open(name)[:1].dtype

    def require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        require(name in self.shapes, f"{self.path} lacks the tensor {name}.")
        found = list(self.shapes[name])
        require(found == list(shape), f"{self.path}: {name} has shape {found}, but the config needs {list(shape)}.")

    def require_floats(self, ignored: tuple[str, ...] = ()) -> None:
        """Refuses tensors that cannot be weights, unless their names have an `ignored` ending."""
        for name in sorted(self.non_floats):
            require(name.endswith(ignored), f"{self.path}: {name} is not stored as floats of 16 bits or more.")

    def rows(self, name: str) -> int:
        """The number of rows of a matrix, or 0 if it is not there."""
        shape = self.shapes.get(name, (0, 1))
        require(len(shape) == 2 and shape[1], f"{self.path}: {name} has shape {list(shape)}, but must be a matrix.")
        return shape[0]

    def blocks(self, name: str) -> Iterator[Tensor]:
        """Reads a tensor in runs of rows, so that little of it is in memory at a time."""
        rows, *row_shape = self.shapes[name]
        row_elements = max(1, math.prod(row_shape))
        block_rows = max(1, BLOCK_ELEMENTS // row_elements)
        for start in range(0, rows, block_rows):
            yield self.open(name)[start : start + block_rows]

    def are_equal(self, first: str, second: str) -> bool:
        if self.shapes[first] != self.shapes[second] or self.non_floats & {first, second}:
            return False
        return all(map(torch.equal, self.blocks(first), self.blocks(second)))


class TensorFiles(Tensors):
    """The tensors of the first of `filenames` that exists, as one file or as an index of several.

    `rename` turns a tensor's key in a file into its name here.
    """

    def __init__(self, path: str, filenames: tuple[str, ...], rename: Callable[[str], str]) -> None:
        super().__init__(path)
        self._sources: dict[str, tuple[TensorFile, str] | Tensor] = {}
        """Each tensor's safetensors file and key. A pickled file is loaded at once, so there it is the tensor."""
        for file in _find_files(path, filenames):
            if file.suffix == ".safetensors":
                self._add_safetensors(file, rename)
            else:
                self._add_pickled(file, rename)

    def _add_safetensors(self, file: Path, rename: Callable[[str], str]) -> None:
        opened = TensorFile(file)
        for key, shape in opened.shapes.items():
            name = rename(key)
            self._sources[name] = (opened, key)
            self.shapes[name] = shape
            if not opened.is_float(key):
                self.non_floats.add(name)

    def _add_pickled(self, file: Path, rename: Callable[[str], str]) -> None:
        for key, tensor in _load_pickled(file).items():
            name = rename(key)
            self._sources[name] = tensor
            self.shapes[name] = tuple(tensor.shape)
            if tensor.dtype not in FLOAT_TYPES.values():
                self.non_floats.add(name)

    def open(self, name: str) -> Any:
        source = self._sources[name]
        if isinstance(source, Tensor):
            return source
        file, key = source
        return file.open(key)


class StoredReader:
    """A weight source that reads mpt's whole tensors out of the `stored` ones. It fills any others with zeros."""

    def __init__(self, files: Tensors, stored: Iterable[Stored], shapes: Shapes, ignored: tuple[str, ...]) -> None:
        """Tensors in the files that are not `stored` are refused, unless their names have an `ignored` ending."""
        self.files = files
        self.shapes = shapes
        stored = list(stored)
        self.owners: Mapping[str, Stored] = {member: tensor for tensor in stored for member in tensor.members}
        """For each whole tensor, the stored tensor that holds it."""
        for tensor in stored:
            files.require_shape(tensor.name, tensor.shape(shapes))
        unread = files.shapes.keys() - {tensor.name for tensor in stored}
        unknown = sorted(name for name in unread if not name.endswith(ignored))
        require(not unknown, f"{files.path} has tensors that its config does not explain: {', '.join(unknown[:5])}.")

    def fill(self, shard: Shard) -> None:
        if tensor := self.owners.get(shard.name):
            shard.data.copy_(tensor.read(self.files.open(tensor.name), shard.name, shard.index, self.shapes))
        else:
            shard.data.zero_()


def _find_files(path: str, filenames: tuple[str, ...]) -> list[Path]:
    for filename in filenames:
        if single_file := fetch(path, filename, required=False):
            return [single_file]
        if index := read_json(path, f"{filename}.index.json", required=False):
            weight_map: Any = index.get("weight_map")
            is_local = isinstance(weight_map, dict) and weight_map and all(map(_is_file_name, weight_map.values()))
            require(is_local, f"The weight_map of {path}/{filename}.index.json must name files beside it.")
            return [cast(Path, fetch(path, name)) for name in sorted(set(weight_map.values()))]
    raise UsageError(f"{path} has no {' and no '.join(filenames)}.")


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name


def _is_named_tensor(key: object, value: object) -> bool:
    """Sparse tensors and those on the meta device do not count."""
    return isinstance(key, str) and isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def _load_pickled(file: Path) -> dict[str, Tensor]:
    try:
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception:  # A damaged pickle can raise any type.
        content = None
    is_plain = isinstance(content, dict) and all(_is_named_tensor(key, value) for key, value in content.items())
    require(is_plain, f"{file} is damaged, or holds more than named tensors. mpt runs no pickled code.")
    return {key: tensor.detach() for key, tensor in content.items()}
