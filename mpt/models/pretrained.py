"""Reads a Hugging Face checkpoint, a slice at a time."""

import copy
import functools
import math
import os
from collections.abc import Set
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from mpt.data.hub_files import loading, read_model_config
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.models.config import Adapter, GPTConfig
from mpt.models.families import FAMILIES
from mpt.models.files import StoredReader, TensorFiles, Tensors
from mpt.models.fingerprint import Fingerprint, take_fingerprint
from mpt.models.gpt import GPTModel
from mpt.models.hf_config import build_hf_config, read_generation_config, read_token_ids, text_config_of, write_configs
from mpt.models.quantized import DequantizedFiles, read_quantization
from mpt.models.tuning import add_adapter
from mpt.models.vocabulary import ResizedVocabulary, rows_needed
from mpt.parallel.axis import Axis
from mpt.parallel.layers import ALONE
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Part, model_parts
from mpt.parallel.weights import RandomWeights, WeightSource

if TYPE_CHECKING:
    from mpt.models.imported import ImportedAdapter

WEIGHTS_FILE = "model.safetensors"
WEIGHT_FILES = (WEIGHTS_FILE, "pytorch_model.bin")
INDEX_FILE = "model.safetensors.index.json"
SPECIAL_ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def is_supported(path: str) -> bool:
    return str(read_model_config(path).get("model_type")) in FAMILIES


class Pretrained:
    """A model in a hub repository or a folder. The constructor reads only its configs."""

    def __init__(self, path: str | Path) -> None:
        self.path = os.path.expanduser(path)
        self.tokenizer_path = self.path
        self.imported: ImportedAdapter | None = None
        """A trained adapter that goes on top of these weights."""
        self.checkpoint: Path | None = None
        """The checkpoint that `open_model` read the model from."""
        fields = read_model_config(self.path)
        self.hf_config = build_hf_config(self.path, fields)
        self.quantization = read_quantization(self.path, fields)
        self.generation_config = read_generation_config(self.path, fields, self.hf_config)
        self.family = FAMILIES[self.hf_config.model_type]
        own_eos = fields.get("eos_token_id")
        if own_eos is None and self.is_multimodal:
            own_eos = self.text_config.eos_token_id
        eos = self.generation_config.get("eos_token_id", own_eos)
        with loading("config.json", self.path):
            config = self.family.read_config(self.hf_config)
        self.config = replace(config, eos_ids=read_token_ids(self.path, eos))
        self.stored_config = self.config
        """Describes the weight files, whose vocabulary may differ from that of `config`."""
        self.carried_prefixes = self.family.carried_prefixes(self.hf_config)
        self._fingerprint: Fingerprint | None = None

    @property
    def is_multimodal(self) -> bool:
        """Whether the text model, which is all that mpt runs, lies inside a wrapper that also reads images."""
        return bool(self.family.vision_prefixes)

    @property
    def text_config(self) -> Any:
        return text_config_of(self.hf_config)

    @property
    def absolute_path(self) -> str:
        """A folder's path from the root, or a hub id."""
        return str(Path(self.path).resolve()) if Path(self.path).is_dir() else self.path

    def with_vocabulary(self, vocab_size: int, tied_embeddings: bool | None = None) -> "Pretrained":
        """The same checkpoint, read into tables of `vocab_size` rows. A tied head can also become a copy."""
        is_tied = self.config.tied_embeddings and tied_embeddings is not False
        config = replace(self.config, vocab_size=vocab_size, tied_embeddings=is_tied)
        if config == self.config:
            return self
        resized = copy.copy(self)
        resized.config = config
        resized.hf_config = copy.deepcopy(self.hf_config)
        resized.text_config.vocab_size = vocab_size
        resized.hf_config.tie_word_embeddings = resized.text_config.tie_word_embeddings = is_tied
        return resized

    def fitted_to(self, tokenizer: Tokenizer) -> "Pretrained":
        """The same checkpoint, with a row for each token that was added to the tokenizer."""
        return self.with_vocabulary(max(self.config.vocab_size, rows_needed(tokenizer)))

    @property
    def added_ids(self) -> range:
        """The tokens that have no row in the files."""
        return range(self.stored_config.vocab_size, self.config.vocab_size)

    def save_configs(self, folder: Path, hf_config: Any = None, end_ids: Set[int] = frozenset()) -> None:
        """The saved model stops generating at `end_ids`, as well as at its own EOS tokens."""
        write_configs(folder, hf_config or self.hf_config, self._generation_config_with(end_ids))

    def _generation_config_with(self, end_ids: Set[int]) -> dict[str, Any]:
        # Without the file, transformers takes the special tokens from config.json.
        special_ids = {
            key: getattr(self.hf_config, key, getattr(self.text_config, key, None)) for key in SPECIAL_ID_FIELDS
        }
        fields = dict(self.generation_config or special_ids)
        if end_ids <= set(read_token_ids(self.path, fields.get("eos_token_id"))):
            return self.generation_config
        fields["eos_token_id"] = list(dict.fromkeys((*self.config.eos_ids, *sorted(end_ids))))
        # This mark lets transformers 4 rebuild the settings from config.json.
        fields.pop("_from_model_config", None)
        return fields

    @functools.cached_property
    def _raw_files(self) -> TensorFiles:
        """The tensors as they are stored. Their names get the family's prefix, which some checkpoints leave out."""
        prefix = self.family.trunk_prefix

        def rename(key: str) -> str:
            if key.startswith(self.carried_prefixes):
                return key
            name = self.family.name_in_memory(key)
            return name if name.startswith((prefix, "lm_head.", "score.")) else prefix + name

        return TensorFiles(self.path, WEIGHT_FILES, rename)

    @functools.cached_property
    def files(self) -> Tensors:
        """The stored tensors, dequantized."""
        files = DequantizedFiles(self._raw_files, self.quantization) if self.quantization else self._raw_files
        files.require_floats(self._unused_names(files))
        return files

    def _unused_names(self, files: Tensors) -> tuple[str, ...]:
        """Endings of the names of the tensors that no role reads."""
        return *self.family.derived, *(name for name in files.shapes if name.startswith(self.carried_prefixes))

    @property
    def dtype(self) -> torch.dtype:
        """The type of the largest weight that is not quantized. Routers and norms are sometimes kept wider."""
        files = self.files
        names = [name for name, shape in files.shapes.items() if shape and name.endswith(".weight")]
        names = [name for name in names if not files.is_quantized(name)]
        require(names, f"{self.path} has no weights.")
        return files.dtype(max(names, key=lambda name: math.prod(files.shapes[name])))

    def fingerprint(self, ranks: Axis = ALONE) -> Fingerprint:
        """All of `ranks` call this, and share the work of reading every weight."""
        if self._fingerprint is None:
            self._fingerprint = take_fingerprint(self._raw_files, ranks, self.family.derived)
        return self._fingerprint

    @property
    def scores(self) -> int:
        """The number of outputs of the classification head, or 0 if there is none."""
        return self.files.rows("score.weight")

    def weights(self, scores: int = 0, new_score: bool = False) -> WeightSource:
        """Checks every name and shape. With `new_score`, the score head starts at zero instead of being read."""
        stored = self.stored_config
        shapes = whole_shapes(stored, scores)
        if new_score:
            del shapes["score.weight"]
        # A language model ignores a stored score head, and a classifier ignores a stored vocabulary head.
        ignored = ("lm_head.weight", "score.weight", *self._unused_names(self.files))
        # A carried layer may store its experts in the other form.
        own_names = (name for name in self.files.shapes if not name.startswith(self.carried_prefixes))
        is_fused = any(name.endswith("experts.gate_up_proj") for name in own_names)
        reader = StoredReader(self.files, self.family.stored_tensors(shapes, stored, is_fused), shapes, ignored)
        if stored.tied_embeddings and not scores and "lm_head.weight" in self.files.shapes:
            self._check_tie(reader.owners["embedding.weight"].name)
        if self.config == stored:
            return reader
        return ResizedVocabulary(reader, stored.vocab_size, stored.tied_embeddings)

    def _check_tie(self, embedding: str) -> None:
        require(
            self.files.are_equal("lm_head.weight", embedding),
            f"{self.path} has tie_word_embeddings=true, but lm_head.weight differs from {embedding}. Set it to false.",
        )


def whole_shapes(config: GPTConfig, scores: int = 0, adapter: Adapter | None = None) -> dict[str, tuple[int, ...]]:
    """The names and shapes of a model's whole tensors."""
    return {part.name: part.shape for part in _whole_parts(config, scores, adapter)}


class WeightHolders(NamedTuple):
    ranks: Axis
    """A group that has all of a model's weights between its ranks."""
    is_writer: bool
    """Whether this rank's group is the one that writes its `unique_weights` when the model is saved."""


def weight_holders(model: GPTModel) -> WeightHolders:
    """One replica has all weights, unless some are split over DP ranks. Every stage gets the same answer."""
    layout = model.layout
    if model.ep.size > 1 or any(part.reduction is not None for part in _whole_parts(model.config)):
        return WeightHolders(layout.world, is_writer=True)
    return WeightHolders(layout.replica, is_writer=layout.dp.is_first)


def _whole_parts(config: GPTConfig, scores: int = 0, adapter: Adapter | None = None) -> list[Part]:
    model = GPTModel(config, Layout(torch.device("meta")), scores=scores)
    if adapter:
        add_adapter(model, adapter, RandomWeights())
    return model_parts(model, model.layout.tp)
