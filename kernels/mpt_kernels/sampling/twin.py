"""One rank's draw, in torch."""

import math

import torch
from torch import Tensor

from mpt_kernels.sampling.noise import gumbel, row_keys
from mpt_kernels.vocabulary import LOG2_E, NO_LOGIT, Shard, row_pieces

BLOCK = 128


def draw(logits: Tensor, seeds: Tensor, positions: Tensor, temperature: Tensor, shard: Shard) -> Tensor:
    """fp64 `[4, B]`: the winning block's score, its winning token, that token's log-weight, and the shard's log-mass.

    A log-weight is a logit over the temperature, and a log-mass is the log-sum-exp of log-weights.
    """
    greedy, scale = (temperature <= 0)[:, None], inverse_temperature(temperature)[:, None]
    keys = row_keys(seeds, positions)[:, None]
    tops, masses = _block_sums(logits, scale, shard)
    log_masses = tops.double() * scale + masses.double().log()
    blocks = shard.first // BLOCK + torch.arange(tops.shape[1], device=logits.device)
    score, block = torch.where(greedy, tops, log_masses + gumbel(keys, 2 * blocks)).max(1)

    columns = block[:, None] * BLOCK + torch.arange(BLOCK, device=logits.device)
    log_weights = logits.gather(1, columns.clamp_max(shard.width - 1)).double() * scale
    log_weights.masked_fill_(columns >= shard.real, -math.inf)
    tokens = shard.first + columns
    winner = torch.where(greedy, log_weights, log_weights + gumbel(keys, 2 * tokens + 1)).argmax(1, keepdim=True)
    token = tokens.gather(1, winner)[:, 0].clamp_max(shard.vocab_size - 1)
    return torch.stack([score, token.double(), log_weights.gather(1, winner)[:, 0], log_masses.logsumexp(1)])


def inverse_temperature(temperature: Tensor) -> Tensor:
    """Greedy rows are scored at temperature 1."""
    return torch.where(temperature <= 0, 1, temperature).reciprocal()


def _block_sums(logits: Tensor, scale: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    """Each block's top logit, and its sum of `exp((logit - top) * scale)`."""
    blocks = -(-shard.width // BLOCK)
    tops, masses = logits.new_empty(2, len(logits), blocks)
    scale = scale[:, :, None] * LOG2_E
    for rows, (padded,) in row_pieces(len(logits), blocks * BLOCK, logits.device, 1):
        padded[:, : shard.real] = logits[rows, : shard.real]
        padded[:, shard.real :].fill_(-math.inf)
        z = padded.view(-1, blocks, BLOCK)
        tops[rows] = z.amax(2)
        masses[rows] = z.sub_(tops[rows, :, None].clamp_min(NO_LOGIT)).mul_(scale[rows]).exp2_().sum(2)
    return tops, masses
