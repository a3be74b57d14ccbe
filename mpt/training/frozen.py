"""A checkpoint's record of the weights that did not train, which it leaves out."""

from dataclasses import dataclass
from typing import Any

import torch

from mpt.errors import require
from mpt.models.config import Adapter, GPTConfig
from mpt.models.pretrained import Pretrained
from mpt.parallel.weights import RandomWeights, WeightSource


@dataclass(frozen=True)
class FrozenBase:
    path: str
    fingerprint: str
    frozen_layers: int
    adapter: Adapter | None
    seed: int | None
    """Set if the weights were drawn at random, on a `device` of this type."""
    device: str | None

    @staticmethod
    def from_json(fields: dict[str, Any] | None) -> "FrozenBase | None":
        if fields and (saved := fields["adapter"]):
            groups, layers = tuple(map(tuple, saved["groups"])), tuple(saved["layers"])
            fields = fields | {"adapter": Adapter(saved["rank"], saved["alpha"], groups, layers)}
        return FrozenBase(**fields) if fields else None

    def weights(self, config: GPTConfig, scores: int, path: str | None = None) -> WeightSource:
        """`path` is where the base is now, if it has moved."""
        if self.seed is not None:
            return RandomWeights(self.seed, config.init_std, torch.device(str(self.device)))
        origin = Pretrained(path or self.path)
        require(origin.fingerprint == self.fingerprint, _changed(origin.path))
        return origin.weights(scores, new_score=scores > 0)


def require_same_base(role: str, saved: FrozenBase | None, current: FrozenBase | None) -> None:
    trained = [base and (base.frozen_layers, base.adapter) for base in (saved, current)]
    require(
        trained[0] == trained[1],
        f"The checkpoint's {role} trained other tensors than this run would. Keep lora.* and "
        "model.num_layers_unfrozen as they were, or start from its export with model.path.",
    )
    if saved and current:
        sources = [(base.fingerprint, base.seed, base.device) for base in (saved, current)]
        require(sources[0] == sources[1], _changed(current.path))


def _changed(path: str) -> str:
    return f"The checkpoint holds only what trained, and the weights of {path} are not the ones that it was trained on."
