"""The weight files of a Hugging Face folder or hub repository, and slices of the tensors in them."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpt.data.hub_files import fetch, read_json
from mpt.errors import UsageError, require
from mpt.models.families.family import Shapes, Stored
from mpt.parallel.shards import Shard
from mpt.parallel.weights import open_safetensors

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
BLOCK_ELEMENTS = 1 << 24


class TensorFiles:
    """The tensors of the first of `filenames` that exists, alone or as an index of several files."""

    def __init__(self, path: str, filenames: tuple[str, ...], rename: Callable[[str], str]) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str] | Tensor] = {}
        self.non_floats: set[str] = set()
        """The tensors that cannot be weights, such as quantized ones."""
        for file in _find_files(path, filenames):
            if file.suffix == ".safetensors":
                opened = open_safetensors(file)
                for key in opened.keys():  # noqa: SIM118
                    lazy = opened.get_slice(key)
                    name = rename(key)
                    self._places[name], self.shapes[name] = (file, key), tuple(lazy.get_shape())
                    if lazy.get_dtype() not in FLOAT_TYPES:
                        self.non_floats.add(name)
            else:
                for key, tensor in _load_pickled(file).items():
                    name = rename(key)
                    self._places[name], self.shapes[name] = tensor, tuple(tensor.shape)
                    if tensor.dtype not in FLOAT_TYPES.values():
                        self.non_floats.add(name)

    def open(self, name: str) -> Any:
        """A lazy slice. A safetensors file is mapped for one read, so that its pages do not stay in this process."""
        place = self._places[name]
        return place if isinstance(place, Tensor) else open_safetensors(place[0]).get_slice(place[1])

    def require_floats(self, ignored: tuple[str, ...] = ()) -> None:
        """Checks each tensor whose name has no `ignored` ending."""
        for name in sorted(self.non_floats):
            require(name.endswith(ignored), f"{self.path}: {name} is not stored as floats of 16 bits or more.")

    def rows(self, name: str) -> int:
        """The number of rows of a matrix; 0 if it is not there."""
        shape = self.shapes.get(name, (0, 1))
        require(len(shape) == 2 and shape[1], f"{self.path}: {name} has shape {list(shape)}, but must be a matrix.")
        return shape[0]

    def blocks(self, name: str) -> Iterator[Tensor]:
        """A tensor's rows, a few at a time."""
        rows, *others = self.shapes[name]
        step = max(1, BLOCK_ELEMENTS // max(1, math.prod(others)))
        for start in range(0, rows, step):
            yield self.open(name)[start : start + step]

    def are_equal(self, first: str, second: str) -> bool:
        if self.shapes[first] != self.shapes[second] or self.non_floats & {first, second}:
            return False
        return all(map(torch.equal, self.blocks(first), self.blocks(second)))


class StoredReader:
    """Fills shards from `stored`, whose names and shapes it checks. A tensor that is not among them is zero."""

    def __init__(self, files: TensorFiles, stored: Iterable[Stored], shapes: Shapes, ignored: tuple[str, ...]) -> None:
        """Tensors in the files that are not `stored` are refused, unless their names have an `ignored` ending."""
        self.files, self.shapes = files, shapes
        self.owners: Mapping[str, Stored] = {member: tensor for tensor in stored for member in tensor.members}
        for tensor in self.owners.values():
            require(tensor.name in files.shapes, f"{files.path} lacks the tensor {tensor.name}.")
            wanted, found = list(tensor.shape(shapes)), list(files.shapes[tensor.name])
            require(found == wanted, f"{files.path}: {tensor.name} has shape {found}, but the config needs {wanted}.")
        unread = files.shapes.keys() - {tensor.name for tensor in self.owners.values()}
        unknown = sorted(name for name in unread if not name.endswith(ignored))
        require(not unknown, f"{files.path} has tensors that its config does not explain: {', '.join(unknown[:5])}.")

    def fill(self, shard: Shard) -> None:
        if tensor := self.owners.get(shard.name):
            shard.data.copy_(tensor.read(self.files.open(tensor.name), shard.name, shard.index, self.shapes))
        else:
            shard.data.zero_()


def _find_files(path: str, filenames: tuple[str, ...]) -> list[Path]:
    for filename in filenames:
        if single := fetch(path, filename, required=False):
            return [single]
        if index := read_json(path, f"{filename}.index.json", required=False):
            places = index.get("weight_map")
            is_local = isinstance(places, dict) and places and all(map(_is_file_name, places.values()))
            require(is_local, f"The weight_map of {path}/{filename}.index.json must name files beside it.")
            return [fetch(path, name) or Path() for name in sorted(set(index["weight_map"].values()))]
    raise UsageError(f"{path} has no {' and no '.join(filenames)}.")


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name


def _load_pickled(file: Path) -> dict[str, Tensor]:
    try:
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception:  # A damaged pickle can raise any type.
        content = None
    is_plain = isinstance(content, dict) and all(
        isinstance(key, str) and isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta
        for key, tensor in content.items()
    )
    require(is_plain, f"{file} is damaged, or holds more than named tensors. mpt runs no pickled code.")
    return {key: tensor.detach() for key, tensor in content.items()}
