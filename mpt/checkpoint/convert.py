"""`mpt export`: from an mpt checkpoint, a Hugging Face model or Megatron weights, to either of the last two."""

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from mpt.checkpoint.export import EXPORT_MARK, export_checkpoint, publish_export
from mpt.checkpoint.export_dtype import choose_dtype
from mpt.checkpoint.locating import find_saved_role
from mpt.checkpoint.model_source import open_model
from mpt.checkpoint.reading import MANIFEST, Checkpoint
from mpt.checkpoint.saved_model import SavedModel
from mpt.config.export import ExportConfig
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.files.ownership import RECEIPT, Receipt, is_plain_file, require_apart, set_aside
from mpt.interop.megatron import MegatronWeights, check_expressible, holds_megatron, write_megatron
from mpt.models.carried import CarriedRecord
from mpt.models.dtypes import DTYPES
from mpt.models.export import MergedWeights, WholeWeights, export_model
from mpt.models.imported import MergedAdapter
from mpt.models.pretrained import Pretrained, whole_shapes
from mpt.parallel.weights import StoredShards

NAMES_RECEIPT = "mpt_export.json"
"""mpt 0.1 marked its exports with this list of names. It has no checksums, so it cannot tell an edited file."""


class _SourceModel(NamedTuple):
    weights: WholeWeights
    origin: Pretrained
    dtype: torch.dtype
    tokenizer: Tokenizer
    report: str | None = None


def convert(config: ExportConfig) -> Path:
    """Returns the output folder, which changes only once the new export is complete."""
    source, target = (Path(str(path)).expanduser() for path in (config.source, config.output))
    target = target.resolve()
    if saved := find_saved_role(str(source)):
        source = saved.folder
        config = replace(config, role=config.role or saved.role)
    is_checkpoint = (source / MANIFEST).is_file()
    is_megatron = holds_megatron(source)
    require(is_checkpoint or not (config.role or config.base), "role and base need an mpt checkpoint as source.")
    require(
        is_megatron or not (config.architecture or config.tokenizer),
        f"architecture and tokenizer are for Megatron weights, and source={source} holds none.",
    )
    require_apart([target], {"source": source, "architecture": config.architecture, "tokenizer": config.tokenizer})
    _check_output(target)
    if is_checkpoint:
        Checkpoint(source).check_files()
    if is_checkpoint and config.format == "hf":
        lines = export_checkpoint(source, target, config.role, config.base, config.dtype)
    else:
        if is_checkpoint:
            model = _read_checkpoint(source, config)
        elif is_megatron:
            model = _read_megatron(source, config)
        else:
            model = _read_pretrained(source, config)
        lines = publish_export(target, lambda folder: _write(model, config, folder))
    for line in lines + _retire_names_receipt(target):
        print(line)
    return target


def _check_output(target: Path) -> None:
    """A folder that holds files and no export is more likely a typo, or someone's model."""
    require(not target.is_file(), f"output={target} is a file, not a folder.")
    is_export = (target / RECEIPT).is_file() and Receipt.read(target).source in (EXPORT_MARK, None)
    if is_export or (target / NAMES_RECEIPT).is_file():
        return
    foreign = max((path.name for path in target.glob("*")), default=None)
    require(not foreign, f"output={target} holds {foreign}, which mpt export did not write. Choose another output.")


def _retire_names_receipt(target: Path) -> list[str]:
    """Renames what is left of an export by mpt 0.1, which a reader would take for a part of the new one."""
    try:
        names = set(json.loads((target / NAMES_RECEIPT).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    stale = names - Receipt.read(target).files.keys()
    notes = [set_aside(target / name) for name in sorted(map(str, stale)) if is_plain_file(target, name)]
    (target / NAMES_RECEIPT).unlink()
    return notes


def _read_checkpoint(source: Path, config: ExportConfig) -> _SourceModel:
    saved = SavedModel(source, config.role, config.base)
    require_apart([Path(str(config.output)).expanduser()], saved.inputs)
    chosen = choose_dtype(saved, config.dtype)
    return _SourceModel(saved.weights, saved.origin, chosen.dtype, Tokenizer.load(source / "tokenizer"), chosen.report)


def _read_pretrained(source: Path, config: ExportConfig) -> _SourceModel:
    origin = open_model(source)
    imported = origin.imported
    if config.format == "hf":
        require(imported, f"source={source} is in Hugging Face format already. Set format=megatron.")
    else:
        check_expressible(origin)
    require_apart([Path(str(config.output)).expanduser()], {"The base model": origin.path})
    tokenizer = Tokenizer.load(origin.tokenizer_path)
    origin = origin.fitted_to(tokenizer)
    scores = (imported.scores if imported else 0) or origin.scores
    stored = origin.weights(scores, new_score=scores != origin.scores)
    dtype = origin.dtype
    if imported:
        stored = MergedAdapter(imported, stored, scores)
        # An adapter's product is too small to survive being added in 16 bits.
        dtype = torch.float32
    weights = MergedWeights(whole_shapes(origin.config, scores), StoredShards(()), stored, None)
    return _SourceModel(weights, origin, DTYPES.get(config.dtype, dtype), tokenizer)


def _read_megatron(source: Path, config: ExportConfig) -> _SourceModel:
    require(
        config.architecture or (source / "config.json").is_file(),
        f"source={source} holds Megatron weights. Set architecture to a folder with their Hugging Face config.json.",
    )
    origin = Pretrained(Path(config.architecture or source).expanduser())
    tokenizer = Tokenizer.load(config.tokenizer or origin.path)
    rows = origin.config.vocab_size
    # Rows past the config's vocabulary are taken for padding, and dropped.
    require(
        tokenizer.vocab_size <= rows,
        f"The tokenizer has {tokenizer.vocab_size} tokens, but architecture={origin.path} has vocab_size={rows}.",
    )
    weights = MegatronWeights(source, origin)
    report = None
    if config.architecture and not weights.has_arguments:
        report = (
            f"Warning: {source} records no training arguments. Check yourself that architecture has its rotary "
            "settings, heads, windows, activation and norm epsilon."
        )
    return _SourceModel(weights, origin, DTYPES.get(config.dtype, weights.dtype), tokenizer, report)


def _write(model: _SourceModel, config: ExportConfig, folder: Path) -> list[str]:
    folder.mkdir()
    if config.format == "hf":
        carried = CarriedRecord.of(model.origin) if model.origin.imported else None
        export_model(model.weights, model.origin, model.dtype, folder, carried=carried.open() if carried else None)
    else:
        write_megatron(model.weights, model.origin, model.dtype, config.megatron, folder)
        hf_config = copy.deepcopy(model.origin.hf_config)
        hf_config.dtype = model.dtype
        model.origin.save_configs(folder, hf_config)
    model.tokenizer.save(folder)
    return [model.report] if model.report else []
