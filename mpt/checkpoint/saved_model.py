"""One of a checkpoint's models, as whole tensors on a CPU."""

import os
from pathlib import Path
from typing import Any

import torch

from mpt.checkpoint.frozen import FrozenBase
from mpt.checkpoint.model_source import open_model
from mpt.checkpoint.reading import Checkpoint
from mpt.errors import UsageError, require, require_choice
from mpt.models.carried import CarriedRecord, CarriedTensors
from mpt.models.dtypes import stays_fp32
from mpt.models.export import MergedWeights
from mpt.models.families.stored import Shapes
from mpt.models.pretrained import Pretrained, whole_shapes
from mpt.parallel.axis import Axis
from mpt.parallel.layers import ALONE
from mpt.parallel.weights import RandomWeights, WeightSource


class SavedModel:
    """`role` defaults to the job's main model. `base` is where the model that it started from has moved to."""

    def __init__(self, source: Path, role: str | None = None, base: str | None = None, ranks: Axis = ALONE) -> None:
        """All of `ranks` call this. Each can then read any tensor."""
        checkpoint = Checkpoint(source)
        self.checkpoint = checkpoint
        roles = checkpoint.state["optimizers"]
        self._settings: dict[str, Any] = checkpoint.state.get("settings", {})
        self.role = role or next(iter(roles))
        require_choice("role", self.role, roles)
        self.origin = Pretrained(source / self.role)
        self.base = FrozenBase.from_json(roles[self.role].get("base"))
        self.base_path = base or (self.base.path if self.base else None)
        self._moved_to = base
        self._carried = CarriedRecord.read(source / self.role)
        self.dtype: torch.dtype = self.origin.hf_config.dtype
        """fp32, unless the start and the run were of one 16-bit type and no adapter trained."""
        checkpoint.share_headers(ranks, f"{self.role}.weight.*")
        trained = checkpoint.tensors(f"{self.role}.weight")
        config = self.origin.config
        if self.origin.hf_config.architectures == [self.origin.family.causal_lm_class]:
            trained.shapes.pop("score.weight", None)  # An actor's value head.
        self.scores = trained.shapes.get("score.weight", (0,))[0]
        frozen = self.base.weights(config, self.scores, base, ranks) if self.base else trained
        adapter = self.base.adapter if self.base else None
        self.weights = MergedWeights(whole_shapes(config, self.scores), trained, frozen, adapter)

    @property
    def start_path(self) -> str | None:
        """The folder or hub id that the model started from."""
        return self.base_path or self._settings.get(f"{self.role}.path") or self._settings.get("model.path")

    @property
    def inputs(self) -> dict[str, str | None]:
        """What an export reads besides the checkpoint, by the key that names it."""
        return {"base" if self.base else "model.path": self.start_path}

    def carried_tensors(self) -> CarriedTensors | None:
        return self._carried.open(self._moved_to) if self._carried else None

    def starting_weights(self) -> tuple[WeightSource, Shapes]:
        """The weights before training, and the tensors that they cover. A UsageError says why they are not at hand."""
        shapes = {name: shape for name, shape in self.weights.shapes.items() if not stays_fp32(name)}
        shapes.pop("score.weight", None)
        if self.base:
            return self.weights.base, shapes
        if self._settings.get("model.random_init") and self.start_path == self._settings["model.path"]:
            require(self.checkpoint.state.get("device") == "cpu", "the run's random start cannot be drawn again.")
            return RandomWeights(self._settings["train.seed"], self.origin.config.init_std), shapes
        start = open_model(_local_folder(str(self.start_path)), None).with_vocabulary(self.origin.config.vocab_size)
        require(whole_shapes(start.config, self.scores) == self.weights.shapes, f"{start.path} has changed.")
        return start.weights(self.scores, new_score=self.scores > 0), shapes


def _local_folder(path: str) -> Path:
    """`path` itself, or the hub cache's copy of it. A measurement is not worth a download."""
    folder = os.path.expanduser(path)
    if os.path.isdir(folder):
        return Path(folder)
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(path, "config.json")
    except ValueError:  # It is not a hub id.
        config = None
    if not isinstance(config, str):
        raise UsageError(f"{path}, which the run started from, is not on this machine.")
    return Path(config).parent
