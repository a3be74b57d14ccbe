"""A trainer's weights on their way to a server: each rank's shards as it computes with them, with no adapter merged.

Merging in 16 bits would round most of a small update away. What is frozen goes into a folder of its own, once.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mpt.models.config import Adapter
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import weight_holders
from mpt.parallel.shards import model_parts
from mpt.parallel.weights import StoredShards, save_shards, unique_weights

MANIFEST_FILE = "mpt_snapshot.json"
_FOLDER_NAME = re.compile(r"mpt_weights_(\d+|frozen_[0-9a-f]{32})")
_SHARD_FILE = "mpt_shards_{}.safetensors"


@dataclass(frozen=True)
class Manifest:
    run: str
    """Tells one trainer's weights from others that have the same version."""
    ranks: int
    config: dict[str, Any]
    adapter: Adapter | None
    frozen: str | None
    """The name of the neighbouring folder that holds the frozen weights. Its contents never change."""

    @staticmethod
    def read(folder: Path) -> "Manifest":
        fields = _with_tuples(json.loads((folder / MANIFEST_FILE).read_bytes()))
        adapter = fields.pop("adapter")
        return Manifest(**fields, adapter=Adapter(**adapter) if adapter else None)

    def shards(self, folder: Path, confine: Callable[[Path], Path]) -> StoredShards:
        return StoredShards(confine(folder / _SHARD_FILE.format(rank)) for rank in range(self.ranks))


class SnapshotWriter:
    """All ranks that hold the model make the same calls, and all must see `root`."""

    def __init__(self, model: GPTModel, root: Path) -> None:
        self.model = model
        self.root = root
        self._holders = weight_holders(model)
        self.run = self._new_id()
        self._frozen_folders: dict[tuple[int, Adapter | None], str] = {}
        self._folders: list[str] = []
        """The folders of the last two snapshots."""

    def write(self, version: int) -> str:
        """Returns the name of the snapshot's folder, once it is complete."""
        model, name = self.model, f"mpt_weights_{version}"
        parts = model_parts(model, model.layout.tp)
        tensors = {part.name for part in parts}
        frozen_folder = None
        if model.frozen_layers is not None:
            frozen = {part.name for part in parts if not part.parameter.requires_grad}
            frozen_folder = self._write_frozen(model.frozen_layers, frozen)
            tensors -= frozen
        self._write_shards(name, tensors)
        if model.layout.world.is_first:
            manifest = Manifest(self.run, self._holders.ranks.size, asdict(model.config), model.adapter, frozen_folder)
            (self.root / name / MANIFEST_FILE).write_text(json.dumps(asdict(manifest)))
        model.layout.world.barrier()
        self._folders = [*self._folders[-1:], name]
        return name

    def remove_old(self) -> None:
        """The snapshot before the last stays, since a server that restarted may be loading it."""
        if not self.model.layout.world.is_first:
            return
        kept = {*self._folders, *self._frozen_folders.values()}
        for folder in self.root.iterdir():
            if _FOLDER_NAME.fullmatch(folder.name) and folder.name not in kept and not folder.is_symlink():
                _remove_own_files(folder)

    def _write_frozen(self, frozen_layers: int, tensors: set[str]) -> str:
        key = frozen_layers, self.model.adapter
        if key not in self._frozen_folders:
            self._frozen_folders[key] = f"mpt_weights_frozen_{self._new_id()}"
            self._write_shards(self._frozen_folders[key], tensors)
        return self._frozen_folders[key]

    def _write_shards(self, name: str, tensors: set[str]) -> None:
        model, layout = self.model, self.model.layout
        if self._holders.is_writer:
            (self.root / name).mkdir(parents=True, exist_ok=True)
            shards = (shard for shard in unique_weights(model, layout, model.tied_weight) if shard.name in tensors)
            save_shards(shards, self.root / name / _SHARD_FILE.format(self._holders.ranks.rank))

    def _new_id(self) -> str:
        return self.model.layout.world.broadcast_object(uuid.uuid4().hex)


def _remove_own_files(folder: Path) -> None:
    own = [*folder.glob(MANIFEST_FILE), *folder.glob(_SHARD_FILE.format("*"))]
    for file in own:
        file.unlink()
    if own:
        # A folder in which someone has put other files stays.
        with contextlib.suppress(OSError):
            folder.rmdir()


def _with_tuples(value: Any) -> Any:
    """JSON has turned the configs' tuples into lists."""
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
