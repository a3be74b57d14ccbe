"""Advantage estimators, as pure functions. Shapes: S samples, L completion tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class AdvantageInput:
    """This rank's samples, in whole groups, on the CPU. `[S, L]` tensors are zero where `mask` is False."""

    rewards: Tensor
    """`[S, L]`: each token's KL penalty, plus the score on a sample's last trained token."""
    scores: Tensor
    """`[S]`: the rewards after clipping and scaling."""
    values: Tensor
    mask: Tensor
    groups: Tensor
    """`[S]`: samples with the same id answer the same prompt."""
    sum_over_ranks: Callable[[Tensor], Tensor]
    """For statistics of the whole step. Every rank must make the same calls."""


def token_rewards(scores: Tensor, penalties: Tensor, mask: Tensor) -> Tensor:
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return scores[:, None] * is_last - penalties * mask


def gae(batch: AdvantageInput, gamma: float = 1.0, lam: float = 0.95) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation: advantages and returns. Masked spans take no time and earn nothing."""
    # numpy, because this loop runs once a token and torch's calls cost several times as much.
    rewards, values, mask = (tensor.T.contiguous().numpy() for tensor in (batch.rewards, batch.values, batch.mask))
    advantages = np.zeros_like(rewards)
    ahead = np.zeros(len(batch.mask))
    for token in reversed(range(len(mask))):
        advantages[token] = (rewards[token] + gamma * ahead - values[token]) * mask[token]
        ahead = np.where(mask[token], values[token] + lam * advantages[token], ahead)
    result = torch.from_numpy(advantages).T
    return result, result + batch.values


def whiten(values: Tensor, mask: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
    """Mean 0 and deviation 1 over the unmasked entries of all ranks, of which some may have none."""
    kept = values[mask].double()
    count, total, squares = sum_over_ranks(torch.stack([mask.sum().double(), kept.sum(), kept.square().sum()]))
    if count < 2:
        return values * mask
    mean = total / count
    variance = (squares / count - mean**2).clamp(min=0)
    return ((values.double() - mean) * (variance + 1e-8).rsqrt()).float() * mask


ADVANTAGES = {"gae": gae}
