"""Adapters as PEFT names and stores them."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from mpt.data.hub_files import read_json
from mpt.errors import require, suggestion
from mpt.models.config import PROJECTIONS, Adapter, LoraConfig
from mpt.models.families.family import Family
from mpt.models.files import StoredReader, TensorFiles
from mpt.models.pretrained import Pretrained, whole_shapes
from mpt.parallel.weights import StoredShards, WeightSource, write_safetensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
# These change the computation. The other variants that do so bring tensors of their own, which are refused too.
REFUSED_FIELDS = ("rank_pattern", "alpha_pattern", "use_dora", "layer_replication", "alora_invocation_tokens")
# The others rewrite the base weights as they start.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def target_groups(family: Family, targets: Sequence[str] | None) -> tuple[tuple[str, ...], ...]:
    """The projections of the Hugging Face modules whose names end in one of `targets`; by default, of all."""
    modules = {f".{name}": members for name, members in family.block.items() if members[0] in PROJECTIONS}
    known = list(dict.fromkeys(name.rpartition(".")[2] for name in modules))
    endings = tuple(f".{target}" for target in targets or known)
    for ending in endings:
        require(
            any(name.endswith(ending) for name in modules),
            f"lora.targets has {ending[1:]}, but this model's are {', '.join(known)}.{suggestion(ending[1:], known)}",
        )
    return tuple(members for name, members in modules.items() if name.endswith(endings))


class PeftAdapter:
    """A hub id or folder with a LoRA adapter for `origin`."""

    def __init__(self, path: str, origin: Pretrained) -> None:
        self.origin, family, fields = origin, origin.family, read_json(path, CONFIG_FILE)
        require(fields.get("peft_type") == "LORA", f"{path} has peft_type={fields.get('peft_type')}, not LORA.")
        for field in REFUSED_FIELDS:
            require(not fields.get(field), f"{path} has {field}={fields.get(field)}, which mpt does not support.")
        start = fields.get("init_lora_weights", True)
        require(start in PLAIN_STARTS, f"{path} has init_lora_weights={start}, which mpt does not support.")
        self.files = TensorFiles(path, (WEIGHTS_FILE, "adapter_model.bin"), lambda key: key.removeprefix(PREFIX))
        pattern = re.escape(family.trunk_prefix + family.block_prefix) + r"(\d+)\.(.+)\.lora_A\.weight"
        found = [match for name in self.files.shapes if (match := re.fullmatch(pattern, name))]
        layers = tuple(sorted({int(match[1]) for match in found}))
        require(layers and layers[-1] < origin.config.num_layers, f"{path} is not an adapter for {origin.path}.")
        alpha = fields["lora_alpha"] * (math.sqrt(fields["r"]) if fields.get("use_rslora") else 1)
        self.adapter = Adapter(fields["r"], alpha, target_groups(family, [match[2] for match in found]), layers)
        self.scores = self.files.shapes.get("score.weight", (0,))[0]
        shapes = whole_shapes(origin.config, self.scores, self.adapter)
        shapes = {name: shape for name, shape in shapes.items() if _is_adapter_tensor(name)}
        self.weights: WeightSource = StoredReader(self.files, family.stored_tensors(shapes, origin.config), shapes, ())

    def check(self, config: LoraConfig, frozen_layers: int) -> None:
        """The adapter decides these keys, so they may only repeat what it says."""
        own = self.adapter
        for key, agrees in {
            "lora.rank": config.rank in (0, own.rank),
            "lora.alpha": config.alpha in (None, own.alpha),
            "lora.targets": not config.targets or target_groups(self.origin.family, config.targets) == own.groups,
            "model.num_layers_unfrozen": frozen_layers <= own.layers[0],
        }.items():
            require(agrees, f"{key} disagrees with the adapter in lora.path={config.path}. Remove that key.")


def export_adapter(weights: StoredShards, adapter: Adapter, origin: Pretrained, base: str, folder: Path) -> None:
    """`weights` are the factors and any score head. `base` is the path of the model that they adapt."""
    family, has_score = origin.family, "score.weight" in weights.shapes
    stored = family.stored_tensors(weights.shapes, origin.config)
    tensors = {
        PREFIX + each.name: each.join([weights.whole(name, torch.float32) for name in each.members]) for each in stored
    }
    fields = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if has_score else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": [name for name, members in family.block.items() if members in adapter.groups],
        "layers_to_transform": adapter.layers if len(adapter.layers) < origin.config.num_layers else None,
        "modules_to_save": ["score"] if has_score else None,
        "fan_in_fan_out": family.transposed,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2))


def _is_adapter_tensor(name: str) -> bool:
    return name.endswith(("lora_A", "lora_B", "score.weight"))
