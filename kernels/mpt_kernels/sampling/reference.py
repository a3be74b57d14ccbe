"""The reference implementation of one rank's draw."""

import math

import torch
from torch import Tensor

from mpt_kernels.operands import ceil_div
from mpt_kernels.sampling.noise import gumbel, row_keys
from mpt_kernels.vocabulary import LOG2_E, NO_LOGIT, VocabShard, row_pieces

BLOCK = 128


def draw(logits: Tensor, seeds: Tensor, positions: Tensor, temperature: Tensor, shard: VocabShard) -> Tensor:
    """Draws one token per row from this shard, and returns four fp64 values per row as `[4, B]`.

    They are the winning block's noisy log-mass (its top logit, for a greedy row), the winning token, that token's
    log-weight, and the shard's log-mass. A log-weight is a logit divided by the temperature. A log-mass is the
    log-sum-exp of log-weights.
    """
    greedy = (temperature <= 0)[:, None]
    scale = inverse_temperature(temperature)[:, None]
    keys = row_keys(seeds, positions)[:, None]
    tops, masses = _block_sums(logits, scale, shard)
    log_masses = tops.double() * scale + masses.double().log()
    blocks = shard.first // BLOCK + torch.arange(tops.shape[1], device=logits.device)
    noisy_log_mass, block = torch.where(greedy, tops, log_masses + gumbel(keys, 2 * blocks)).max(1)

    columns = block[:, None] * BLOCK + torch.arange(BLOCK, device=logits.device)
    log_weights = logits.gather(1, columns.clamp_max(shard.width - 1)).double() * scale
    log_weights.masked_fill_(columns >= shard.real, -math.inf)
    tokens = shard.first + columns
    winner = torch.where(greedy, log_weights, log_weights + gumbel(keys, 2 * tokens + 1)).argmax(1, keepdim=True)
    token = tokens.gather(1, winner)[:, 0].clamp_max(shard.vocab_size - 1)
    return torch.stack([noisy_log_mass, token.double(), log_weights.gather(1, winner)[:, 0], log_masses.logsumexp(1)])


def inverse_temperature(temperature: Tensor) -> Tensor:
    """`1 / temperature`. A greedy row gets 1, since its log-prob is taken at temperature 1."""
    return torch.where(temperature <= 0, 1, temperature).reciprocal()


def _block_sums(logits: Tensor, scale: Tensor, shard: VocabShard) -> tuple[Tensor, Tensor]:
    """Each block's top logit, and its sum of `exp((logit - top) * scale)`."""
    blocks = ceil_div(shard.width, BLOCK)
    tops, masses = logits.new_empty(2, len(logits), blocks)
    scale = scale[:, :, None] * LOG2_E
    for rows, (padded,) in row_pieces(len(logits), blocks * BLOCK, logits.device, buffers=1):
        padded[:, : shard.real] = logits[rows, : shard.real]
        padded[:, shard.real :].fill_(-math.inf)
        z = padded.view(-1, blocks, BLOCK)
        tops[rows] = z.amax(2)
        masses[rows] = z.sub_(tops[rows, :, None].clamp_min(NO_LOGIT)).mul_(scale[rows]).exp2_().sum(2)
    return tops, masses
