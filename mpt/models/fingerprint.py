"""Tells whether a model's weights are still those that a checkpoint was trained with."""

import hashlib
import math
from collections.abc import Sequence

import torch
import xxhash

from mpt.models.files import TensorFiles, Tensors
from mpt.parallel.axis import Axis

_SEPARATOR = ":"
_SAMPLED_ROWS = 8


class Fingerprint(str):
    """A hash of each tensor's first rows, a colon, and a hash of every byte.

    Version 0.1 saved only the part before the colon, so a fingerprint also equals that part alone.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.partition(_SEPARATOR)[0])

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = None  # type: ignore[assignment]

    @staticmethod
    def combine(parts: Sequence[str]) -> "Fingerprint":
        """The fingerprint of several sets of files together."""
        sampled, _, complete = zip(*(part.partition(_SEPARATOR) for part in parts), strict=True)
        return Fingerprint("".join(sampled) + _SEPARATOR + "".join(complete))


def take_fingerprint(files: TensorFiles, ranks: Axis, ignored: tuple[str, ...] = ()) -> Fingerprint:
    """All of `ranks` call this, and each reads only its share. Names with an `ignored` ending are left out."""
    names = sorted(name for name, shape in files.shapes.items() if shape and not name.endswith(ignored))
    by_size = sorted(names, key=lambda name: math.prod(files.shapes[name]))
    own = {name: _hash_tensor(files, name) for name in by_size[ranks.rank :: ranks.size]}
    hashes = {name: each for share in ranks.gather_objects(own) for name, each in share.items()}
    complete = xxhash.xxh3_128_hexdigest("".join(hashes[name] for name in names).encode())
    sampled = ranks.broadcast_object(hash_first_rows(files, names) if ranks.is_first else "")
    return Fingerprint(sampled + _SEPARATOR + complete)


def _hash_tensor(files: TensorFiles, name: str) -> str:
    digest = xxhash.xxh3_128()
    for block in files.blocks(name):
        digest.update(block.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hash_first_rows(files: Tensors, names: list[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        digest.update(files.open(name)[:_SAMPLED_ROWS].float().numpy().tobytes())
    return digest.hexdigest()
