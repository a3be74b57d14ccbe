"""Adapters as PEFT names and stores them."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mpt.config.model import LoraConfig
from mpt.data.hub_files import fetch, read_json
from mpt.errors import require, suggestion
from mpt.models.config import PROJECTIONS, Adapter
from mpt.models.families.family import Family, Shapes
from mpt.models.files import StoredReader, TensorFiles
from mpt.models.peft_tables import PeftTables
from mpt.models.pretrained import Pretrained, whole_shapes
from mpt.models.vocabulary import EMBEDDING, ResizedVocabulary
from mpt.parallel.weights import PatchedWeights, StoredShards, WeightSource, write_safetensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
# These change the computation. The other variants that do so bring tensors of their own, which are refused too.
REFUSED_FIELDS = ("rank_pattern", "alpha_pattern", "use_dora", "layer_replication", "alora_invocation_tokens")
# The others rewrite the base weights as they start.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
MAX_RANK = 1 << 16
MAX_ALPHA = 1 << 24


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
    """A hub id or folder with a LoRA adapter for `base`."""

    def __init__(self, path: str, base: Pretrained) -> None:
        family, fields = base.family, _read_config(path)
        self.files = TensorFiles(path, (WEIGHTS_FILE, "adapter_model.bin"), lambda key: key.removeprefix(PREFIX))
        self.files.require_floats()
        pattern = re.escape(family.trunk_prefix + family.block_prefix) + r"(\d{1,9})\.(.+)\.lora_A\.weight"
        found = [match for name in self.files.shapes if (match := re.fullmatch(pattern, name))]
        layers = tuple(sorted({int(match[1]) for match in found}))
        require(layers and layers[-1] < base.config.num_layers, f"{path} is not an adapter for {base.path}.")
        alpha = fields["lora_alpha"] * (math.sqrt(fields["r"]) if fields.get("use_rslora") else 1)
        self.adapter = Adapter(fields["r"], alpha, target_groups(family, [match[2] for match in found]), layers)
        self.scores = self.files.rows("score.weight")
        self.tables = PeftTables(self.files, fields, base, self.adapter.scale)
        self.origin = base.with_vocabulary(self.tables.rows, self.tables.is_tied)
        """`base` with the adapter's vocabulary."""

        shapes = whole_shapes(base.config, self.scores, self.adapter)
        norms = self._saved_norms(shapes)
        shapes = {name: shape for name, shape in shapes.items() if _is_adapter_tensor(name) or name in norms}
        stored = family.stored_tensors(shapes, base.config)
        reader = StoredReader(self.files, stored, shapes, tuple(self.tables.tensors))
        tables = ResizedVocabulary(self.tables, self.tables.rows)
        self.weights: WeightSource = PatchedWeights(reader, dict.fromkeys(self.tables.changed, tables))
        self.whole_tensors = (*self.tables.changed, *norms)
        """The tensors of the base that the adapter replaces."""

    @property
    def has_tokenizer(self) -> bool:
        """Whether it brings the tokenizer that its own vocabulary tables were trained with."""
        return bool(self.tables.changed and fetch(self.files.path, "tokenizer_config.json", required=False))

    def _saved_norms(self, shapes: Shapes) -> list[str]:
        """The weights and biases of the norms that were in `modules_to_save`."""
        norms = {name: shape for name, shape in shapes.items() if name.rpartition(".")[0].endswith("norm")}
        return [
            tensor.members[0]
            for tensor in self.origin.family.stored_tensors(norms, self.origin.config)
            if f"{tensor.name.rpartition('.')[0]}.weight" in self.files.shapes
        ]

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
    """`weights` are the factors and the modules that trained in full. `base` is the path of the adapted model."""
    family, has_score = origin.family, "score.weight" in weights.shapes
    stored = list(family.stored_tensors(weights.shapes, origin.config))
    tensors = {
        PREFIX + each.name: each.join([weights.whole(name, torch.float32) for name in each.members]) for each in stored
    }
    whole = [each.name for each in stored if ".lora_" not in each.name]
    is_tied = origin.config.tied_embeddings and EMBEDDING in weights.shapes and not has_score
    if is_tied:
        # PEFT stores a tied head as well.
        whole.append("lm_head.weight")
        tensors[f"{PREFIX}lm_head.weight"] = weights.whole(EMBEDDING)
    modules_to_save = list(dict.fromkeys(name.rpartition(".")[0] for name in whole))
    fields = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if has_score else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": [name for name, members in family.block.items() if members in adapter.groups],
        "layers_to_transform": adapter.layers if len(adapter.layers) < origin.config.num_layers else None,
        "modules_to_save": modules_to_save or None,
        "fan_in_fan_out": family.transposed,
    }
    if is_tied:
        fields["ensure_weight_tying"] = True
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2))


def _read_config(path: str) -> dict[str, Any]:
    fields = read_json(path, CONFIG_FILE)
    require(fields.get("peft_type") == "LORA", f"{path} has peft_type={fields.get('peft_type')}, not LORA.")
    for field in REFUSED_FIELDS:
        require(not fields.get(field), f"{path} has {field}={fields.get(field)}, which mpt does not support.")
    start = fields.get("init_lora_weights", True)
    require(start in PLAIN_STARTS, f"{path} has init_lora_weights={start}, which mpt does not support.")
    rank, alpha = fields.get("r"), fields.get("lora_alpha")
    require(type(rank) is int and 0 < rank <= MAX_RANK, f"{path} has r={rank}, which must be from 1 to {MAX_RANK:,}.")
    is_number = isinstance(alpha, int | float) and abs(alpha) <= MAX_ALPHA
    require(is_number, f"{path} has lora_alpha={alpha}, which must be a number up to {MAX_ALPHA:,}.")
    return fields


def _is_adapter_tensor(name: str) -> bool:
    return name.endswith(("lora_A", "lora_B", "score.weight"))
