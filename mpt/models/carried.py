"""The tensors of a published model that mpt does not run, such as a multi-token prediction layer or a vision tower.

They never load, and a checkpoint leaves them out. An export copies them from the model that the run started from.
"""

import json
import math
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from mpt.data.hub_files import fetch
from mpt.errors import UsageError, require
from mpt.models.fingerprint import hash_first_rows
from mpt.models.pretrained import Pretrained

RECORD_FILE = "carried.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class CarriedTensors:
    """They keep their type, unless they are quantized. Those become `dtype`, like the rest of the export."""

    def __init__(self, origin: Pretrained) -> None:
        self.origin = origin
        prefixes = origin.carried_prefixes
        self.names = sorted(name for name in origin.files.shapes if name.startswith(prefixes)) if prefixes else []

    def fingerprint(self) -> str:
        """They do not affect training, so a sample of each is enough to tell another model's."""
        files = self.origin.files
        return hash_first_rows(files, [name for name in self.names if files.shapes[name]])

    def nbytes(self, name: str, dtype: torch.dtype) -> int:
        shape = self.origin.files.shapes[name]
        no_rows = slice(0) if shape else ...
        return math.prod(shape) * self._read(name, no_rows, dtype).element_size()

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        everything = slice(None) if self.origin.files.shapes[name] else ...
        # A copy owns its memory, which the tensors of a pickled file may share.
        return self._read(name, everything, dtype).clone(memory_format=torch.contiguous_format)

    def copy_processor_files(self, folder: Path) -> None:
        """These say how to prepare an image or a video for the vision tower."""
        if not self.origin.is_multimodal:
            return
        for name in PROCESSOR_FILES:
            if file := fetch(self.origin.path, name, required=False):
                shutil.copyfile(file, folder / name)

    def _read(self, name: str, index: object, dtype: torch.dtype) -> Tensor:
        values = self.origin.files.open(name)[index]
        return values.to(dtype) if self.origin.files.is_quantized(name) else values


@dataclass(frozen=True)
class CarriedRecord:
    """Where a model's carried tensors are."""

    path: str
    fingerprint: str

    @staticmethod
    def of(origin: Pretrained) -> "CarriedRecord | None":
        tensors = CarriedTensors(origin)
        if tensors.names:
            return CarriedRecord(origin.absolute_path, tensors.fingerprint())
        # A model from a checkpoint passes on the record of the model that its run started from.
        return CarriedRecord.read(Path(origin.path))

    @staticmethod
    def read(folder: Path) -> "CarriedRecord | None":
        file = folder / RECORD_FILE
        return CarriedRecord(**json.loads(file.read_bytes())) if file.is_file() else None

    def write(self, folder: Path) -> None:
        (folder / RECORD_FILE).write_text(json.dumps(asdict(self)))

    def open(self, moved_to: str | None = None) -> CarriedTensors:
        path = moved_to or self.path
        need = f"An export copies the tensors that mpt does not train from {path}, which the model started from"
        advice = "If that model has moved, give mpt export its new place as base=PATH."
        try:
            tensors = CarriedTensors(Pretrained(path))
        except UsageError as error:
            raise UsageError(f"{need}: {error} {advice}") from None
        require(tensors.fingerprint() == self.fingerprint, f"{need}, and they have changed. {advice}")
        return tensors
