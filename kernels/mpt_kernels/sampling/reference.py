"""The reference implementation of one rank's draw."""

import math

import torch
from torch import Tensor

from mpt_kernels.operands import ceil_div
from mpt_kernels.sampling.noise import gumbel, row_keys
from mpt_kernels.vocabulary import LOG2_E, NO_LOGIT, VocabShard, row_pieces

BLOCK = 128


def draw(logits: Tensor, seeds: Tensor, positions: Tensor, temperature: Tensor, shard: VocabShard) -> Tensor:
    """Draws one token per row from this shard, and returns five fp64 values per row as `[5, B]`.

    They are the winning block's noisy log-mass (its top logit, for a greedy row), the winning token, that token's
    log-weight, the shard's log-mass, and the entropy within the shard. A log-weight is a logit divided by the
    temperature. A log-mass is the log-sum-exp of log-weights.
    """
    greedy = (temperature <= 0)[:, None]
    scale = inverse_temperature(temperature)[:, None]
    keys = row_keys(seeds, positions)[:, None]
    tops, masses, moments = _block_sums(logits, scale, shard)
    log_masses = tops.double() * scale + masses.double().log()
    blocks = shard.first // BLOCK + torch.arange(tops.shape[1], device=logits.device)
    noisy_log_mass, block = torch.where(greedy, tops, log_masses + gumbel(keys, 2 * blocks)).max(1)

    columns = block[:, None] * BLOCK + torch.arange(BLOCK, device=logits.device)
    log_weights = logits.gather(1, columns.clamp_max(shard.width - 1)).double() * scale
    log_weights.masked_fill_(columns >= shard.real, -math.inf)
    tokens = shard.first + columns
    winner = torch.where(greedy, log_weights, log_weights + gumbel(keys, 2 * tokens + 1)).argmax(1, keepdim=True)
    token = tokens.gather(1, winner)[:, 0].clamp_max(shard.vocab_size - 1)

    log_mass = log_masses.logsumexp(1)
    top_logprobs = tops.double() * scale - log_mass[:, None]
    by_block = top_logprobs.exp() * (masses * top_logprobs + moments / LOG2_E)
    entropy = -by_block.where(masses > 0, 0).sum(1)
    return torch.stack([noisy_log_mass, token.double(), log_weights.gather(1, winner)[:, 0], log_mass, entropy])


def inverse_temperature(temperature: Tensor) -> Tensor:
    """`1 / temperature`. A greedy row gets 1, since its log-prob is taken at temperature 1."""
    return torch.where(temperature <= 0, 1, temperature).reciprocal()


def _block_sums(logits: Tensor, scale: Tensor, shard: VocabShard) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's top logit, and its sums of `2**z` and of `z * 2**z`, for `z = (logit - top) * scale * log2(e)`."""
    blocks = ceil_div(shard.width, BLOCK)
    tops, masses, moments = logits.new_empty(3, len(logits), blocks)
    scale = scale[:, :, None] * LOG2_E
    for rows, (padded, scratch) in row_pieces(len(logits), blocks * BLOCK, logits.device, buffers=2):
        padded[:, : shard.real] = logits[rows, : shard.real]
        padded[:, shard.real :].fill_(-math.inf)
        z = padded.view(-1, blocks, BLOCK)
        tops[rows] = z.amax(2)
        z.sub_(tops[rows, :, None].clamp_min(NO_LOGIT)).mul_(scale[rows])
        weights = torch.exp2(z, out=scratch.view_as(z))
        masses[rows] = weights.sum(2)
        # A logit of -inf gives NaN here, and has no weight.
        moments[rows] = weights.mul_(z).nansum(2)
    return tops, masses, moments
