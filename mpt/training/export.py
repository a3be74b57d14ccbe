"""Turns a checkpoint into a Hugging Face folder, on one CPU."""

import shutil
from pathlib import Path

from mpt.errors import require_choice
from mpt.models.export import export_model
from mpt.models.pretrained import Pretrained
from mpt.training.checkpoint import Checkpoint
from mpt.training.files import publish, staging, sync


def export_checkpoint(source: Path, target: Path, role: str | None = None) -> None:
    """Replaces `target` once the new folder is complete. The default role is the job's main model."""
    checkpoint = Checkpoint(source)
    roles = list(checkpoint.state["optimizers"])
    role = role or roles[0]
    require_choice("role", role, roles)
    origin, folder = Pretrained(source / role), staging(target)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source / "tokenizer", folder)
    weights = checkpoint.tensors(f"{role}.weight")
    if origin.hf_config.architectures == [origin.family.causal_lm_class]:
        weights.shapes.pop("score.weight", None)
    export_model(weights, origin, origin.hf_config.dtype, folder)
    for path in folder.rglob("*"):
        sync(path)
    publish(target)
