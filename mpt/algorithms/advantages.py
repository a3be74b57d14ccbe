"""Advantage estimators, as pure functions. Shapes: S samples, L completion tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mpt.algorithms.rounding import is_rounding


@dataclass(frozen=True)
class AdvantageInput:
    """This rank's samples, in whole groups, on the CPU. `[S, L]` tensors are zero where `mask` is False."""

    rewards: Tensor
    """`[S, L]`: each token's KL penalty, plus the score on a sample's last trained token."""
    scores: Tensor
    """`[S]`: the rewards after clipping and scaling."""
    values: Tensor
    """`[S, L]`: all zero in a job with no critic."""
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


def grpo(batch: AdvantageInput, scale: bool = True) -> tuple[Tensor, Tensor]:
    """A sample's return less its group's mean, divided by the group's deviation if `scale`."""
    returns = batch.rewards.sum(1)
    centred, size = _centre(returns, batch.groups)
    if scale:
        variance = _group_sums(centred.square(), batch.groups) / (size - 1).clamp(min=1)
        centred = centred / (variance.sqrt() + 1e-4)
    return centred[:, None] * batch.mask, returns[:, None] * batch.mask


def rloo(batch: AdvantageInput) -> tuple[Tensor, Tensor]:
    """A sample's return less the mean of the others in its group."""
    returns = batch.rewards.sum(1)
    centred, size = _centre(returns, batch.groups)
    return (centred * size / (size - 1).clamp(min=1))[:, None] * batch.mask, returns[:, None] * batch.mask


def reinforce_pp(batch: AdvantageInput, gamma: float = 1.0, group_baseline: bool = False) -> tuple[Tensor, Tensor]:
    """Each token's discounted return, whitened over the whole step."""
    rewards = batch.rewards
    if group_baseline:
        baseline = batch.scores - _centre(batch.scores, batch.groups)[0]
        rewards = rewards - token_rewards(baseline, torch.zeros_like(rewards), batch.mask)
    _, returns = gae(replace(batch, rewards=rewards, values=torch.zeros_like(rewards)), gamma, lam=1.0)
    return whiten(returns, batch.mask, batch.sum_over_ranks), returns


def _group_sums(values: Tensor, groups: Tensor) -> Tensor:
    ids, member_of = groups.unique(return_inverse=True)
    return values.new_zeros(len(ids)).index_add_(0, member_of, values)[member_of]


def _centre(values: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each value less its group's mean, and the group's size. A group that differs only by rounding gets zeros."""
    size = _group_sums(torch.ones_like(values), groups)
    mean = _group_sums(values.double(), groups) / size
    centred = values - mean
    deviation = (_group_sums(centred.square(), groups) / size).sqrt()
    return centred.masked_fill(is_rounding(deviation, mean), 0).float(), size


def whiten(values: Tensor, mask: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
    """Mean 0 and deviation 1 over the unmasked entries of all ranks, of which some may have none.

    Entries that differ only by rounding all become 0.
    """
    kept = values[mask].double()
    count, total, squares = sum_over_ranks(torch.stack([mask.sum().double(), kept.sum(), kept.square().sum()]))
    if count < 2:
        return values * mask
    mean = total / count
    variance = (squares / count - mean**2).clamp(min=0)
    if is_rounding(variance.sqrt(), mean):
        return torch.zeros_like(values)
    return ((values.double() - mean) * (variance + 1e-8).rsqrt()).float() * mask


ADVANTAGES: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    each.__name__: each for each in (gae, grpo, rloo, reinforce_pp)
}
