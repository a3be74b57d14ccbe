"""Turns a checkpoint into a Hugging Face folder, on the CPUs of one rank or of many."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mpt.checkpoint.export_dtype import choose_dtype
from mpt.checkpoint.model_card import write_model_card
from mpt.checkpoint.saved_model import SavedModel
from mpt.data.tokenizer import Tokenizer
from mpt.files.atomic import staging
from mpt.files.ownership import publish_into, require_apart
from mpt.models.export import export_model
from mpt.models.peft_format import export_adapter
from mpt.parallel.axis import Axis
from mpt.parallel.layers import ALONE

ADAPTER_FOLDER = "adapter"
EXPORT_MARK = "mpt export"
"""The source in the receipt of such an export, which tells it from a run's final model."""
NEW_PAD_TOKEN = "<|pad|>"


def export_checkpoint(
    source: Path, target: Path, role: str | None = None, base: str | None = None, dtype: str = "auto"
) -> list[str]:
    """Like `write_export`, into a folder that may hold an earlier export and other files. Returns lines to print."""
    require_apart([target], {"source": source, **SavedModel(source, role, base).inputs})

    def write(folder: Path) -> list[str]:
        report = write_export(source, folder, role, base, dtype).report
        write_model_card(source, folder, target)
        return [report]

    return publish_export(target, write)


class Written(NamedTuple):
    report: str
    """A sentence on the export's type."""
    weight_files: list[Path]
    """Those that this rank wrote."""


def write_export(
    source: Path,
    folder: Path,
    role: str | None = None,
    base: str | None = None,
    dtype: str = "auto",
    ranks: Axis = ALONE,
) -> Written:
    """Writes a new folder, which is whole once all of `ranks` have returned. `role` and `base` are `SavedModel`'s."""
    saved = SavedModel(source, role, base, ranks)
    origin = saved.origin
    chosen = choose_dtype(saved, dtype, ranks)
    # Saved anew, since a checkpoint of mpt 0.1 holds files that transformers 4 cannot read.
    tokenizer = Tokenizer.load(source / "tokenizer")
    pad_id = _prepare_padding(tokenizer, origin.config.eos_ids) if saved.scores else None
    carried = saved.carried_tensors()
    weight_files = export_model(saved.weights, origin, chosen.dtype, folder, pad_id, carried=carried, ranks=ranks)
    if ranks.is_first:
        tokenizer.save(folder)
    if ranks.is_first and saved.base and saved.base.adapter:
        adapted = str(saved.base_path)
        export_adapter(saved.weights.trained, saved.base.adapter, origin, adapted, folder / ADAPTER_FOLDER)
        tokenizer.save(folder / ADAPTER_FOLDER)
    return Written(chosen.report, weight_files)


def publish_export(target: Path, write: Callable[[Path], list[str]]) -> list[str]:
    """Lets `write` make a new folder, and moves its files into `target` once all are there. Returns lines to print."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = staging(target.with_name(f"{target.name}.mpt-export"))
    # An export that was killed leaves this folder behind.
    shutil.rmtree(folder, ignore_errors=True)
    try:
        return write(folder) + publish_into(target, folder, EXPORT_MARK)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _prepare_padding(tokenizer: Tokenizer, eos_ids: tuple[int, ...]) -> int:
    """transformers scores the last token that is not the pad id, so a classifier needs one that ends no text."""
    hf = tokenizer.hf
    # A token that the chat template writes may end a chat without being an EOS.
    if hf.pad_token_id in (None, hf.eos_token_id, *eos_ids) or hf.pad_token in str(hf.chat_template):
        hf.add_special_tokens({"pad_token": NEW_PAD_TOKEN})
    # transformers counts GPT-2's positions from a row's first cell, padded or not.
    hf.padding_side = hf.init_kwargs["padding_side"] = "right"
    return int(hf.pad_token_id)
