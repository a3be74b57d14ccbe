"""`mpt export`: from an mpt checkpoint, a Hugging Face model or Megatron weights, to either of the last two."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.interop.config import ExportConfig
from mpt.interop.megatron import MegatronWeights, check_expressible, holds_megatron, write_megatron
from mpt.models.export import MergedWeights, WholeWeights, export_model
from mpt.models.pretrained import Pretrained, whole_shapes
from mpt.parallel.weights import StoredShards
from mpt.training.checkpoint import MANIFEST, Checkpoint
from mpt.training.export import SavedModel, export_checkpoint
from mpt.training.files import publish, staging, sync, write_atomically

RECEIPT = "mpt_export.json"
Model = tuple[WholeWeights, Pretrained, torch.dtype, Tokenizer]


def convert(config: ExportConfig) -> Path:
    """Returns the output folder, which appears only once it is complete."""
    source, target = (Path(str(path)).expanduser() for path in (config.source, config.output))
    target = target.resolve()
    is_checkpoint, is_megatron = (source / MANIFEST).is_file(), holds_megatron(source)
    require(is_checkpoint or not (config.role or config.base), "role and base need an mpt checkpoint as source.")
    require(
        is_megatron or not (config.architecture or config.tokenizer),
        f"architecture and tokenizer are for Megatron weights, and source={source} holds none.",
    )
    require(
        not (source / "checkpoints").is_dir(),
        f"source={source} is a whole run. Name one of the folders in {source / 'checkpoints'}.",
    )
    _check_replaceable(target, source)
    if is_checkpoint:
        Checkpoint(source).check_files()
    folder = staging(target)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        if is_checkpoint and config.format == "hf":
            export_checkpoint(source, folder, config.role, config.base)
        else:
            read = _read_checkpoint if is_checkpoint else _read_megatron if is_megatron else _read_pretrained
            _write(read(source, config), config, folder)
        write_atomically(folder / RECEIPT, json.dumps(sorted(_listing(folder)), indent=1))
        _check_replaceable(target, source)
        publish(target)
    finally:
        for leftover in (folder, staging(folder)):
            shutil.rmtree(leftover, ignore_errors=True)
    return target


def _listing(folder: Path) -> Iterator[str]:
    return (str(path.relative_to(folder)) for path in folder.rglob("*") if path != folder / RECEIPT)


def _check_replaceable(target: Path, source: Path) -> None:
    require(not target.is_file(), f"output={target} is a file, not a folder.")
    require(not source.resolve().is_relative_to(target), f"output={target} holds the source. Choose another output.")
    try:
        written = json.loads((target / RECEIPT).read_bytes())
    except (OSError, ValueError):
        written = []
    foreign = next((name for name in _listing(target) if name not in written), None)
    require(not foreign, f"output={target} holds {foreign}, which mpt export did not write. Choose another output.")


def _read_checkpoint(source: Path, config: ExportConfig) -> Model:
    saved = SavedModel(source, config.role, config.base)
    return saved.weights, saved.origin, saved.origin.hf_config.dtype, Tokenizer.load(source / "tokenizer")


def _read_pretrained(source: Path, config: ExportConfig) -> Model:
    origin = Pretrained(source)
    require(config.format != "hf", f"source={source} is in Hugging Face format already. Set format=megatron.")
    check_expressible(origin)
    shapes = whole_shapes(origin.config, origin.scores)
    weights = MergedWeights(shapes, StoredShards(()), origin.weights(origin.scores), None)
    return weights, origin, origin.dtype, Tokenizer.load(source)


def _read_megatron(source: Path, config: ExportConfig) -> Model:
    require(
        config.architecture or (source / "config.json").is_file(),
        f"source={source} holds Megatron weights. Set architecture to a folder with their Hugging Face config.json.",
    )
    origin = Pretrained(Path(config.architecture or source).expanduser())
    tokenizer, rows = Tokenizer.load(config.tokenizer or origin.path), origin.config.vocab_size
    # Rows past the config's vocabulary are taken for padding, and dropped.
    require(
        tokenizer.vocab_size <= rows,
        f"The tokenizer has {tokenizer.vocab_size} tokens, but architecture={origin.path} has vocab_size={rows}.",
    )
    weights = MegatronWeights(source, origin)
    return weights, origin, weights.dtype, tokenizer


def _write(model: Model, config: ExportConfig, folder: Path) -> None:
    weights, origin, dtype, tokenizer = model
    folder.mkdir(parents=True)
    if config.format == "hf":
        export_model(weights, origin, dtype, folder)
    else:
        write_megatron(weights, origin, dtype, config.megatron, folder)
        origin.save_configs(folder)
    tokenizer.save(folder)
    for path in folder.rglob("*"):
        sync(path)
