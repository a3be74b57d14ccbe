"""Reads and writes LoRA adapters in the format of Hugging Face's PEFT."""

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mpt.data.hub_files import fetch, read_json
from mpt.errors import require
from mpt.models.config import EXPERTS_GATE_UP, Adapter
from mpt.models.families.experts import MODULE as EXPERTS_MODULE
from mpt.models.families.stored import Shapes
from mpt.models.files import StoredReader, TensorFiles
from mpt.models.fingerprint import Fingerprint, take_fingerprint
from mpt.models.imported import ImportedAdapter
from mpt.models.lora_targets import EXPERT_PARAMETERS, target_groups
from mpt.models.pretrained import Pretrained, whole_shapes
from mpt.models.vocabulary import EMBEDDING, HEAD, ResizedVocabulary
from mpt.parallel.axis import Axis
from mpt.parallel.shards import Shard
from mpt.parallel.weights import PatchedWeights, StoredShards, write_safetensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
# These fields change the computation. Other variants of LoRA bring tensors of their own, which are refused too.
REFUSED_FIELDS = ("use_dora", "layer_replication", "alora_invocation_tokens")
# When gate_proj and up_proj name fused experts, PEFT doubles the rank and alpha of the parameters that match this.
GATE_UP_PATTERN = r".*\.gate_up_proj"
# Other values of init_lora_weights, such as PiSSA, rewrite the base model's weights.
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
MAX_RANK = 1 << 16
MAX_ALPHA = 1 << 24

# These are the endings of the names under which PEFT stores the embedding and the vocabulary head.
# It saves a whole copy if the module is in `modules_to_save`, or if it was resized or adapted.
_OWN_COPIES = ("modules_to_save.weight", "weight")
_BASE_COPIES = ("base_layer.weight", "token_adapter.base_layer.weight", "original_module.weight")
_FACTORS = {EMBEDDING: ("lora_embedding_A", "lora_embedding_B"), HEAD: ("lora_A.weight", "lora_B.weight")}
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


class PeftAdapter(ImportedAdapter):
    """A hub id or folder with a LoRA adapter for `base`."""

    def __init__(self, path: str, base: Pretrained) -> None:
        self.path = path
        fields = _read_config(path)

        def rename(key: str) -> str:
            return base.family.name_in_memory(key.removeprefix(PREFIX))

        self.files = TensorFiles(path, (WEIGHTS_FILE, "adapter_model.bin"), rename)
        self.files.require_floats()
        self.adapter = _describe_adapter(self.files, fields, base)
        self.scores = self.files.rows("score.weight")
        self._vocabulary = _AdaptedVocabulary(self.files, fields, base, self.adapter.scale)
        self.origin = base.with_vocabulary(self._vocabulary.rows, self._vocabulary.is_tied)

        all_shapes = whole_shapes(base.config, self.scores, self.adapter)
        norms = self._saved_norms(all_shapes)
        self.whole_tensors = (*self._vocabulary.changed, *norms)

        shapes = {name: shape for name, shape in all_shapes.items() if _is_adapter_tensor(name) or name in norms}
        stored = base.family.stored_tensors(shapes, base.config, fused=True)
        reader = StoredReader(self.files, stored, shapes, ignored=tuple(self._vocabulary.tensors))
        vocabulary = ResizedVocabulary(self._vocabulary, self._vocabulary.rows)
        self.weights = PatchedWeights(reader, dict.fromkeys(self._vocabulary.changed, vocabulary))

    @property
    def has_tokenizer(self) -> bool:
        """Whether the adapter changed the embedding or the head, and comes with the tokenizer for them."""
        return bool(self._vocabulary.changed and fetch(self.files.path, "tokenizer_config.json", required=False))

    def fingerprint(self, ranks: Axis) -> Fingerprint:
        return take_fingerprint(self.files, ranks)

    def _saved_norms(self, shapes: Shapes) -> list[str]:
        """mpt's names for the weights and biases of the norms that were in `modules_to_save`."""
        norms = {name: shape for name, shape in shapes.items() if _module_of(name).endswith("norm")}
        stored = self.origin.family.stored_tensors(norms, self.origin.config)
        return [tensor.members[0] for tensor in stored if f"{_module_of(tensor.name)}.weight" in self.files.shapes]


def export_adapter(weights: StoredShards, adapter: Adapter, origin: Pretrained, base: str, folder: Path) -> None:
    """`weights` are the factors and the modules that trained in full. `base` is the path of the adapted model."""
    family = origin.family
    tensors = {}
    for stored in family.stored_tensors(weights.shapes, origin.config, fused=True):
        tensors[stored.name] = stored.join([weights.whole(member, torch.float32) for member in stored.members])
    is_classifier = "score.weight" in weights.shapes
    is_tied = origin.config.tied_embeddings and EMBEDDING in weights.shapes and not is_classifier
    if is_tied:
        # PEFT stores a tied head as well.
        tensors["lm_head.weight"] = weights.whole(EMBEDDING)

    modules_to_save = list(dict.fromkeys(_module_of(name) for name in tensors if ".lora_" not in name))
    fields = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if is_classifier else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        **_target_fields(adapter, origin),
        "modules_to_save": modules_to_save or None,
        "fan_in_fan_out": family.transposed,
    }
    if is_tied:
        fields["ensure_weight_tying"] = True

    folder.mkdir(parents=True, exist_ok=True)
    prefixed = {PREFIX + name: tensor for name, tensor in tensors.items()}
    write_safetensors(prefixed, folder / WEIGHTS_FILE, {"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2))


def _target_fields(adapter: Adapter, origin: Pretrained) -> dict[str, Any]:
    """The fields of PEFT's config that say what is adapted."""
    family = origin.family
    is_everywhere = len(adapter.layers) == origin.config.num_layers
    modules = [name for name, members in family.block.items() if members in adapter.groups]
    fields: dict[str, Any] = {"target_modules": modules, "layers_to_transform": None}
    if modules and not is_everywhere:
        fields["layers_to_transform"] = adapter.layers
    if origin.is_multimodal:
        # A vision tower can have projections of the same names.
        fields["exclude_modules"] = f"({'|'.join(map(re.escape, family.vision_prefixes))}).*"
    parameters = [name for name, members in EXPERT_PARAMETERS.items() if members in adapter.groups]
    if parameters and not is_everywhere:
        # `layers_to_transform` does not apply to parameters.
        depths = [depth for depth in origin.config.moe_specs if depth in adapter.layers]
        parameters = [family.block_name(depth) + name for depth in depths for name in parameters]
    if parameters:
        fields["target_parameters"] = parameters
    if adapter.doubles_gate_up:
        fields |= _doubled_patterns(adapter.rank, adapter.alpha)
    return fields


def _doubled_patterns(rank: int, alpha: float) -> dict[str, dict[str, float]]:
    return {"rank_pattern": {GATE_UP_PATTERN: 2 * rank}, "alpha_pattern": {GATE_UP_PATTERN: 2 * alpha}}


def _read_config(path: str) -> dict[str, Any]:
    fields = read_json(path, CONFIG_FILE)
    require(fields.get("peft_type") == "LORA", f"{path} has peft_type={fields.get('peft_type')}, not LORA.")
    for field in REFUSED_FIELDS:
        require(not fields.get(field), f"{path} has {field}={fields.get(field)}, which mpt does not support.")
    initialization = fields.get("init_lora_weights", True)
    require(
        initialization in SUPPORTED_INITIALIZATIONS,
        f"{path} has init_lora_weights={initialization}, which mpt does not support.",
    )
    rank = fields.get("r")
    require(type(rank) is int and 0 < rank <= MAX_RANK, f"{path} has r={rank}, which must be from 1 to {MAX_RANK:,}.")
    alpha = fields.get("lora_alpha")
    is_number = isinstance(alpha, int | float) and abs(alpha) <= MAX_ALPHA
    require(is_number, f"{path} has lora_alpha={alpha}, which must be a number up to {MAX_ALPHA:,}.")
    doubled = _doubled_patterns(fields["r"], fields["lora_alpha"])
    # With rsLoRA, doubling both would change the scale.
    if fields.get("use_rslora") or any(fields.get(field) != pattern for field, pattern in doubled.items()):
        for field in doubled:
            require(not fields.get(field), f"{path} has {field}={fields.get(field)}, which mpt does not support.")
    return fields


def _describe_adapter(files: TensorFiles, fields: dict[str, Any], base: Pretrained) -> Adapter:
    """The names of the stored factors say which layers and modules are adapted."""
    block = re.escape(base.family.trunk_prefix + base.family.block_prefix)
    factor_name = re.compile(block + r"(?P<depth>\d{1,9})\.(?P<module>.+)\.lora_A\.weight")
    factors = list(filter(None, map(factor_name.fullmatch, files.shapes)))
    layers = tuple(sorted({int(factor["depth"]) for factor in factors}))
    require(layers and layers[-1] < base.config.num_layers, f"{files.path} is not an adapter for {base.path}.")
    groups = target_groups(base, layers, list({_adapted_name(files, factor, base) for factor in factors}))
    alpha = fields["lora_alpha"]
    if fields.get("use_rslora"):
        # Rank-stabilized LoRA divides alpha by the square root of the rank, and `Adapter.scale` by the rank.
        alpha *= math.sqrt(fields["r"])
    doubles_gate_up = bool(fields.get("rank_pattern")) and EXPERTS_GATE_UP in groups
    return Adapter(fields["r"], alpha, groups, layers, doubles_gate_up)


def _adapted_name(files: TensorFiles, factor: re.Match[str], base: Pretrained) -> str:
    """The name in a block of the module or parameter that a stored `lora_A` adapts."""
    module = factor["module"]
    require(
        base.family.block.get(module) != ("mlp.router",),
        f"{files.path} adapts the router, which mpt keeps frozen under LoRA. Merge it with PEFT, and set model.path.",
    )
    require(
        not re.search(r"\.experts\.\d", module),
        f"{files.path} has factors for each expert by itself. Load it with PEFT on transformers 5, and save it again.",
    )
    moe = base.config.moe_specs.get(int(factor["depth"]))
    if not (moe and module.startswith(EXPERTS_MODULE)):
        return module
    # The names of a parameter's factors do not say which it is, but their shapes do.
    inputs = files.shapes[factor[0]][1:]
    outputs = files.rows(factor[0].replace(".lora_A.", ".lora_B."))
    gate_up, down = EXPERT_PARAMETERS
    return gate_up if (*inputs, outputs) == (moe.hidden_size, 2 * moe.ffn_size) else down


def _is_adapter_tensor(name: str) -> bool:
    return name.endswith(("lora_A", "lora_B", "score.weight"))


def _module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


@dataclass(frozen=True)
class _Changes:
    """The names of the adapter's tensors that change the embedding, or those that change the head."""

    copy: str | None = None
    """A matrix that takes the place of the base model's."""
    factors: tuple[str, ...] = ()
    """LoRA's A and B, whose product is added."""
    token_rows: str | None = None
    """Rows that take the place of those of `tokens`."""
    tokens: tuple[int, ...] = ()


class _AdaptedVocabulary:
    """A weight source for the embedding and the vocabulary head, with the adapter's changes to them merged in.

    `fields` are the adapter's config, and `scale` is the factor on the product of LoRA's A and B.
    """

    def __init__(self, files: TensorFiles, fields: dict[str, Any], base: Pretrained, scale: float) -> None:
        self.files = files
        self.fields = fields
        self.base = base
        self.scale = scale
        (embedding_module,) = (theirs for theirs, ours in base.family.trunk.items() if ours == "embedding")
        self.modules = {EMBEDDING: base.family.trunk_prefix + embedding_module, HEAD: "lm_head"}
        self.tensors: set[str] = set()
        """The names in `files` that belong to the embedding or the head."""

        embedding = self._find_changes(EMBEDDING)
        head = self._find_changes(HEAD)
        self.is_tied = False
        if base.config.tied_embeddings:
            embedding, head = self._share_changes(embedding, head)
            self.is_tied = self._stay_tied(embedding, head)
        matrices = {EMBEDDING: embedding} if self.is_tied else {EMBEDDING: embedding, HEAD: head}
        self.changed = {name: changes for name, changes in matrices.items() if changes != _Changes()}
        """The matrices that differ from the base model's. Only these can be read from here."""

        copies = [changes.copy for changes in self.changed.values() if changes.copy]
        self.rows = files.rows(copies[0]) if copies else base.config.vocab_size
        for name, changes in self.changed.items():
            self._check_shapes(name, changes)

    def fill(self, shard: Shard) -> None:
        if shard.data.is_meta:
            return
        changes = self.changed[shard.name]
        rows, columns = shard.index
        values = torch.empty(shard.data.shape)
        if changes.copy:
            values.copy_(self.files.open(changes.copy)[rows, columns])
        else:
            untied_base = self.base.with_vocabulary(self.rows, tied_embeddings=False)
            untied_base.weights().fill(replace(shard, data=values))
        if changes.factors:
            down, up = (self.files.open(name)[:].float() for name in changes.factors)
            if shard.name == EMBEDDING:
                # An embedding is stored `[in, out]`, so the product of its factors is transposed.
                down, up = up.T, down.T
            values.addmm_(up[rows], down[:, columns], alpha=self.scale)
        if changes.token_rows:
            for token, row in zip(changes.tokens, self.files.open(changes.token_rows)[:], strict=True):
                if rows.start <= token < rows.stop:
                    values[token - rows.start] = row[columns]
        shard.data.copy_(values)

    def _find_changes(self, matrix: str) -> _Changes:
        module = self.modules[matrix]
        copies = self._claim_tensors(module, *_OWN_COPIES, *_BASE_COPIES)
        factors = self._claim_tensors(module, *_FACTORS[matrix])
        token_rows = self._claim_tensors(module, _TOKEN_ROWS)
        changes = _Changes(copy=copies[0] if copies else None, factors=factors)
        if token_rows:
            return replace(changes, token_rows=token_rows[0], tokens=self._trained_tokens(module))
        return changes

    def _claim_tensors(self, module: str, *endings: str) -> tuple[str, ...]:
        """Returns the module's tensors with these endings that are in the files, and adds them to `tensors`."""
        names = (f"{module}.{ending}" for ending in endings)
        present = tuple(name for name in names if name in self.files.shapes)
        self.tensors.update(present)
        return present

    def _trained_tokens(self, module: str) -> tuple[int, ...]:
        tokens = self.fields.get("trainable_token_indices")
        if isinstance(tokens, dict):
            # A tied head has no entry of its own, and takes the embedding's.
            own = [each for name, each in tokens.items() if module.endswith(name)]
            tokens = next(iter(own or tokens.values()), None)
        is_valid = isinstance(tokens, list) and all(type(token) is int and token >= 0 for token in tokens)
        require(is_valid, f"{self.files.path} must list its token ids in trainable_token_indices.")
        return tuple(tokens or ())

    def _share_changes(self, embedding: _Changes, head: _Changes) -> tuple[_Changes, _Changes]:
        """With tied embeddings, what replaces the base model's matrix or its rows applies to both of its uses."""
        shared = [each.copy for each in (embedding, head) if each.copy and each.copy.endswith(_BASE_COPIES)]
        if shared:
            embedding = replace(embedding, copy=embedding.copy or shared[0])
            head = replace(head, copy=head.copy or shared[0])
        if not head.token_rows and not self._is_trained_untied(HEAD):
            head = replace(head, token_rows=embedding.token_rows, tokens=embedding.tokens)
        return embedding, head

    def _is_trained_untied(self, matrix: str) -> bool:
        """PEFT trains a module in `modules_to_save` as a copy of its own, unless it is told to keep the tie."""
        saved = self.fields.get("modules_to_save")
        names = tuple(map(str, saved)) if isinstance(saved, list) else ()
        return self.modules[matrix].endswith(names) and not self.fields.get("ensure_weight_tying")

    def _stay_tied(self, embedding: _Changes, head: _Changes) -> bool:
        if embedding.factors or head.factors or any(map(self._is_trained_untied, self.modules)):
            return False
        return self._are_equal(embedding.copy, head.copy) and self._are_equal(embedding.token_rows, head.token_rows)

    def _are_equal(self, first: str | None, second: str | None) -> bool:
        if first == second:
            return True
        return first is not None and second is not None and self.files.are_equal(first, second)

    def _check_shapes(self, matrix: str, changes: _Changes) -> None:
        path = self.files.path
        require(len(changes.factors) != 1, f"{path} has only one of the two factors of {self.modules[matrix]}.")
        require(max(changes.tokens, default=0) < self.rows, f"{path} trains tokens that its embedding has no row for.")
        width = self.base.config.embedding_size or self.base.config.hidden_size
        expected = {}
        if changes.copy:
            expected[changes.copy] = [self.rows, width]
        if changes.token_rows:
            expected[changes.token_rows] = [len(changes.tokens), width]
        if changes.factors:
            down, up = changes.factors
            inputs, outputs = (self.rows, width) if matrix == EMBEDDING else (width, self.rows)
            expected[down] = [self.fields["r"], inputs]
            expected[up] = [outputs, self.fields["r"]]
        for name, shape in expected.items():
            found = list(self.files.shapes[name])
            require(found == shape, f"{path}: {name} has shape {found}, not {shape}.")
