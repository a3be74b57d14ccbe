"""Replaces the served weights. A folder of new ones is checked before any of the old ones change."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mpt.errors import UsageError, require
from mpt.generation.engine import Engine
from mpt.generation.snapshot import MANIFEST_FILE, Manifest
from mpt.models.config import Adapter
from mpt.models.files import read_json
from mpt.models.pretrained import INDEX_FILE, WEIGHTS_FILE, Pretrained, whole_shapes
from mpt.models.tuning import add_adapter, remove_adapter
from mpt.parallel.shards import Shard
from mpt.parallel.weights import StoredShards, WeightSource, fill_weights

# These fields of a model's config do not affect what it computes.
FREE_FIELDS = ("eos_ids", "init_std")


@dataclass(frozen=True)
class NewWeights:
    source: WeightSource
    adapter: Adapter | None = None
    run: str | None = None
    frozen: str | None = None


class SnapshotWeights:
    """Leaves a tensor as it is if none of `stores` has it."""

    def __init__(self, stores: list[StoredShards]) -> None:
        self.stores = {name: store for store in stores for name in store.shapes}

    def fill(self, shard: Shard) -> None:
        if shard.name in self.stores:
            self.stores[shard.name].fill(shard)


class Reloader:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.model = engine, engine.model
        self.run: str | None = None
        """The id of the trainer that sent the weights in use, if one did."""
        self._frozen: str | None = None

    def reload(self, weights_dir: str, path: str, version: int) -> None:
        """Every rank calls this. A fault that one finds in the folder is a UsageError on all."""
        new = self._checked(Path(weights_dir).expanduser().resolve(), path)
        try:
            if new.adapter != self.model.adapter:
                self._replace_adapter(new)
            # In place, so that the CUDA graphs stay valid.
            fill_weights(self.model, self.model.layout, new.source)
        except UsageError as error:
            raise RuntimeError(f"Only a part of the new weights could be read: {error}") from None
        self.run, self._frozen = new.run, new.frozen
        self.engine.weights_changed(version)

    def _replace_adapter(self, new: NewWeights) -> None:
        # A graph holds the factors' addresses and their scale.
        self.engine.decoder.reset()
        remove_adapter(self.model)
        if new.adapter:
            add_adapter(self.model, new.adapter, new.source)

    def _checked(self, root: Path, path: str) -> NewWeights:
        try:
            new, fault = self._open(root, path), None
        except Exception as error:  # Whatever a broken folder causes, the old weights must go on serving.
            fault = f"Cannot reload from {path!r:.200}: {error}"
        fault = next(filter(None, self.model.layout.replica.gather_objects(fault)), None)
        require(not fault, str(fault))
        return new

    def _open(self, root: Path, path: str) -> NewWeights:
        folder = _confined(root, root / path)
        require(folder.is_dir(), "there is no such folder under server.weights_dir.")
        for file in folder.iterdir():
            _confined(root, file)
        if (folder / MANIFEST_FILE).exists():
            return self._open_snapshot(root, folder)
        return self._open_pretrained(root, folder)

    def _open_snapshot(self, root: Path, folder: Path) -> NewWeights:
        manifest = Manifest.read(folder)
        self._check_config(manifest.config)
        folders = [folder, root / manifest.frozen] if manifest.frozen else [folder]
        stores = [manifest.shards(each, lambda file: _confined(root, file)) for each in folders]
        found = {name: shape for store in stores for name, shape in store.shapes.items()}
        for name, shape in whole_shapes(self.model.config, adapter=manifest.adapter).items():
            require(found.get(name) == shape, f"its {name} has shape {found.get(name)}, not {shape}.")
        if manifest.frozen == self._frozen and manifest.adapter == self.model.adapter:
            # The frozen weights are in place already.
            stores = stores[:1]
        return NewWeights(SnapshotWeights(stores), manifest.adapter, manifest.run, manifest.frozen)

    def _open_pretrained(self, root: Path, folder: Path) -> NewWeights:
        # The loader would also take pickled weights, which a request must never get to.
        index = read_json(str(folder), INDEX_FILE, required=False)
        for name in set(index.get("weight_map", {}).values()) or [WEIGHTS_FILE]:
            require(name.endswith(".safetensors"), f"{name} is not a safetensors file.")
            require(_confined(root, folder / name).is_file(), f"it has no {name}.")
        origin = Pretrained(folder)
        if self.engine.tokenizer:
            origin = origin.fitted_to(self.engine.tokenizer)
        self._check_config(asdict(origin.config))
        return NewWeights(origin.weights())

    def _check_config(self, fields: Mapping[str, Any]) -> None:
        changed = self.model.config.changed_fields(fields, ignored=FREE_FIELDS)
        require(
            not changed,
            f"its config differs from the served model's in {', '.join(changed)}. "
            "Start the server from a model with the same config, such as an export of the run.",
        )


def _confined(root: Path, file: Path) -> Path:
    require(file.resolve().is_relative_to(root), "it leads outside server.weights_dir.")
    return file.resolve()
