"""Hidden dropout whose mask comes from counters, so that no layout, micro-batch or second pass changes it."""

import zlib
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from mpt.data.packing import Pack
from mpt.seeds import derive_seed
from mpt_kernels.sampling.noise import row_keys

# One 64-bit hash serves four features.
DRAWS_PER_HASH = 4
DRAW_LEVELS = 1 << 16


@dataclass(frozen=True)
class Dropout:
    rate: float
    keys: Tensor
    """The random key of each of this rank's rows."""

    def __call__(self, x: Tensor, site: int) -> Tensor:
        """`site` numbers the places in the model. A pass without gradients drops nothing."""
        if not torch.is_grad_enabled():
            return x
        hashes = -(-x.shape[1] // DRAWS_PER_HASH)
        counters = torch.arange(site * hashes, (site + 1) * hashes, device=x.device)
        draws = row_keys(self.keys[:, None], counters).view(torch.int16)[:, : x.shape[1]]
        return x.masked_fill(draws < int(self.rate * DRAW_LEVELS) - DRAW_LEVELS // 2, 0) / (1 - self.rate)


def row_seeds(pack: Pack, seed: int) -> np.ndarray:
    """A seed for each packed row. A group's samples differ by their tokens, since a rank may hold only some of them."""
    seeds = np.zeros(len(pack.ids), np.int64)
    for sample, spans in groupby(pack.spans, lambda span: span.sample):
        content = zlib.crc32(sample.completion_ids.astype(np.int64).tobytes())
        # A row is numbered by the token that it predicts. Positions would not do, because a sample can repeat them.
        by_token = np.concatenate(
            (
                derive_seed(seed, sample.group, "prompt") + np.arange(-1, len(sample.prompt_ids) - 1),
                derive_seed(seed, sample.group, content) + np.arange(len(sample.completion_ids)),
            )
        )
        for span in spans:
            seeds[span.row : span.row + span.length] = by_token[span.start : span.start + span.length]
    return seeds
