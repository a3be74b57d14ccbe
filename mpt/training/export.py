"""Turns a checkpoint into a Hugging Face folder, on one CPU."""

import shutil
from pathlib import Path

from mpt.data.tokenizer import Tokenizer
from mpt.errors import require_choice
from mpt.models.export import MergedWeights, export_model
from mpt.models.peft_format import export_adapter
from mpt.models.pretrained import Pretrained, whole_shapes
from mpt.training.checkpoint import Checkpoint
from mpt.training.files import publish, staging, sync
from mpt.training.frozen import FrozenBase

ADAPTER_FOLDER = "adapter"
NEW_PAD_TOKEN = "<|pad|>"


class SavedModel:
    """One of a checkpoint's models; by default the job's main one. `base` is for a frozen base that has moved."""

    def __init__(self, source: Path, role: str | None = None, base: str | None = None) -> None:
        checkpoint = Checkpoint(source)
        roles = checkpoint.state["optimizers"]
        role = role or next(iter(roles))
        require_choice("role", role, roles)
        self.origin, self.base = Pretrained(source / role), FrozenBase.from_json(roles[role].get("base"))
        trained, config = checkpoint.tensors(f"{role}.weight"), self.origin.config
        if self.origin.hf_config.architectures == [self.origin.family.causal_lm_class]:
            trained.shapes.pop("score.weight", None)  # An actor's value head.
        self.scores = trained.shapes.get("score.weight", (0,))[0]
        frozen = self.base.weights(config, self.scores, base) if self.base else trained
        adapter = self.base.adapter if self.base else None
        self.weights = MergedWeights(whole_shapes(config, self.scores), trained, frozen, adapter)


def export_checkpoint(source: Path, target: Path, role: str | None = None, base: str | None = None) -> None:
    """Replaces `target` once the new folder is complete. `role` and `base` are `SavedModel`'s."""
    saved, folder = SavedModel(source, role, base), staging(target)
    origin = saved.origin
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source / "tokenizer", folder)
    pad_id = _prepare_padding(folder, origin.config.eos_ids) if saved.scores else None
    export_model(saved.weights, origin, origin.hf_config.dtype, folder, pad_id)
    if saved.base and saved.base.adapter:
        adapted = base or saved.base.path
        export_adapter(saved.weights.trained, saved.base.adapter, origin, adapted, folder / ADAPTER_FOLDER)
    for path in folder.rglob("*"):
        sync(path)
    publish(target)


def _prepare_padding(folder: Path, eos_ids: tuple[int, ...]) -> int:
    """transformers scores the last token that is not the pad id, so a classifier needs one that ends no text."""
    tokenizer = Tokenizer.load(str(folder))
    hf = tokenizer.hf
    if hf.pad_token_id in (None, hf.eos_token_id, *eos_ids):
        hf.add_special_tokens({"pad_token": NEW_PAD_TOKEN})
    # transformers counts GPT-2's positions from a row's first cell, padded or not.
    hf.padding_side = hf.init_kwargs["padding_side"] = "right"
    tokenizer.save(folder)
    return int(hf.pad_token_id)
