"""The files of a Hugging Face folder or hub repository, and slices of the tensors in them."""

import hashlib
import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpt.errors import UsageError, require
from mpt.models.families.family import Shapes, Stored
from mpt.parallel.shards import Shard
from mpt.parallel.weights import open_safetensors

HUB_ADVICE = "Check the spelling and the connection. A gated or private model needs access, and `hf auth login`."


def fetch(path: str, filename: str, required: bool = True) -> Path | None:
    """A file of a folder or of a hub repository."""
    from transformers.utils import cached_file

    path = os.path.expanduser(path)
    require(not os.path.isfile(path), f"{path} is a file. Name the model's folder.")
    try:
        found = cached_file(path, filename, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        # The hub's rules for ids would not help someone who mistyped a folder.
        is_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path)
        cause = f": {str(error).strip().splitlines()[0]} {HUB_ADVICE}" if is_id else f" (looked from {Path.cwd()})."
        raise UsageError(f"{path} is neither a folder nor a model that the hub will serve{cause}") from None
    unserved = "" if os.path.isdir(path) else f" It is no folder, so the hub was asked. {HUB_ADVICE}"
    require(found or not required, f"{path} has no {filename}.{unserved}")
    return Path(found) if found else None


def read_json(path: str, filename: str, required: bool = True) -> dict[str, Any]:
    file = fetch(path, filename, required)
    try:
        return json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise UsageError(f"{file} is not valid JSON: {error}") from None


class TensorFiles:
    """The tensors of the first of `filenames` that exists, alone or as an index of several files."""

    def __init__(self, path: str, filenames: tuple[str, ...], rename: Callable[[str], str]) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str] | Tensor] = {}
        for file in _find_files(path, filenames):
            if file.suffix == ".safetensors":
                opened = open_safetensors(file)
                for key in opened.keys():  # noqa: SIM118
                    self._places[rename(key)] = file, key
                    self.shapes[rename(key)] = tuple(opened.get_slice(key).get_shape())
            else:
                for key, tensor in _load_pickled(file).items():
                    self._places[rename(key)], self.shapes[rename(key)] = tensor, tuple(tensor.shape)

    def open(self, name: str) -> Any:
        """A lazy slice. A safetensors file is mapped for one read, so that its pages do not stay in this process."""
        place = self._places[name]
        return place if isinstance(place, Tensor) else open_safetensors(place[0]).get_slice(place[1])

    def fingerprint(self, ignored: tuple[str, ...] = ()) -> str:
        """A hash of each tensor's first values: cheap, and changed by any training."""
        digest = hashlib.sha256()
        for name in sorted(self.shapes):
            if self.shapes[name] and not name.endswith(ignored):
                digest.update(self.open(name)[:8].float().numpy().tobytes())
        return digest.hexdigest()


class StoredReader:
    """Fills shards from `stored`, whose names and shapes it checks. A tensor that is not among them is zero."""

    def __init__(self, files: TensorFiles, stored: Iterable[Stored], shapes: Shapes, ignored: tuple[str, ...]) -> None:
        """Tensors in the files that are not `stored` are refused, unless their names have an `ignored` ending."""
        self.files, self.shapes = files, shapes
        self.owners: Mapping[str, Stored] = {member: tensor for tensor in stored for member in tensor.members}
        for tensor in self.owners.values():
            require(tensor.name in files.shapes, f"{files.path} lacks the tensor {tensor.name}.")
            wanted, found = list(tensor.shape(shapes)), list(files.shapes[tensor.name])
            require(found == wanted, f"{files.path}: {tensor.name} has shape {found}, but the config needs {wanted}.")
        unread = files.shapes.keys() - {tensor.name for tensor in self.owners.values()}
        unknown = sorted(name for name in unread if not name.endswith(ignored))
        require(not unknown, f"{files.path} has tensors that its config does not explain: {', '.join(unknown[:5])}.")

    def fill(self, shard: Shard) -> None:
        if tensor := self.owners.get(shard.name):
            shard.data.copy_(tensor.read(self.files.open(tensor.name), shard.name, shard.index, self.shapes))
        else:
            shard.data.zero_()


def _find_files(path: str, filenames: tuple[str, ...]) -> list[Path]:
    for filename in filenames:
        if single := fetch(path, filename, required=False):
            return [single]
        if index := read_json(path, f"{filename}.index.json", required=False):
            names = sorted(set(index.get("weight_map", {}).values()))
            is_local = names and all(Path(name).name == name for name in names)
            require(is_local, f"The weight_map of {path}/{filename}.index.json must name files beside it.")
            return [fetch(path, name) or Path() for name in names]
    raise UsageError(f"{path} has no {' and no '.join(filenames)}.")


def _load_pickled(file: Path) -> dict[str, Tensor]:
    try:
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, ValueError, LookupError):
        content = None
    is_plain = isinstance(content, dict) and all(isinstance(tensor, Tensor) for tensor in content.values())
    require(is_plain, f"{file} is damaged, or holds more than named tensors. mpt runs no pickled code.")
    return {key: tensor.detach() for key, tensor in content.items()}
