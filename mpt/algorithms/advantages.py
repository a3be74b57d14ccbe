"""Advantage estimators, as pure functions. Shapes: S samples, L completion tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpt.algorithms.rounding import is_rounding

_DEVIATION_FLOOR = 1e-4


class Term(NamedTuple):
    """One term of the reward, as `[S]` tensors in fp64."""

    values: Tensor
    """Before weighting, clipping and scaling. NaN for a sample that lacks the term."""
    weights: Tensor


@dataclass(frozen=True)
class AdvantageInput:
    """This rank's samples, in whole groups, on the CPU. `[S, L]` tensors are zero where `mask` is False."""

    rewards: Tensor
    """`[S, L]`: each token's KL penalty and turn reward, plus the rest of the score on the last trained token."""
    scores: Tensor
    """`[S]`: each sample's score, which is its total reward after clipping and scaling."""
    values: Tensor
    """`[S, L]`: all zero in a job with no critic."""
    mask: Tensor
    groups: Tensor
    """`[S]`: samples with the same id come from the same row of the data."""
    sum_over_ranks: Callable[[Tensor], Tensor]
    """Sums a tensor over the ranks, for statistics of the whole step. Every rank must make the same calls."""
    terms: Mapping[str, Term] = field(default_factory=dict)
    """By name, the terms that this rank's samples have. The length penalty is one of them."""


def token_rewards(scores: Tensor, penalties: Tensor, mask: Tensor) -> Tensor:
    """The `[S, L]` rewards per token: the negated penalties, plus each sample's score on its last trained token."""
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return scores[:, None] * is_last - penalties * mask


def gae(batch: AdvantageInput, gamma: float = 1.0, lam: float = 0.95) -> tuple[Tensor, Tensor]:
    """The advantages and returns from generalised advantage estimation (GAE).

    GAE skips masked tokens, such as a tool's output: they are not discounted and get no reward.
    """
    # The loop runs once per token position. It uses numpy, because torch's calls cost several times as much.
    rewards, values, mask = (tensor.T.contiguous().numpy() for tensor in (batch.rewards, batch.values, batch.mask))
    advantages = np.zeros_like(rewards)
    # This holds `value + lam * advantage` of each sample's next trained token.
    bootstrap = np.zeros(len(batch.mask))
    for token in reversed(range(len(mask))):
        advantages[token] = (rewards[token] + gamma * bootstrap - values[token]) * mask[token]
        bootstrap = np.where(mask[token], values[token] + lam * advantages[token], bootstrap)
    result = torch.from_numpy(advantages).T
    return result, result + batch.values


def grpo(batch: AdvantageInput, scale: bool = True) -> tuple[Tensor, Tensor]:
    """A sample's return minus its group's mean. With `scale`, it is divided by the group's standard deviation."""
    returns = _sample_returns(batch)
    advantages = _standardise(returns, batch.groups) if scale else _centre(returns, batch.groups)[0]
    return advantages[:, None] * batch.mask, returns[:, None] * batch.mask


def gdpo(batch: AdvantageInput) -> tuple[Tensor, Tensor]:
    """Standardises each reward term within its group, and then their weighted sums over the whole step.

    So a term counts by its weight, and not by its scale.
    """
    parts = torch.zeros(len(batch.terms), len(batch.groups), dtype=torch.float64)
    for part, (values, weights) in zip(parts, batch.terms.values(), strict=True):
        known = ~values.isnan()
        part[known] = weights[known] * _standardise(values[known], batch.groups[known])
    sums = parts.sum(0)
    sums[is_rounding(sums.abs(), parts.abs().sum(0))] = 0
    # Every group's mean is 0, and so is the step's. Subtracting its rounding would give tied groups an advantage.
    count, squares = batch.sum_over_ranks(torch.stack([sums.new_tensor(len(sums)), sums.square().sum()]))
    deviation = (squares / (count - 1).clamp(min=1)).sqrt()
    advantages = (sums / (deviation + _DEVIATION_FLOOR)).float()
    return advantages[:, None] * batch.mask, batch.scores[:, None] * batch.mask


def rloo(batch: AdvantageInput) -> tuple[Tensor, Tensor]:
    """A sample's return minus the mean return of the other samples in its group."""
    returns = _sample_returns(batch)
    centred, size = _centre(returns, batch.groups)
    advantages = centred * size / (size - 1).clamp(min=1)
    return advantages[:, None] * batch.mask, returns[:, None] * batch.mask


def reinforce_pp(batch: AdvantageInput, gamma: float = 1.0, group_baseline: bool = False) -> tuple[Tensor, Tensor]:
    """Each token's discounted return, whitened over the whole step."""
    rewards = batch.rewards
    if group_baseline:
        centred, _ = _centre(batch.scores, batch.groups)
        baseline = batch.scores - centred
        rewards = rewards - token_rewards(baseline, torch.zeros_like(rewards), batch.mask)
    # With zero values and lam=1, GAE gives the plain discounted return.
    without_critic = replace(batch, rewards=rewards, values=torch.zeros_like(rewards))
    _, returns = gae(without_critic, gamma, lam=1.0)
    return whiten(returns, batch.mask, batch.sum_over_ranks), returns


def _sample_returns(batch: AdvantageInput) -> Tensor:
    """A sample with no trained token has nowhere to hold its score, which still counts in its group's baseline."""
    return batch.rewards.sum(1).where(batch.mask.any(1), batch.scores)


def _group_sums(values: Tensor, groups: Tensor) -> Tensor:
    """For each sample, the sum of the values in its group."""
    ids, member_of = groups.unique(return_inverse=True)
    return values.new_zeros(len(ids)).index_add_(0, member_of, values)[member_of]


def _centre(values: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each value minus its group's mean, and the group's size. Values that differ only by rounding become 0."""
    size = _group_sums(torch.ones_like(values), groups)
    mean = _group_sums(values.double(), groups) / size
    centred = values - mean
    deviation = (_group_sums(centred.square(), groups) / size).sqrt()
    return centred.masked_fill(is_rounding(deviation, mean), 0).float(), size


def _standardise(values: Tensor, groups: Tensor) -> Tensor:
    """Each value minus its group's mean, over its group's standard deviation."""
    centred, size = _centre(values, groups)
    variance = _group_sums(centred.square(), groups) / (size - 1).clamp(min=1)
    return centred / (variance.sqrt() + _DEVIATION_FLOOR)


def whiten(values: Tensor, mask: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
    """Normalises the unmasked entries of all ranks to mean 0 and standard deviation 1.

    A rank may have no such entries. If the entries differ only by rounding, they all become 0.
    """
    kept = values[mask].double()
    local_sums = torch.stack([mask.sum().double(), kept.sum(), kept.square().sum()])
    count, total, squares = sum_over_ranks(local_sums)
    if count < 2:
        return values * mask
    mean = total / count
    variance = (squares / count - mean**2).clamp(min=0)
    if is_rounding(variance.sqrt(), mean):
        return torch.zeros_like(values)
    return ((values.double() - mean) * (variance + 1e-8).rsqrt()).float() * mask


ADVANTAGES: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "gae": gae,
    "grpo": grpo,
    "gdpo": gdpo,
    "rloo": rloo,
    "reinforce_pp": reinforce_pp,
}
SAMPLE_LEVEL = ("grpo", "rloo")
"""The estimators that read only the sum of a sample's rewards."""
