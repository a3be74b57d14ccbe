"""Writes whole tensors as a Hugging Face folder, holding one output file's tensors at a time."""

import copy
import json
import math
from collections.abc import Callable, Set
from pathlib import Path
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.models.carried import CarriedTensors
from mpt.models.config import Adapter
from mpt.models.dtypes import stays_fp32
from mpt.models.families.stored import Shapes
from mpt.models.hf_config import text_config_of
from mpt.models.pretrained import INDEX_FILE, WEIGHTS_FILE, Pretrained
from mpt.parallel.axis import Axis
from mpt.parallel.layers import ALONE
from mpt.parallel.weights import StoredShards, WeightSource, read_whole, write_safetensors

FILE_BYTES = 4 << 30


class WholeWeights(Protocol):
    @property
    def shapes(self) -> Shapes: ...

    def whole(self, name: str, dtype: torch.dtype) -> Tensor: ...


class MergedWeights:
    """The tensors of `shapes`: from `trained` or else from `base`, with the adapter's products added."""

    def __init__(self, shapes: Shapes, trained: StoredShards, base: WeightSource, adapter: Adapter | None) -> None:
        self.shapes = dict(shapes)
        self.trained = trained
        self.base = base
        self.adapter = adapter

    def whole(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = read_whole(self.trained if name in self.trained.shapes else self.base, name, self.shapes[name])
        if self.adapter and (factors := self.adapter.factors(name)):
            down, up = map(self.trained.whole, factors)
            tensor.addmm_(up, down, alpha=self.adapter.scale)
        return tensor.to(dtype)


def export_model(
    weights: WholeWeights,
    origin: Pretrained,
    dtype: torch.dtype,
    folder: Path,
    pad_id: int | None = None,
    end_ids: Set[int] = frozenset(),
    carried: CarriedTensors | None = None,
    ranks: Axis = ALONE,
) -> list[Path]:
    """`folder` is new. `origin` is the checkpoint that the model started from, which supplies the configs.

    `pad_id` is for a classifier. If it lies past the vocabulary, the embedding grows to hold it.
    `end_ids` stop generation, besides the EOS tokens of `origin`. `carried` are copied beside the weights.
    Each of `ranks` writes some of the weight files and returns their paths. The first also writes the rest.
    """
    folder.mkdir(parents=True, exist_ok=True)
    shapes = dict(weights.shapes)
    config = copy.deepcopy(origin.hf_config)
    config.dtype = dtype
    config.architectures = [origin.family.causal_lm_class]
    if "score.weight" in shapes:
        config.architectures = [origin.family.classifier_class]
        config.num_labels = shapes["score.weight"][0]
    if pad_id is not None:
        text = text_config_of(config)
        config.pad_token_id = text.pad_token_id = pad_id
        text.vocab_size = max(text.vocab_size, pad_id + 1)
        shapes["embedding.weight"] = (text.vocab_size, shapes["embedding.weight"][1])

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if stays_fp32(name) else dtype

    def read_member(name: str) -> Tensor:
        tensor = weights.whole(name, dtype_of(name))
        added_rows = shapes[name][0] - len(tensor)
        return F.pad(tensor, (0, 0, 0, added_rows)) if added_rows else tensor

    def read(name: str) -> Tensor:
        if carried and name not in stored:
            return carried.whole(name, dtype)
        return stored[name].join(list(map(read_member, stored[name].members)))

    stored = {tensor.name: tensor for tensor in origin.family.exported_tensors(shapes, origin.config)}
    sizes = {name: math.prod(each.shape(shapes)) * dtype_of(each.members[0]).itemsize for name, each in stored.items()}
    if carried:
        sizes |= {name: carried.nbytes(name, dtype) for name in carried.names}
    written = _write_weights(sizes, read, folder, ranks)
    if ranks.is_first:
        origin.save_configs(folder, config, end_ids)
        if carried:
            carried.copy_processor_files(folder)
    return written


def _write_weights(sizes: dict[str, int], read: Callable[[str], Tensor], folder: Path, ranks: Axis) -> list[Path]:
    """`sizes` has the bytes of each tensor."""
    files = _split_into_files(sizes)
    weight_map: dict[str, str] = {}
    written = []
    for number, names in enumerate(files, 1):
        filename = WEIGHTS_FILE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        weight_map |= dict.fromkeys(names, filename)
        # The writers are evenly spaced, so that few share a node's memory and its link to the disk.
        if (number - 1) * ranks.size // len(files) == ranks.rank:
            write_safetensors({name: read(name) for name in names}, folder / filename, {"format": "pt"})
            written.append(folder / filename)
    if len(files) > 1 and ranks.is_first:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index))
    return written


def _split_into_files(sizes: dict[str, int]) -> list[list[str]]:
    """Keeps the tensors in order. A file exceeds `FILE_BYTES` only if one tensor does."""
    files: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if used and used + size > FILE_BYTES:
            files.append([])
            used = 0
        files[-1].append(name)
        used += size
    return files
