"""Opens what a key such as `model.path` names: a Hugging Face model, a PEFT adapter, a checkpoint or a run."""

import copy
import functools
import os
from dataclasses import asdict, replace
from pathlib import Path

import torch
import xxhash

from mpt.checkpoint.continuity import FREE_ON_RESUME
from mpt.checkpoint.frozen import FrozenBase
from mpt.checkpoint.locating import SavedRole, find_saved_role, model_folder
from mpt.checkpoint.reading import Checkpoint
from mpt.data.hub_files import fetch, read_json
from mpt.data.tokenizer_files import CONFIG_FILE as TOKENIZER_CONFIG
from mpt.errors import UsageError, require
from mpt.models.fingerprint import Fingerprint
from mpt.models.imported import ImportedAdapter
from mpt.models.peft_format import CONFIG_FILE as ADAPTER_CONFIG
from mpt.models.peft_format import PeftAdapter
from mpt.models.pretrained import Pretrained, is_supported, whole_shapes
from mpt.models.vocabulary import ResizedVocabulary
from mpt.parallel.axis import Axis
from mpt.parallel.layers import ALONE
from mpt.parallel.shards import Shard
from mpt.parallel.weights import RandomWeights, StoredShards, WeightSource

SCORE = "score.weight"


def open_model(path: str | os.PathLike[str], ranks: Axis | None = ALONE) -> Pretrained:
    """The model at `path`, for `from_pretrained`. A run stands for its newest checkpoint.

    An adapter, and a checkpoint of a LoRA run, give their base model with the adapter in its `imported`.
    All of `ranks` call this, and share the work of verifying a checkpoint's weights. With None, none are read.
    """
    path = os.path.expanduser(path)
    saved = find_saved_role(path)
    if ranks:
        # A run that is still training may save another checkpoint while the ranks look.
        saved = ranks.broadcast_object(saved)
    if saved:
        return _open_checkpoint(saved, ranks)
    path = model_folder(path)
    return _open_adapter(path, ranks) if _is_adapter(path) else Pretrained(path)


def can_open(path: str) -> bool:
    """False for a Hugging Face model of a family that mpt does not have."""
    if find_saved_role(path):
        return True
    path = model_folder(path)
    return _is_adapter(path) or is_supported(path)


class CheckpointModel(Pretrained):
    """One of a checkpoint's models, without any adapter. Its `path` is the folder with that model's configs."""

    def __init__(self, saved: SavedRole, ranks: Axis | None) -> None:
        super().__init__(saved.folder / saved.role)
        self.tokenizer_path = str(saved.folder / "tokenizer")
        # The checkpoint holds none of these, and only records where they are.
        self.carried_prefixes = ()
        self._checkpoint = Checkpoint(saved.folder)
        self._group = f"{saved.role}.weight"
        # The optimizer's moments are neither verified nor read, so a user may have deleted them.
        self._checkpoint.files = {
            name: facts for name, facts in self._checkpoint.files.items() if name.startswith(f"{self._group}.")
        }
        if ranks:
            self._checkpoint.check_files(ranks)
            self._checkpoint.share_headers(ranks)
        self.frozen = FrozenBase.from_json(self._checkpoint.state["optimizers"][saved.role].get("base"))
        self.base = _open_base(self.frozen, self, ranks) if self.frozen and self.frozen.seed is None else None
        if self.scores:
            self.hf_config.num_labels = self.scores

    @functools.cached_property
    def trained(self) -> StoredShards:
        return self._checkpoint.tensors(self._group)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def scores(self) -> int:
        """An actor's value head does not count."""
        is_classifier = self.hf_config.architectures == [self.family.classifier_class]
        return self.trained.shapes[SCORE][0] if is_classifier else 0

    def fingerprint(self, ranks: Axis = ALONE) -> Fingerprint:
        """The manifest has the files' checksums already."""
        files = sorted(facts["xxh3"] for facts in self._checkpoint.files.values())
        base = (self.frozen.fingerprint, self.frozen.seed) if self.frozen else None
        digest = xxhash.xxh3_128_hexdigest(repr((files, base)).encode())
        return Fingerprint(f"{digest}:{digest}")

    def weights(self, scores: int = 0, new_score: bool = False) -> WeightSource:
        stored = self.stored_config
        require(new_score or not scores or self.scores, f"{self.path} is a language model, and has no score head.")
        missing = whole_shapes(stored, scores).keys() - self.trained.shapes.keys() - {SCORE}
        require(self.frozen or not missing, f"{self.path} is no language model: it lacks {min(missing, default='')}.")
        weights = _CheckpointWeights(self.trained, self._frozen_weights(scores), new_score)
        if self.config == stored:
            return weights
        return ResizedVocabulary(weights, stored.vocab_size, stored.tied_embeddings)

    def _frozen_weights(self, scores: int) -> WeightSource:
        if self.base:
            return self.base.weights(scores, new_score=scores > 0)
        if self.frozen and self.frozen.seed is not None:
            return RandomWeights(self.frozen.seed, self.config.init_std, torch.device(str(self.frozen.device)))
        return self.trained


class _CheckpointWeights:
    def __init__(self, trained: StoredShards, frozen: WeightSource, new_score: bool) -> None:
        self._trained = trained
        self._frozen = frozen
        self._new_score = new_score

    def fill(self, shard: Shard) -> None:
        if shard.name == SCORE and self._new_score:
            shard.data.zero_()
        elif shard.name in self._trained.shapes:
            self._trained.fill(shard)
        else:
            self._frozen.fill(shard)


class _CheckpointAdapter(ImportedAdapter):
    def __init__(self, model: CheckpointModel) -> None:
        assert model.frozen and model.frozen.adapter
        self.path = str(Path(model.path).parent)
        self.adapter = model.frozen.adapter
        self.scores = model.scores
        self.whole_tensors = model.frozen.unfrozen or ()
        self.weights = ResizedVocabulary(model.trained, model.config.vocab_size)
        self._fingerprint = model.fingerprint()
        # A base that was drawn at random has no files of its own.
        self.origin = copy.copy(model.base or model)
        # Training may have added a token that ends a turn.
        self.origin.generation_config = model.generation_config
        self.origin.config = replace(self.origin.config, eos_ids=model.config.eos_ids)
        self.origin.stored_config = replace(self.origin.stored_config, eos_ids=model.config.eos_ids)

    def fingerprint(self, ranks: Axis) -> Fingerprint:
        return self._fingerprint


def _open_checkpoint(saved: SavedRole, ranks: Axis | None) -> Pretrained:
    model = CheckpointModel(saved, ranks)
    has_adapter = model.frozen and model.frozen.adapter
    origin = _CheckpointAdapter(model).attached(model.tokenizer_path) if has_adapter else model
    origin.checkpoint = saved.folder
    return origin


def _open_base(frozen: FrozenBase, model: Pretrained, ranks: Axis | None) -> Pretrained:
    need = f"{Path(model.path).parent} holds only what trained, and needs the model that it started from"
    try:
        base = open_model(frozen.path, ranks)
    except UsageError as error:
        raise UsageError(f"{need}: {error} If that has moved, run mpt export with base=PATH.") from None
    if ranks:
        require(base.fingerprint(ranks) == frozen.fingerprint, f"{need}, but the weights of {base.path} have changed.")
    base = base.with_vocabulary(model.config.vocab_size, model.config.tied_embeddings)
    changed = ", ".join(base.config.changed_fields(asdict(model.config), ignored=FREE_ON_RESUME))
    # An adapter runs with its base's config. Other checkpoints have their own.
    require(not (frozen.adapter and changed), f"{need}, but the config.json of {base.path} has changed, in {changed}.")
    return base


def _is_adapter(path: str) -> bool:
    """A folder that holds both a model and an adapter counts as the model."""
    return not fetch(path, "config.json", required=False) and bool(fetch(path, ADAPTER_CONFIG, required=False))


def _open_adapter(path: str, ranks: Axis | None) -> Pretrained:
    name = read_json(path, ADAPTER_CONFIG).get("base_model_name_or_path")
    advice = f"Set model.path to its base model, and lora.path={path} in a training job or mpt eval."
    if not (name and isinstance(name, str)):
        raise UsageError(f"The adapter {path} does not name its base model. {advice}")
    try:
        require(find_saved_role(name) or not _is_adapter(model_folder(name)), f"{name} is an adapter too.")
        base = open_model(name, ranks)
        require(not base.imported, f"{name} has an adapter already.")
    except UsageError as error:
        raise UsageError(f"The base model of the adapter {path} cannot be opened: {error} {advice}") from None
    has_tokenizer = fetch(path, TOKENIZER_CONFIG, required=False)
    return PeftAdapter(path, base).attached(path if has_tokenizer else base.tokenizer_path)


def with_adapter(origin: Pretrained, path: str | None) -> Pretrained:
    """`origin` with the adapter that `lora.path` names, if it names one."""
    if path is None:
        return origin
    require(not origin.imported, "model.path brings an adapter already. Remove lora.path, or name a model without one.")
    adapter = PeftAdapter(path, origin)
    return adapter.attached(adapter.path if adapter.has_tokenizer else origin.tokenizer_path)
