"""Weights with the names and the layout of megatron-core's `GPTModel` at TP 1 and PP 1."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.config.export import MegatronConfig
from mpt.errors import require
from mpt.interop.megatron_arguments import check_arguments, first_sublayers
from mpt.interop.torch_dist import TorchDistFiles, find_torch_dist
from mpt.models.config import GPTConfig
from mpt.models.export import WholeWeights
from mpt.models.families.stored import Shapes, Stored
from mpt.models.files import StoredReader, TensorFiles
from mpt.models.layers import MoESpec, RouterSpec
from mpt.models.pretrained import Pretrained, whole_shapes
from mpt.parallel.weights import read_whole, write_safetensors
from mpt_kernels.routing import RoutingRule

WEIGHTS_FILE = "megatron.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight")
# Each name lacks its last word, "weight" or "bias".
TRUNK = {
    "embedding.word_embeddings.": "embedding",
    "embedding.position_embeddings.": "positions",
    "decoder.final_layernorm.": "final_norm",
    "output_layer.": "head",
}
BLOCK = {
    "input_layernorm.": ("attention_norm",),
    "self_attention.linear_qkv.": ("attention.query", "attention.key", "attention.value"),
    "self_attention.q_layernorm.": ("attention.query_norm",),
    "self_attention.k_layernorm.": ("attention.key_norm",),
    "self_attention.linear_proj.": ("attention.out",),
    "pre_mlp_layernorm.": ("mlp_norm",),
    "mlp.linear_fc1.": ("mlp.gate", "mlp.up"),
    "mlp.linear_fc2.": ("mlp.down",),
    "mlp.router.": ("mlp.router",),
}
EXPERT = {"linear_fc1.": ("gate", "up"), "linear_fc2.": ("down",)}
LOCAL_EXPERT = re.compile(r"mlp\.experts\.local_experts\.(?P<expert>\d+)\.(?P<linear>linear_fc\d)\.weight$")
# These are an expert's weight in transformer-engine's grouped linear, and in a torch_dist folder.
OTHER_EXPERT_NAMES = (
    re.compile(r"mlp\.experts\.(?P<linear>linear_fc\d)\.weight(?P<expert>\d+)$"),
    re.compile(r"mlp\.experts\.experts\.(?P<expert>\d+)\.(?P<linear>linear_fc\d)\.weight$"),
)
# transformer-engine fuses each norm into the next linear. torch_dist folders use its names with either spec.
FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


@dataclass(frozen=True)
class Grouped(Stored):
    """A tensor of megatron-core. Its rows form `groups` runs, as in a fused QKV, each with a share of every member."""

    groups: int = 1
    unused_rows: int = 0
    """Rows at the start of mpt's tensor that Megatron's lacks."""

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        rows, *columns = super().shape(shapes)
        return (rows - self.unused_rows, *columns)

    def join(self, members: Sequence[Tensor]) -> Tensor:
        runs = [member.unflatten(0, (self.groups, -1)) for member in members]
        return torch.cat(runs, 1).flatten(0, 1)[self.unused_rows :]

    def read(self, lazy: Any, member: str, index: tuple[slice, ...], shapes: Shapes) -> Tensor:
        whole = lazy[: self.shape(shapes)[0]]
        if self.unused_rows:
            whole = F.pad(whole, (0, 0, self.unused_rows, 0))
        rows_per_group = [shapes[each][0] // self.groups for each in self.members]
        runs = whole.unflatten(0, (self.groups, -1)).split(rows_per_group, 1)
        return runs[self.members.index(member)].flatten(0, 1)[index]


def check_expressible(origin: Pretrained) -> None:
    config = origin.config
    model_type = origin.hf_config.model_type
    attention, mlp = first_sublayers(config)
    uneven_biases = attention.out_bias != mlp.bias or (attention.out_bias and not attention.qkv_bias)
    scales = {each.scale for each in config.attention_specs}
    # Of all that a spec holds, Megatron's arguments can vary only the window from layer to layer.
    shapes = {replace(each, window=None, scale=None) for each in config.attention_specs}
    others = {(type(layer.mixer), layer.norm, layer.post_norm) for layer in config.layers}
    # They can also say which layers have experts.
    feed_forwards = {layer.feed_forward for layer in config.layers}
    moes = set(config.moe_specs.values())
    frequencies = config.rotary_frequencies
    features = {
        "ALiBi": config.alibi,
        "a norm on the embeddings": config.embedding_norm is not None,
        "norms after the branches": config.layers[0].post_norm or config.layers[0].output_norms,
        "norms with a gain of one plus their weight": config.layers[0].norm.zero_centered,
        "a gate on attention": attention.gated,
        "layers without rotary embeddings": not all(each.rotary for each in config.attention_specs),
        "longrope": (getattr(origin.hf_config, "rope_parameters", None) or {}).get("rope_type") == "longrope",
        "no final norm": config.final_norm is None,
        "projected embeddings": config.embedding_size not in (None, config.hidden_size),
        "attention scaled by depth": len(scales) > 1,
        "biases in only one of the attention and the MLP": uneven_biases,
        "layers that differ": max(len(shapes), len(others), len(moes), len(feed_forwards - moes)) > 1,
        "attention sinks": attention.sinks,
        "partial rotary embeddings": frequencies is not None and 2 * len(frequencies) < attention.head_dim,
        "experts other than plain SwiGLU behind a softmax router": not all(map(_is_plain, moes)),
    }
    found = ", ".join(feature for feature, is_used in features.items() if is_used)
    require(not found, f"mpt cannot exchange this {model_type} model with megatron-core, since it has {found}.")


def _is_plain(moe: MoESpec) -> bool:
    rule = RoutingRule(moe.top_k, normalize=moe.router.rule.normalize)
    return moe == MoESpec(RouterSpec(moe.hidden_size, moe.experts, rule), moe.ffn_size)


def fuse_norm(name: str) -> str:
    return next((name.replace(local, fused) for local, fused in FUSED_NORMS.items() if local in name), name)


def common_name(name: str) -> str:
    """One name for a tensor, whichever spec or saver named it."""
    for pattern in OTHER_EXPERT_NAMES:
        name = pattern.sub(r"mlp.experts.local_experts.\g<expert>.\g<linear>.weight", name)
    return fuse_norm(name)


def engine_name(name: str, config: GPTConfig) -> str:
    """From the local spec's name to that of the transformer-engine spec, with grouped experts."""
    # The router reads this norm's result too, so no linear can absorb it.
    if "pre_mlp_layernorm." in name and _depth(name) in config.moe_specs:
        return name
    return fuse_norm(LOCAL_EXPERT.sub(r"mlp.experts.\g<linear>.weight\g<expert>", name))


def _depth(name: str) -> int | None:
    block = re.match(r"decoder\.layers\.(\d+)", name)
    return int(block[1]) if block else None


def _block_modules(moe: MoESpec | None) -> dict[str, tuple[str, ...]]:
    modules = dict(BLOCK)
    for expert, (theirs, members) in itertools.product(range(moe.experts if moe else 0), EXPERT.items()):
        ours = tuple(f"mlp.experts.{expert}.{member}" for member in members)
        modules[f"mlp.experts.local_experts.{expert}.{theirs}"] = ours
    return modules


def megatron_tensors(shapes: Shapes, config: GPTConfig) -> Iterator[Grouped]:
    """The Megatron tensors of a model with these whole tensors, under the names of megatron-core's local spec."""
    modules: dict[str, tuple[str, ...]] = {theirs: (ours,) for theirs, ours in TRUNK.items()}
    for depth in range(config.num_layers):
        for theirs, members in _block_modules(config.moe_specs.get(depth)).items():
            modules[f"decoder.layers.{depth}.{theirs}"] = tuple(f"layers.{depth}.{member}" for member in members)
    attention, _ = first_sublayers(config)
    for (name, members), kind in itertools.product(modules.items(), ("weight", "bias")):
        held = tuple(f"{member}.{kind}" for member in members if f"{member}.{kind}" in shapes)
        if held:
            groups = attention.kv_heads if "linear_qkv" in name else 1
            unused_rows = config.position_offset if members == ("positions",) else 0
            yield Grouped(name + kind, held, groups=groups, unused_rows=unused_rows)


def write_megatron(
    weights: WholeWeights, origin: Pretrained, dtype: torch.dtype, options: MegatronConfig, folder: Path
) -> None:
    """Writes a file for each block and one for the rest, so that only one file's tensors are in memory."""
    check_expressible(origin)
    require("score.weight" not in weights.shapes, "megatron-core's GPTModel has no score head. Use format=hf.")

    def filename(tensor: Grouped) -> str:
        depth = _depth(tensor.name)
        return "megatron-trunk.safetensors" if depth is None else f"megatron-layer-{depth:03}.safetensors"

    weight_map: dict[str, str] = {}
    for file, tensors in itertools.groupby(megatron_tensors(weights.shapes, origin.config), filename):
        content = {}
        for tensor in tensors:
            joined = tensor.join([weights.whole(member, dtype) for member in tensor.members])
            if tensor.name in VOCABULARY:
                joined = F.pad(joined, (0, 0, 0, -len(joined) % options.vocab_multiple))
            content[tensor.name if options.spec == "local" else engine_name(tensor.name, origin.config)] = joined
        write_safetensors(content, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(content, file)
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}, indent=1))


def holds_megatron(folder: Path) -> bool:
    return bool(find_torch_dist(folder)) or any((folder / name).is_file() for name in (WEIGHTS_FILE, INDEX_FILE))


class MegatronWeights:
    """The weights in a torch_dist folder, or in safetensors with either spec's names, as mpt's whole tensors."""

    def __init__(self, folder: Path, origin: Pretrained) -> None:
        check_expressible(origin)
        config = origin.config
        self.has_arguments = False
        files: Any
        if torch_dist_folder := find_torch_dist(folder):
            files = TorchDistFiles(torch_dist_folder, common_name)
            if files.arguments:
                self.has_arguments = True
                check_arguments(files.arguments, torch_dist_folder, origin)
        else:
            files = TensorFiles(str(folder), (WEIGHTS_FILE,), common_name)
        # Megatron pads the vocabulary. Those rows are never read.
        for name in files.shapes.keys() & set(VOCABULARY):
            rows, *columns = files.shapes[name]
            files.shapes[name] = (min(rows, config.vocab_size), *columns)
        self.shapes = whole_shapes(config)
        stored = [replace(tensor, name=common_name(tensor.name)) for tensor in megatron_tensors(self.shapes, config)]
        self.reader = StoredReader(files, stored, self.shapes, ("_extra_state",))
        self.dtype: torch.dtype = files.dtype("decoder.layers.0.self_attention.linear_proj.weight")

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        return read_whole(self.reader, name, self.shapes[name], dtype)
