"""Checks a folder of new weights before any of the old ones change."""

from dataclasses import replace
from pathlib import Path

from mpt.errors import require
from mpt.models.files import read_json
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import INDEX_FILE, WEIGHTS_FILE, Pretrained
from mpt.parallel.weights import WeightSource


def checked_weights(model: GPTModel, weights_dir: str, path: str) -> WeightSource:
    """Every rank calls this, and a fault on one is a UsageError on all."""
    try:
        source, fault = _open(model, Path(weights_dir).expanduser().resolve(), path), None
    except Exception as error:  # Whatever a broken folder causes, the old weights must go on serving.
        fault = f"Cannot reload from {path!r}: {error}"
    fault = next(filter(None, model.layout.replica.gather_objects(fault)), None)
    require(not fault, str(fault))
    return source


def _open(model: GPTModel, root: Path, path: str) -> WeightSource:
    def confined(file: Path) -> Path:
        require(file.resolve().is_relative_to(root), "it leads outside server.weights_dir.")
        return file.resolve()

    folder = confined(root / path)
    require(folder.is_dir(), "there is no such folder under server.weights_dir.")
    for file in folder.iterdir():
        confined(file)
    # The loader would also take pickled weights, which a request must never get to.
    index = read_json(str(folder), INDEX_FILE, required=False)
    for name in set(index.get("weight_map", {}).values()) or [WEIGHTS_FILE]:
        require(name.endswith(".safetensors"), f"{name} is not a safetensors file.")
        require(confined(folder / name).is_file(), f"it has no {name}.")
    origin = Pretrained(folder)
    config = replace(origin.config, eos_ids=model.config.eos_ids, init_std=model.config.init_std)
    changed = [name for name, value in vars(config).items() if value != getattr(model.config, name)]
    require(not changed, f"its config differs from the served model's in {', '.join(changed)}.")
    return origin.weights()
