"""Embeddings and heads with another number of rows than their files have."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mpt.data.hub_files import MAX_VOCAB_SIZE
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.models.gpt import GPTModel
from mpt.parallel.shards import Shard
from mpt.parallel.weights import StoredShards, WeightSource

EMBEDDING = "embedding.weight"
HEAD = "head.weight"
VOCABULARY_TABLES = (EMBEDDING, HEAD)
_MEAN_BLOCK_ROWS = 1024


def rows_needed(tokenizer: Tokenizer) -> int:
    """The rows of an embedding that has one for every token. Ids can have gaps."""
    rows = max(tokenizer.hf.get_vocab().values()) + 1
    require(rows <= MAX_VOCAB_SIZE, f"The tokenizer has the id {rows - 1}, over the limit of {MAX_VOCAB_SIZE:,}.")
    return rows


class ResizedVocabulary:
    """Adapts `source`, whose embedding and head have `rows` rows, to a model with any vocabulary size.

    A new row is the mean of its table. Its logit is then the mean logit, so the model's output barely changes.
    With `is_tied`, the source has no head, and the embedding serves as one.
    """

    def __init__(self, source: WeightSource, rows: int, is_tied: bool = False) -> None:
        self.source = source
        self.rows = rows
        self.is_tied = is_tied
        self._means: dict[str, Tensor] = {}

    def fill(self, shard: Shard) -> None:
        if shard.name not in VOCABULARY_TABLES:
            self.source.fill(shard)
            return
        if self.is_tied:
            shard = replace(shard, name=EMBEDDING)
        new_rows = _fill_first_rows(self.source, shard, self.rows)
        if len(new_rows):
            new_rows.copy_(self._mean(shard.name, shard.shape[1])[shard.index[1]])

    def _mean(self, name: str, width: int) -> Tensor:
        """The mean is taken on the CPU in fp64, so that every layout and device gets the same row."""
        if name not in self._means:
            total = torch.zeros(width, dtype=torch.float64)
            for start in range(0, self.rows, _MEAN_BLOCK_ROWS):
                block = torch.empty(min(_MEAN_BLOCK_ROWS, self.rows - start), width, dtype=torch.float64)
                self.source.fill(Shard(name, (self.rows, width), (start, 0), block))
                total += block.sum(0)
            self._means[name] = (total / self.rows).float()
        return self._means[name]


class SavedWithoutAddedTokens:
    """A checkpoint's tensors for `model`. Version 0.1 saved no rows for added tokens, which keep their values."""

    def __init__(self, saved: StoredShards, model: GPTModel) -> None:
        self.saved = saved
        self.model = model

    def fill(self, shard: Shard) -> None:
        if self.model.added_tokens and shard.name in VOCABULARY_TABLES:
            shape = self.saved.shapes.get(shard.name)
            rows = shard.shape[0] - self.model.added_tokens
            # That version also kept the tables of a partly frozen model frozen.
            if shape is None and self.model.frozen_layers is not None:
                return
            if shape == (rows, shard.shape[1]):
                _fill_first_rows(self.saved, shard, rows)
                return
        self.saved.fill(shard)


@torch.no_grad()
def grow_hf_embedding(model: Any, tokenizer: Tokenizer) -> None:
    """Gives a transformers classifier the same new rows as `ResizedVocabulary` would."""
    stored = len(model.get_input_embeddings().weight)
    needed = rows_needed(tokenizer)
    if needed > stored:
        weight = model.resize_token_embeddings(needed, mean_resizing=False).weight
        weight[stored:] = weight[:stored].mean(0, dtype=torch.float64)


def _fill_first_rows(source: WeightSource, shard: Shard, rows: int) -> Tensor:
    """Fills the part of the shard that lies in a table of `rows` rows, and returns the rest of its data."""
    count = max(0, rows - shard.offset[0])
    if count:
        source.fill(replace(shard, shape=(rows, shard.shape[1]), data=shard.data[:count]))
    return shard.data[count:]
