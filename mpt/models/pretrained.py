"""Reads a Hugging Face checkpoint, a slice at a time."""

import functools
import json
import os
from collections.abc import Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mpt.errors import require
from mpt.models.config import Adapter, GPTConfig
from mpt.models.families import FAMILIES
from mpt.models.files import StoredReader, TensorFiles, read_json
from mpt.models.gpt import GPTModel
from mpt.models.tuning import add_adapter
from mpt.parallel.layout import Layout
from mpt.parallel.shards import model_parts
from mpt.parallel.weights import RandomWeights, WeightSource

WEIGHTS_FILE = "model.safetensors"
WEIGHT_FILES = (WEIGHTS_FILE, "pytorch_model.bin")
INDEX_FILE = "model.safetensors.index.json"
SPECIAL_ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def is_supported(path: str) -> bool:
    return read_json(path, "config.json").get("model_type") in FAMILIES


class Pretrained:
    """A hub id or folder. Making one reads only its configs."""

    def __init__(self, path: str | Path) -> None:
        from transformers import AutoConfig

        self.path = os.path.expanduser(path)
        fields = read_json(self.path, "config.json")
        model_type = fields.pop("model_type", None)
        require(model_type in FAMILIES, f"{path} has model_type={model_type}; mpt supports {', '.join(FAMILIES)}.")
        require(not fields.get("quantization_config"), f"{path} has a quantization_config; use unquantized weights.")
        require(fields.get("is_causal", True), f"{path} has is_causal=false; mpt supports only causal models.")
        self.family = FAMILIES[model_type]
        self.hf_config = AutoConfig.for_model(model_type, **fields)
        self.generation_config = read_json(self.path, "generation_config.json", required=False)
        eos = self.generation_config.get("eos_token_id", fields.get("eos_token_id"))
        self.config = replace(self.family.read_config(self.hf_config), eos_ids=_as_ids(eos))

    def save_configs(self, folder: Path, hf_config: Any = None, end_ids: Set[int] = frozenset()) -> None:
        """The saved model stops generating at `end_ids`, as well as at its own EOS tokens."""
        (hf_config or self.hf_config).save_pretrained(folder)
        if generation_config := self._generation_config_with(end_ids):
            (folder / "generation_config.json").write_text(json.dumps(generation_config, indent=2))

    def _generation_config_with(self, end_ids: Set[int]) -> dict[str, Any]:
        # Without the file, transformers takes the special tokens from config.json.
        special_ids = {key: getattr(self.hf_config, key, None) for key in SPECIAL_ID_FIELDS}
        fields = dict(self.generation_config or special_ids)
        if end_ids <= set(_as_ids(fields.get("eos_token_id"))):
            return self.generation_config
        fields["eos_token_id"] = list(dict.fromkeys((*self.config.eos_ids, *sorted(end_ids))))
        # This mark lets transformers 4 rebuild the settings from config.json.
        fields.pop("_from_model_config", None)
        return fields

    @functools.cached_property
    def files(self) -> TensorFiles:
        """Its tensors, named with the family's prefix in place."""
        prefix = self.family.trunk_prefix

        def rename(key: str) -> str:
            return key if key.startswith((prefix, "lm_head.", "score.")) else prefix + key

        return TensorFiles(self.path, WEIGHT_FILES, rename)

    @property
    def dtype(self) -> torch.dtype:
        return self.files.open(next(name for name in self.files.shapes if name.endswith(".weight")))[:1].dtype

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.files.fingerprint(self.family.derived)

    @property
    def scores(self) -> int:
        """The outputs of its classification head; 0 if it has none."""
        return self.files.shapes.get("score.weight", (0,))[0]

    def weights(self, scores: int = 0, new_score: bool = False) -> WeightSource:
        """Checks every name and shape. With `new_score`, the score head starts at zero instead of being read."""
        shapes = whole_shapes(self.config, scores)
        if new_score:
            del shapes["score.weight"]
        # The other role's head is of no use.
        ignored = ("lm_head.weight", "score.weight", *self.family.derived)
        reader = StoredReader(self.files, self.family.stored_tensors(shapes, self.config), shapes, ignored)
        if self.config.tied_embeddings and not scores and "lm_head.weight" in self.files.shapes:
            self._check_tie(reader.owners["embedding.weight"].name)
        return reader

    def _check_tie(self, embedding: str) -> None:
        head, table = self.files.open("lm_head.weight"), self.files.open(embedding)
        blocks = (slice(start, start + 4096) for start in range(0, self.config.vocab_size, 4096))
        require(
            all(torch.equal(head[rows], table[rows]) for rows in blocks),
            f"{self.path} has tie_word_embeddings=true, but lm_head.weight differs from {embedding}. Set it to false.",
        )


def whole_shapes(config: GPTConfig, scores: int = 0, adapter: Adapter | None = None) -> dict[str, tuple[int, ...]]:
    """The names and shapes of a model's whole tensors."""
    model = GPTModel(config, Layout(torch.device("meta")), scores=scores)
    if adapter:
        add_adapter(model, adapter, RandomWeights())
    return {part.name: part.shape for part in model_parts(model, model.layout.tp)}


def _as_ids(field: int | list[int] | None) -> tuple[int, ...]:
    return (field,) if isinstance(field, int) else tuple(field or ())
