"""Pretraining sequences, cut from indexed datasets and blended.

The order is a function of the seed and the position alone. megatron-core's `GPTDataset` would tie it to the number of
steps, and reuse a cached order after the files have changed.
"""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from mpt.config.data import CorpusConfig
from mpt.data.indexed import find_prefix, open_indexed
from mpt.data.order import Blend, epoch_order
from mpt.data.sample import Sample
from mpt.data.schedule import Batch, Lengths
from mpt.errors import UsageError, require

# How many documents, and how many tokens of each, are read before the first step.
_PROBED = 2048
# Every rank hashes at most this much at each start, since a whole corpus of terabytes would take hours.
_HASHED_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class SequenceFormat:
    config: CorpusConfig
    length: int
    eod: int | None
    vocab_size: int

    def sample(self, tokens: np.ndarray, group: int) -> Sample:
        """Makes a sample of `length + 1` tokens. An EOD belongs to the document that it ends."""
        config = self.config
        is_eod = tokens[:-1] == self.eod
        sample = Sample(tokens[:1], tokens[1:], ~(is_eod & config.eod_mask_loss), group)
        starts = np.flatnonzero(is_eod[:-1])
        sample.position_resets = starts if config.reset_position_ids else None
        sample.attention_resets = starts if config.reset_attention_mask else None
        return sample


class _Documents:
    """A part of one dataset. Each epoch joins its documents in a new order, cuts that up, and shuffles the pieces."""

    def __init__(self, name: str, part: Sequence[float], form: SequenceFormat, seed: int | None) -> None:
        self.name = name
        self.form = form
        self.seed = seed
        self.dataset = open_indexed(find_prefix(name))
        self.first, stop = (round(edge * len(self.dataset)) for edge in part)
        self.lengths = self.dataset.sequence_lengths[self.first : stop].copy()
        self.tokens = int(self.lengths.sum(dtype=np.int64))
        self.size = max(0, self.tokens - 1) // form.length
        """The number of sequences in an epoch."""
        self._epoch = -1

    def sequence(self, position: int) -> np.ndarray:
        epoch, place = divmod(position, self.size)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = epoch_order(len(self.lengths), self.seed, 2 * epoch)
            self._ends = np.cumsum(self.lengths[self._order], dtype=np.int64)
            self._pieces = epoch_order(self.size, self.seed, 2 * epoch + 1)
        start = int(self._pieces[place]) * self.form.length
        stop = start + self.form.length + 1
        first, last = self._ends.searchsorted([start, stop - 1], "right")
        parts = []
        for document, end in zip(self._order[first : last + 1], self._ends[first : last + 1], strict=True):
            begin = end - self.lengths[document]
            parts.append(self.dataset[self.first + int(document)][max(0, start - begin) : stop - begin])
        return self._checked(parts)

    def probe(self) -> np.ndarray:
        """Checks and returns tokens from evenly spaced documents. Reading every document could take hours."""
        documents = range(0, len(self.lengths), math.ceil(len(self.lengths) / _PROBED))
        return self._checked([self.dataset[self.first + document][:_PROBED] for document in documents])

    def _checked(self, parts: list[np.ndarray]) -> np.ndarray:
        tokens = np.concatenate(parts).astype(np.int64)
        wrong = tokens[(tokens < 0) | (tokens >= self.form.vocab_size)]
        if len(wrong):
            raise UsageError(
                f"{self.name} has the token id {wrong[0]}, outside the model's vocabulary of {self.form.vocab_size}. "
                "Preprocess the text with the model's tokenizer."
            )
        return tokens


def _hash_tokens(prefix: str, budget: int) -> bytes:
    """Hashes the whole file if it is within `budget` bytes, and otherwise evenly spaced blocks of it."""
    digest = xxhash.xxh3_128()
    with open(f"{prefix}.bin", "rb") as file:
        size = os.fstat(file.fileno()).st_size
        stride = _BLOCK_BYTES * max(1, math.ceil(size / max(budget, _BLOCK_BYTES)))
        for start in range(0, size, stride):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.digest()


class Corpus:
    def __init__(
        self, blend: list[tuple[str, float | None]], part: Sequence[float], form: SequenceFormat, seed: int | None
    ) -> None:
        """`part` is where this set starts and ends in each dataset, from 0 to 1."""
        self.form = form
        self._sources = [_Documents(name, part, form, seed) for name, _ in blend]
        for source in self._sources:
            require(
                source.size,
                f"The part of {source.name} from {part[0]:.1%} to {part[1]:.1%} has {source.tokens} tokens, but a "
                f"sequence takes {form.length + 1}. Lower data.sequence_length, or change data.split.",
            )
        weights = [weight or source.size for (_, weight), source in zip(blend, self._sources, strict=True)]
        self._blend = Blend(weights)
        self.fingerprint = self._take_fingerprint()

    def _take_fingerprint(self) -> str:
        digest = hashlib.sha256(self._blend.counts.data)
        for source in self._sources:
            digest.update(source.lengths)
            digest.update(source.probe().data)
        budget = _HASHED_BYTES // len(self._sources)
        contents = xxhash.xxh3_128()
        for source in self._sources:
            contents.update(_hash_tokens(find_prefix(source.name), budget))
        # Checkpoints of 0.1.0 have only the part before the colon.
        return f"{digest.hexdigest()}:{contents.hexdigest()}"

    def __len__(self) -> int:
        return sum(source.size for source in self._sources)

    def batch(self, positions: range) -> Batch:
        """The sequences at these positions of the stream. All have one length, so none is read to schedule them."""

        def read(index: int) -> Sample:
            return self.form.sample(self.sequence(positions[index]), positions[index])

        return Batch(Lengths.uniform(len(positions), group_size=1, shared=0, own=self.form.length), read)

    def sequence(self, position: int) -> np.ndarray:
        (owner,), (place,) = self._blend.locate(np.array([position]))
        return self._sources[owner].sequence(int(place))
