"""A trained LoRA adapter that a model starts with. It stays apart: added to 16-bit weights, much would be lost."""

import copy
from abc import ABC, abstractmethod

from mpt.config.model import LoraConfig
from mpt.errors import require
from mpt.models.config import Adapter
from mpt.models.fingerprint import Fingerprint
from mpt.models.lora_targets import target_groups
from mpt.models.pretrained import Pretrained, whole_shapes
from mpt.parallel.axis import Axis
from mpt.parallel.shards import Shard
from mpt.parallel.weights import PatchedWeights, WeightSource, read_whole


class ImportedAdapter(ABC):
    path: str
    adapter: Adapter
    origin: Pretrained
    """The base model, with the adapter's vocabulary."""
    scores: int
    """The outputs of the adapter's own score head, or 0."""
    whole_tensors: tuple[str, ...]
    """The tensors of the base that the adapter replaces."""
    weights: WeightSource

    @abstractmethod
    def fingerprint(self, ranks: Axis) -> Fingerprint:
        """All of `ranks` call this."""

    def attached(self, tokenizer_path: str) -> Pretrained:
        """The base model with this adapter as its `imported`."""
        origin = copy.copy(self.origin)
        origin.imported = self
        origin.tokenizer_path = tokenizer_path
        origin.checkpoint = None
        if self.scores:
            origin.hf_config = copy.deepcopy(origin.hf_config)
            origin.hf_config.num_labels = self.scores
        return origin

    def over(self, base: WeightSource, scores: int) -> WeightSource:
        """The weights of the adapted model, which has a head of `scores` outputs."""
        names = ["lora_A", "lora_B", *self.whole_tensors]
        if scores and self.scores:
            require(self.scores == scores, f"The head in {self.path} has {self.scores} outputs, not {scores}.")
            names.append("score.weight")
        return PatchedWeights(base, dict.fromkeys(names, self.weights))

    def check(self, config: LoraConfig, frozen_layers: int) -> None:
        """The adapter decides these keys, so they may only repeat what it says."""
        adapter = self.adapter
        groups = target_groups(self.origin, adapter.layers, config.targets) if config.targets else adapter.groups
        agreements = {
            "lora.rank": config.rank in (0, adapter.rank),
            "lora.alpha": config.alpha in (None, adapter.alpha),
            "lora.targets": groups == adapter.groups,
            "model.num_layers_unfrozen": frozen_layers <= adapter.layers[0],
        }
        for key, agrees in agreements.items():
            require(agrees, f"{key} disagrees with the adapter in {self.path}. Remove that key.")


class MergedAdapter:
    """A weight source for an export: the base's weights with the adapter's products added."""

    def __init__(self, imported: ImportedAdapter, base: WeightSource, scores: int) -> None:
        self._adapter = imported.adapter
        self._source = imported.over(base, scores)
        self._shapes = whole_shapes(imported.origin.config, scores, imported.adapter)

    def fill(self, shard: Shard) -> None:
        self._source.fill(shard)
        if factors := self._adapter.factors(shard.name):
            down, up = (read_whole(self._source, name, self._shapes[name]) for name in factors)
            rows, columns = shard.index
            shard.data.add_(up[rows] @ down[:, columns], alpha=self._adapter.scale)
