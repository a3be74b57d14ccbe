"""Hidden dropout whose mask comes from counters, so that no layout, micro-batch or second pass changes it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mpt.data.sample import Sample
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


def row_seeds(samples: Sequence[Sample], length: int, seed: int) -> np.ndarray:
    """A seed for each packed row. A group's samples differ by their tokens, since a rank may hold only some of them."""
    seeds = np.zeros(length, np.int64)
    row = 0
    for index, sample in enumerate(samples):
        runs: list[tuple[int, str | int]] = []
        if index == 0 or sample.group != samples[index - 1].group:
            runs.append((len(sample.prompt_ids) - 1, "prompt"))
        content = zlib.crc32(sample.completion_ids.astype(np.int64).tobytes())
        runs.append((len(sample.completion_ids), content))
        for count, owner in runs:
            # Positions alone would not do, because they can start again inside a sample.
            seeds[row : row + count] = derive_seed(seed, sample.group, owner) + np.arange(count)
            row += count
    return seeds
