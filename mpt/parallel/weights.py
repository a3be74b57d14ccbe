"""Fills sharded tensors and stores them, in a form that does not depend on the layout."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from mpt.errors import UsageError, require
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Shard, bounds_at, model_parts, overlap, relative
from mpt.parallel.tensor_file import TensorFile
from mpt.seeds import derive_seed


class WeightSource(Protocol):
    def fill(self, shard: Shard) -> None:
        """Writes the shard's rectangle of the whole tensor into `shard.data`."""


def fill_weights(model: nn.Module, layout: Layout, source: WeightSource, skip: Set[Tensor] = frozenset()) -> None:
    # A meta tensor has no values, and a plan builds models with tens of thousands of experts' tensors.
    if all(parameter.is_meta for parameter in model.parameters()):
        return
    for part in model_parts(model, layout.tp):
        if part.parameter not in skip:
            for shard in part.shards(part.parameter.data.view(-1)):
                source.fill(shard)


def read_whole(source: WeightSource, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    shard = Shard(name, shape, (0,) * len(shape), torch.empty(shape, dtype=dtype))
    source.fill(shard)
    return shard.data


def unique_weights(model: nn.Module, layout: Layout, tied: nn.Parameter | None) -> Iterator[Shard]:
    """This rank's share of the weights. The shares of all ranks together hold each element once."""
    for part in model_parts(model, layout.tp):
        if part.is_original(layout, tied) and part.reduction_axis(layout).is_first:
            yield from part.shards(part.parameter.data.view(-1))


class RandomWeights:
    """Normal matrices, unit norms, zero biases and adapters that add nothing yet.

    A tensor's values depend only on the seed, its name and the type of `device`, which by default is the shard's.
    """

    def __init__(self, seed: int = 0, std: float = 0.02, device: torch.device | None = None) -> None:
        self.seed = seed
        self.std = std
        self.device = device

    def fill(self, shard: Shard) -> None:
        device = self.device or shard.data.device
        if shard.name.endswith(("bias", "lora_B", "centered_weight")):
            shard.data.zero_()
        elif shard.name.endswith("A_log"):
            # A delta net's heads start with decay rates from 0.01 to 16, so that some remember and some forget.
            shard.data.copy_(torch.linspace(math.log(0.01), math.log(16), shard.shape[0])[shard.index])
        elif len(shard.shape) == 1:
            shard.data.fill_(1)
        elif device.type != "meta":
            # For lora_A, the variance of torch's default for a linear layer.
            std = (3 * shard.shape[1]) ** -0.5 if shard.name.endswith("lora_A") else self.std
            generator = torch.Generator(device).manual_seed(derive_seed(self.seed, shard.name))
            whole = torch.empty(shard.shape, device=device).normal_(std=std, generator=generator)
            shard.data.copy_(whole[shard.index])


class PatchedWeights:
    """Reads from `base`, except for the tensors whose names end in a key of `patches`."""

    def __init__(self, base: WeightSource, patches: Mapping[str, WeightSource]) -> None:
        self.base = base
        self.patches = patches

    def fill(self, shard: Shard) -> None:
        matching = (source for ending, source in self.patches.items() if shard.name.endswith(ending))
        source = next(matching, self.base)
        source.fill(shard)


def write_safetensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise UsageError(f"{path} cannot be written: {error}") from None
    # The library makes a file that only its owner can read, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)


def save_shards(shards: Iterable[Shard], path: Path) -> None:
    """One safetensors file, whose metadata says where each rectangle belongs."""
    keyed = {_key(shard.name, shard.offset): shard for shard in shards}
    places = {key: (shard.name, shard.shape, shard.offset) for key, shard in keyed.items()}
    tensors = {key: shard.data.contiguous() for key, shard in keyed.items()}
    write_safetensors(tensors, path, {"shards": json.dumps(places)})


def _key(name: str, offset: Iterable[int]) -> str:
    return f"{name}@{','.join(map(str, offset))}"


class Pieces(NamedTuple):
    """Where the rectangles of a whole tensor are stored. A large job has hundreds for each tensor."""

    shape: tuple[int, ...]
    table: np.ndarray
    """A row for each: the number of its file, its offset and its size."""


ShardIndex = dict[str, Pieces]
"""By the name of the whole tensor."""


def read_index(file: TensorFile, number: int) -> ShardIndex:
    """What the header of a file from `save_shards` lists."""
    shapes = {}
    rows = defaultdict(list)
    for key, (name, shape, offset) in json.loads(file.metadata["shards"]).items():
        shapes[name] = tuple(shape)
        rows[name].append((number, *offset, *file.shapes[key]))
    return {name: Pieces(shape, np.array(rows[name], np.int64)) for name, shape in shapes.items()}


def merge_indexes(indexes: Iterable[ShardIndex]) -> ShardIndex:
    by_name = defaultdict(list)
    for index in indexes:
        for name, pieces in index.items():
            by_name[name].append(pieces)
    return {name: Pieces(own[0].shape, np.concatenate([each.table for each in own])) for name, own in by_name.items()}


class StoredShards:
    """Reads any rectangle out of files that `save_shards` wrote, on whichever layout."""

    def __init__(self, paths: Iterable[Path], index: ShardIndex | None = None) -> None:
        """With the `index` of these paths, a file is opened only for a rectangle that it holds."""
        self._paths = list(paths)
        self._files: dict[int, TensorFile] = {}
        if index is None:
            index = merge_indexes(read_index(self._file(number), number) for number in range(len(self._paths)))
        self._index = index
        self.shapes = {name: pieces.shape for name, pieces in index.items()}

    def fill(self, shard: Shard) -> None:
        stored = self.shapes.get(shard.name)
        require(stored == shard.shape, f"The checkpoint's {shard.name} has shape {stored}, not {shard.shape}.")
        table = self._index[shard.name].table
        offsets, sizes = np.split(table[:, 1:], 2, axis=1)
        is_needed = ((offsets < np.add(shard.offset, shard.data.shape)) & (offsets + sizes > shard.offset)).all(1)
        filled = 0
        for row in np.flatnonzero(is_needed):
            offset = offsets[row].tolist()
            if bounds := overlap(shard.bounds, bounds_at(offset, sizes[row].tolist())):
                piece = self._file(int(table[row, 0])).open(_key(shard.name, offset))
                target = shard.data[relative(bounds, shard.offset)]
                target.copy_(piece[relative(bounds, offset)])
                filled += target.numel()
        require(filled == shard.data.numel(), f"The checkpoint holds only a part of {shard.name}.")

    def _file(self, number: int) -> TensorFile:
        if number not in self._files:
            self._files[number] = TensorFile(self._paths[number])
        return self._files[number]

    def whole(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return read_whole(self, name, self.shapes[name], dtype)
