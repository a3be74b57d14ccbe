"""Reads a Hugging Face checkpoint, a slice at a time."""

import functools
import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mpt.errors import UsageError, require
from mpt.models.config import GPTConfig
from mpt.models.families import FAMILIES
from mpt.models.families.family import Stored
from mpt.models.gpt import GPTModel
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Shard, model_parts
from mpt.parallel.weights import WeightSource, open_safetensors

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def fetch(path: str, filename: str, required: bool = True) -> Path | None:
    """A file of a folder or of a hub repository."""
    from transformers.utils import cached_file

    try:
        found = cached_file(path, filename, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"{path} is neither a folder nor a model that the hub will serve: {cause}") from None
    require(found or not required, f"{path} has no {filename}.")
    return Path(found) if found else None


def read_json(path: str, filename: str, required: bool = True) -> dict[str, Any]:
    file = fetch(path, filename, required)
    try:
        return json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise UsageError(f"{file} is not valid JSON: {error}") from None


def is_supported(path: str) -> bool:
    return read_json(path, "config.json").get("model_type") in FAMILIES


class Pretrained:
    """A hub id or folder. Making one reads only its configs."""

    def __init__(self, path: str | Path) -> None:
        from transformers import AutoConfig

        self.path = str(path)
        fields = read_json(self.path, "config.json")
        model_type = fields.pop("model_type", None)
        require(model_type in FAMILIES, f"{path} has model_type={model_type}; mpt supports {', '.join(FAMILIES)}.")
        require(not fields.get("quantization_config"), f"{path} has a quantization_config; use unquantized weights.")
        require(fields.get("is_causal", True), f"{path} has is_causal=false; mpt supports only causal models.")
        self.family = FAMILIES[model_type]
        self.hf_config = AutoConfig.for_model(model_type, **fields)
        self.generation_config = read_json(self.path, "generation_config.json", required=False)
        eos = self.generation_config.get("eos_token_id", fields.get("eos_token_id"))
        eos_ids = (eos,) if isinstance(eos, int) else tuple(eos or ())
        self.config = replace(self.family.read_config(self.hf_config), eos_ids=eos_ids)

    def save_configs(self, folder: Path, hf_config: Any = None) -> None:
        (hf_config or self.hf_config).save_pretrained(folder)
        if self.generation_config:
            (folder / "generation_config.json").write_text(json.dumps(self.generation_config, indent=2))

    @functools.cached_property
    def tensors(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file and key, by its name with the family's prefix in place."""
        if single := fetch(self.path, WEIGHTS_FILE, required=False):
            files = [single]
        else:
            index = read_json(self.path, INDEX_FILE, required=False)
            require(index, f"{self.path} has no {WEIGHTS_FILE}. Save the model again with transformers.")
            files = [fetch(self.path, name) or Path() for name in sorted(set(index["weight_map"].values()))]
        prefix = self.family.trunk_prefix
        return {
            key if key.startswith((prefix, "lm_head.", "score.")) else prefix + key: (file, key)
            for file in files
            for key in open_safetensors(file).keys()  # noqa: SIM118
        }

    def open(self, name: str) -> Any:
        """A lazy slice. The file is mapped for one read, so that its pages do not stay in this process."""
        file, key = self.tensors[name]
        return open_safetensors(file).get_slice(key)

    @property
    def dtype(self) -> torch.dtype:
        return self.open(next(name for name in self.tensors if name.endswith(".weight")))[:1].dtype

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of each tensor's first values: cheap, and changed by any training."""
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            if not name.endswith(self.family.derived):
                digest.update(self.open(name)[:8].float().numpy().tobytes())
        return digest.hexdigest()

    @property
    def scores(self) -> int:
        """The outputs of its classification head; 0 if it has none."""
        return self.open("score.weight").get_shape()[0] if "score.weight" in self.tensors else 0

    def weights(self, scores: int = 0, new_score: bool = False) -> WeightSource:
        """Checks every name and shape. With `new_score`, the score head starts at zero instead of being read."""
        shapes = whole_shapes(self.config, scores)
        if new_score:
            del shapes["score.weight"]
        stored = list(self.family.stored_tensors(shapes, self.config.num_layers))
        for tensor in stored:
            require(tensor.name in self.tensors, f"{self.path} lacks the tensor {tensor.name}.")
            size = [sum(shapes[member][0] for member in tensor.members), *shapes[tensor.members[0]][1:]]
            wanted, found = size[:: -1 if tensor.transposed else 1], self.open(tensor.name).get_shape()
            require(found == wanted, f"{self.path}: {tensor.name} has shape {found}, but the config needs {wanted}.")
        unread = self.tensors.keys() - {tensor.name for tensor in stored}
        if "lm_head.weight" in unread and not scores:
            self._check_tie(next(tensor.name for tensor in stored if tensor.members == ("embedding.weight",)))
        # The other role's head is of no use, and the rest would be ignored without a word.
        unread -= {"lm_head.weight", "score.weight"}
        unknown = sorted(name for name in unread if not name.endswith(self.family.derived))
        require(not unknown, f"{self.path} has tensors that its config does not explain: {', '.join(unknown[:5])}.")
        return _Reader(self, stored, shapes)

    def _check_tie(self, embedding: str) -> None:
        head, table = self.open("lm_head.weight"), self.open(embedding)
        blocks = (slice(start, start + 4096) for start in range(0, self.config.vocab_size, 4096))
        require(
            all(torch.equal(head[rows], table[rows]) for rows in blocks),
            f"{self.path} has tie_word_embeddings=true, but lm_head.weight differs from {embedding}. Set it to false.",
        )


def whole_shapes(config: GPTConfig, scores: int = 0) -> dict[str, tuple[int, ...]]:
    """The names and shapes of a model's whole tensors."""
    layout = Layout(torch.device("meta"))
    return {part.name: part.shape for part in model_parts(GPTModel(config, layout, scores=scores), layout.tp)}


class _Reader:
    def __init__(self, pretrained: Pretrained, stored: list[Stored], shapes: dict[str, tuple[int, ...]]) -> None:
        self.pretrained = pretrained
        self.places = {
            member: (tensor, sum(shapes[earlier][0] for earlier in tensor.members[:index]))
            for tensor in stored
            for index, member in enumerate(tensor.members)
        }

    def fill(self, shard: Shard) -> None:
        if shard.name not in self.places:
            shard.data.zero_()
            return
        tensor, first_row = self.places[shard.name]
        rows, *columns = shard.index
        index = (slice(first_row + rows.start, first_row + rows.stop), *columns)
        lazy = self.pretrained.open(tensor.name)
        shard.data.copy_(lazy[index[::-1]].T if tensor.transposed else lazy[index])
