"""Log-probs of given tokens and of their likeliest rivals, from one forward pass without the cache."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpt.data.sample import Sample
from mpt.models.gpt import GPTModel
from mpt.models.scoring import make_microbatches, scored_rows
from mpt_kernels.head import head_logits
from mpt_kernels.sampling import top_logprobs
from mpt_kernels.vocabulary import VocabShard

ROWS_AT_A_TIME = 128


class Score(NamedTuple):
    logprob: float | None
    top: list[tuple[int, float]]


def score_tokens(model: GPTModel, ids: np.ndarray, start: int, top: int, temperature: float) -> list[Score]:
    """A score for each of `ids[start:]`, on every rank. `start` is at least 1."""
    layout, vocab_size = model.layout, model.config.vocab_size
    sample = Sample(ids[:start], ids[start:], np.ones(len(ids) - start, bool), 0)
    microbatch = next(each for each in make_microbatches([sample], len(ids), layout) if each.samples)

    def score_rows(rows: Tensor, targets: Tensor) -> Tensor:
        logits = head_logits(rows, model.head_weight) / (temperature or 1)
        shard = VocabShard.of(logits.shape[1], vocab_size, layout.tp.group)
        own, likeliest, ids = top_logprobs(logits, targets, top, shard)
        return torch.cat((own[:, None], likeliest, ids), dim=1)

    def head(_: int, hidden: Tensor) -> Tensor:
        rows = scored_rows(model, microbatch, hidden).split(ROWS_AT_A_TIME)
        return torch.cat(list(map(score_rows, rows, microbatch.targets.split(ROWS_AT_A_TIME))))

    tables = model.run_batches([microbatch.batch], head)
    table = layout.pp.broadcast_object(tables[0].tolist() if tables else [], layout.pp.size - 1)
    width = min(top, vocab_size)
    return [Score(own, list(zip(map(int, rest[width:]), rest[:width], strict=True))) for own, *rest in table]
