"""Writes stored shards as a Hugging Face folder, holding one output file's tensors at a time."""

import copy
import json
import math
from pathlib import Path

import torch

from mpt.models.families.family import Stored
from mpt.models.pretrained import INDEX_FILE, WEIGHTS_FILE, Pretrained
from mpt.parallel.weights import StoredShards, write_safetensors

FILE_BYTES = 4 << 30


def export_model(weights: StoredShards, origin: Pretrained, dtype: torch.dtype, folder: Path) -> None:
    """`origin` is the checkpoint that the model started from, which supplies the configs."""
    folder.mkdir(parents=True, exist_ok=True)
    files: list[list[Stored]] = [[]]
    total = used = 0
    for tensor in origin.family.stored_tensors(weights.shapes, origin.config.num_layers):
        size = sum(math.prod(weights.shapes[member]) for member in tensor.members) * dtype.itemsize
        if used and used + size > FILE_BYTES:
            files.append([])
            used = 0
        files[-1].append(tensor)
        total, used = total + size, used + size

    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(files, 1):
        filename = WEIGHTS_FILE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        content = {tensor.name: _assemble(tensor, weights, dtype) for tensor in tensors}
        write_safetensors(content, folder / filename, {"format": "pt"})
        weight_map |= dict.fromkeys(content, filename)
        del content
    if len(files) > 1:
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))

    config = copy.deepcopy(origin.hf_config)
    config.dtype, config.architectures = dtype, [origin.family.causal_lm_class]
    if "score.weight" in weights.shapes:
        config.architectures, config.num_labels = [origin.family.classifier_class], weights.shapes["score.weight"][0]
    origin.save_configs(folder, config)


def _assemble(tensor: Stored, weights: StoredShards, dtype: torch.dtype) -> torch.Tensor:
    stacked = torch.cat([weights.whole(member, dtype) for member in tensor.members])
    return stacked.T.contiguous() if tensor.transposed else stacked
