"""Losses, as pure functions. Shapes: S samples, L completion tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

# exp() of this still fits fp32 with room for sums and for fp16's loss scale.
MAX_LOG_RATIO = 20.0

LossResult = tuple[Tensor, Mapping[str, Tensor | float]]
"""A micro-batch's share of the loss and of each metric. Shares are added over micro-batches and ranks."""
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class LossInput:
    """Whole samples as fp32 `[S, L]`, zero where `mask` is False. Only `logprobs` and `entropy` have gradients."""

    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor
    """From the policy before this step's first update."""
    sampler_logprobs: Tensor
    ref_logprobs: Tensor | None
    advantages: Tensor
    mask: Tensor
    token_count: int
    """Trained tokens in the whole minibatch, over all ranks."""
    sample_count: int


def token_level(loss: Function) -> Function:
    """Promises that a loss is a sum of terms that each depend on one token.

    It is then given runs of tokens as `[n, 1]` instead of whole samples, which saves the head a matmul.
    """
    loss.is_token_level = True  # type: ignore[attr-defined]
    return loss


def bounded_log_ratio(logprobs: Tensor, others: Tensor) -> Tensor:
    return (logprobs - others).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def kl_estimate(logprobs: Tensor, others: Tensor) -> Tensor:
    """The non-negative k3 estimate of KL(p || q), from log p and log q of tokens that p sampled."""
    log_ratio = bounded_log_ratio(others, logprobs)
    return log_ratio.expm1() - log_ratio


@token_level
def ppo_loss(batch: LossInput, clip: float = 0.2, entropy_coef: float = 0.0) -> LossResult:
    """The clipped surrogate, less an entropy bonus, as a mean over the minibatch's tokens."""

    def mean(values: Tensor) -> Tensor:
        return (values * batch.mask).sum() / batch.token_count

    ratio = bounded_log_ratio(batch.logprobs, batch.old_logprobs).exp()
    clipped = ratio.clamp(1 - clip, 1 + clip)
    loss = -mean(torch.minimum(ratio * batch.advantages, clipped * batch.advantages))
    if entropy_coef:
        loss = loss - entropy_coef * mean(batch.entropy)
    return loss, {"clip_fraction": mean(ratio != clipped)}


def value_errors(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """For each token, half the larger of the plain and the clipped squared error."""
    errors = (values - returns).square()
    if clip is not None:
        errors = torch.maximum(errors, (values.clamp(old_values - clip, old_values + clip) - returns).square())
    return errors / 2


LOSSES = {"ppo": ppo_loss}
