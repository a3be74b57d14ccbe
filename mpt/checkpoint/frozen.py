"""A checkpoint's record of the weights that did not train, which it leaves out."""

from dataclasses import dataclass
from typing import Any

import torch

from mpt.errors import require
from mpt.models.config import Adapter, GPTConfig
from mpt.parallel.axis import Axis
from mpt.parallel.layers import ALONE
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
    unfrozen: tuple[str, ...] | None = None
    """The vocabulary tables and norms that trained nonetheless. Version 0.1 saved no such field."""

    @staticmethod
    def from_json(fields: dict[str, Any] | None) -> "FrozenBase | None":
        if not fields:
            return None
        # JSON has turned the tuples into lists.
        fields = dict(fields)
        if saved := fields["adapter"]:
            groups = tuple(map(tuple, saved["groups"]))
            fields["adapter"] = Adapter(**saved | {"groups": groups, "layers": tuple(saved["layers"])})
        if fields.get("unfrozen") is not None:
            fields["unfrozen"] = tuple(fields["unfrozen"])
        return FrozenBase(**fields)

    def weights(self, config: GPTConfig, scores: int, path: str | None = None, ranks: Axis = ALONE) -> WeightSource:
        """`path` is where the base is now, if it has moved. All of `ranks` call this, and check it between them."""
        if self.seed is not None:
            return RandomWeights(self.seed, config.init_std, torch.device(str(self.device)))
        from mpt.checkpoint.model_source import open_model  # The base may itself be a checkpoint.

        origin = open_model(path or self.path, ranks if ranks.size > 1 else None)
        origin = origin.with_vocabulary(config.vocab_size, config.tied_embeddings)
        require(origin.fingerprint(ranks) == self.fingerprint, _changed(origin.path))
        return origin.weights(scores, new_score=scores > 0)


def require_same_base(role: str, saved: FrozenBase | None, current: FrozenBase | None) -> None:
    require(
        _what_trains(saved) == _what_trains(current),
        f"The checkpoint's {role} trained other tensors than this run would. Keep lora.* and "
        "model.num_layers_unfrozen as they were, or start from its export with model.path.",
    )
    if saved and current:
        is_same = (current.fingerprint, current.seed, current.device) == (saved.fingerprint, saved.seed, saved.device)
        require(is_same, _changed(current.path))
        require(
            saved.unfrozen in (None, current.unfrozen),
            f"The checkpoint's {role} trained other embeddings or norms than this run would. "
            "Keep lora.path and the tokenizer as they were, or start from its export with model.path.",
        )


def _what_trains(base: FrozenBase | None) -> tuple[int, Adapter | None] | None:
    return (base.frozen_layers, base.adapter) if base else None


def _changed(path: str) -> str:
    return f"The checkpoint holds only what trained, and the weights of {path} are not the ones that it was trained on."
