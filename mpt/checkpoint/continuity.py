"""What must be the same for a run to carry on from a checkpoint, besides its keys."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from mpt.data.hub_files import read_json
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.models.imported import ImportedAdapter

# These change no result, or else change the shape of a tensor, which loading checks.
FREE_ON_RESUME = ("eos_ids", "init_std", "max_positions", "vocab_size", "attention_dropout")


def require_same_data(saved: Mapping[str, str | None], current: Mapping[str, str | None], is_resume: bool) -> None:
    """Compares the fingerprints of the data sets, by key. A run that starts from `train.init_from` may change them."""
    changed = [key for key in {**current, **saved} if current.get(key) != saved.get(key)]
    require(
        not (is_resume and changed),
        f"The content of {' and '.join(changed)} has changed since the checkpoint. "
        "Choose another output, with train.init_from to carry on from the checkpoint.",
    )


def require_same_reference(saved: str | None, current: str | None, is_resume: bool, path: str | None) -> None:
    """Compares the reference model's fingerprints. A run that starts from `train.init_from` may name another `path`."""
    require(
        (path and not is_resume) or None in (saved, current) or saved == current,
        "The reference model's weights are not those that the checkpoint was trained against. "
        "Put the original back, or start another output with train.init_from and reference.path.",
    )


def require_same_token_ids(checkpoint: Path, tokenizer: Tokenizer) -> None:
    """A fork may add or rename tokens, but its weights have learned the ids of the others."""
    saved = Tokenizer.load(checkpoint / "tokenizer").hf.get_vocab()
    moved = [token for token, index in tokenizer.hf.get_vocab().items() if saved.get(token, index) != index]
    require(
        not moved,
        f"model.path has another tokenizer than {checkpoint}: the token {min(moved, default='')!r:.60} has another id.",
    )


def definition_of(path: str, tokenizer: Tokenizer | None = None, imported: ImportedAdapter | None = None) -> str:
    """A fingerprint of what decides a frozen model's outputs besides its weights."""
    fields = read_json(path, "config.json")
    parts: list[object] = [{name: fields[name] for name in fields.keys() - {"transformers_version", "_name_or_path"}}]
    if tokenizer:
        hf = tokenizer.hf
        parts += [hf.get_vocab(), hf.chat_template, hf.model_max_length, tokenizer.frame]
        if hf.is_fast:
            backend = hf.backend_tokenizer
            stages = backend.normalizer, backend.pre_tokenizer, backend.decoder
            # A stage pickles itself as JSON, which is far shorter than the whole tokenizer's.
            parts += [stage.__getstate__().decode() for stage in stages if stage is not None]
    if imported:
        parts.append(repr(imported.adapter))
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def require_same_definitions(saved: Mapping[str, str], current: Mapping[str, str]) -> None:
    """Compares the results of `definition_of`, by the key that names each model. Checkpoints of 0.1.0 have none."""
    changed = [key for key in current if saved.get(key, current[key]) != current[key]]
    require(
        not changed,
        f"The config or the tokenizer of {' and '.join(changed)} has changed since the checkpoint. "
        "Put it back, or choose another output, with train.init_from to carry on from the checkpoint.",
    )
