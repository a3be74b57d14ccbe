"""Tells whether results that are stored came from this very model."""

import hashlib

from mpt.checkpoint.continuity import definition_of
from mpt.data.tokenizer import Tokenizer
from mpt.models.pretrained import Pretrained
from mpt.parallel.axis import Axis


def model_digest(origin: Pretrained, tokenizer: Tokenizer, ranks: Axis, is_random: bool = False) -> str:
    """Covers weights, adapter, configs and tokenizer, but not where they are. All of `ranks` call this."""
    parts: list[object] = [definition_of(origin.path, tokenizer, origin.imported)]
    parts += [origin.config.eos_ids, sorted(tokenizer.end_ids)]
    if not is_random:
        parts.append(origin.fingerprint(ranks))
    if origin.imported:
        parts.append(origin.imported.fingerprint(ranks))
    return hashlib.sha256(repr(parts).encode()).hexdigest()
