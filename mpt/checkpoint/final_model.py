"""A run's `hf/`: the export of its last checkpoint."""

import shutil
from collections import ChainMap

from mpt.checkpoint.export import EXPORT_MARK, write_export
from mpt.checkpoint.manifest import Manifest
from mpt.checkpoint.model_card import write_model_card
from mpt.checkpoint.output import Output
from mpt.checkpoint.same_run import is_from_first_release
from mpt.files.atomic import staging
from mpt.files.ownership import RECEIPT, Receipt, publish_into, seal
from mpt.parallel.axis import Axis


def write_final_model(output: Output, step: int, job: Axis) -> None:
    """Every rank calls this. They share out the weight files, and the first publishes the folder once it is whole."""
    checkpoint = output.checkpoint(step)
    dtype = output.config.checkpoint.export_dtype
    staged = staging(output.export)
    try:
        report, weight_files = write_export(checkpoint, staged, dtype=dtype, ranks=job)
        own = {path.name: seal(path) for path in weight_files}
        sealed = job.reduce_objects(own, lambda shares: dict(ChainMap(*shares)))
        if not job.is_first:
            return
        write_model_card(checkpoint, staged, output.export)
        notes = publish_into(output.export, staged, f"{Manifest(checkpoint).checksum} {dtype}", sealed=sealed)
    finally:
        if job.is_first:
            shutil.rmtree(staged, ignore_errors=True)
    for line in (*notes, report, f"The model is in {output.export}"):
        output.say(line)


def existing_final_model(output: Output, checkpoint: Manifest) -> str | None:
    """A sentence on the model that a finished run has already, or None if it has to be exported."""
    folder = output.export
    dtype = output.config.checkpoint.export_dtype
    if not (folder / RECEIPT).exists():
        is_there = is_from_first_release(checkpoint.state) and dtype == "auto" and any(folder.glob("*.safetensors"))
        if not is_there:
            return None
        advice = f"For a new export, run: mpt export source={checkpoint.folder} output=FOLDER"
        return f"The model in {folder} is from an earlier mpt, and stays as it is. {advice}"
    files, source = Receipt.read(folder)
    if source == EXPORT_MARK:
        return f"The model in {folder} is from mpt export, and stays as it is."
    checksum, _, exported_dtype = (source or "").partition(" ")
    has_weights = all((folder / name).exists() for name in files if name.endswith(".safetensors"))
    is_current = checksum == checkpoint.checksum and dtype in ("auto", exported_dtype) and has_weights
    return f"The model is in {folder}" if is_current else None
