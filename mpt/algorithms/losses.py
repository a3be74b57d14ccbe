"""Losses, as pure functions. Shapes: S samples, L completion tokens."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

# The exponential of this still fits fp32, with room for sums and for fp16's loss scale.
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
    """The policy's log-probs before this step's first update."""
    sampler_logprobs: Tensor
    ref_logprobs: Tensor | None
    advantages: Tensor
    mask: Tensor
    lengths: Tensor
    """At each token, the number of trained tokens in its sample."""
    kl_coef: float
    """The weight of the KL penalty in the loss. It is 0 when the penalty is in the rewards instead."""
    token_count: int
    """The number of trained tokens in the whole minibatch, over all ranks."""
    sample_count: int


def token_level(loss: Function) -> Function:
    """Promises that a loss is a sum of terms that each depend on one token.

    It is then given runs of tokens as `[n, 1]` instead of whole samples, which saves the head a matmul.
    """
    loss.is_token_level = True  # type: ignore[attr-defined]
    return loss


def _keeps_every_gradient(loss: Function) -> Function:
    """Marks a loss that clips no token's gradient away, so that rounding in its old log-probs does no harm."""
    loss.keeps_every_gradient = True  # type: ignore[attr-defined]
    return loss


def bounded_log_ratio(logprobs: Tensor, others: Tensor) -> Tensor:
    return (logprobs - others).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def kl_estimate(logprobs: Tensor, others: Tensor) -> Tensor:
    """The non-negative k3 estimate of KL(p || q), from log p and log q of tokens that p sampled."""
    log_ratio = bounded_log_ratio(others, logprobs)
    return log_ratio.expm1() - log_ratio


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None) -> Tensor:
    """PPO's clipped loss per token. `clip_high` sets a separate upper bound, and defaults to `clip`."""
    clipped = ratio.clamp(*_clip_range(clip, clip_high))
    return -torch.minimum(ratio * advantages, clipped * advantages)


def _clip_range(clip: float, clip_high: float | None) -> tuple[float, float]:
    return 1 - clip, 1 + (clip if clip_high is None else clip_high)


@token_level
def ppo_loss(
    batch: LossInput,
    clip: float = 0.2,
    clip_high: float | None = None,
    entropy_coef: float = 0.0,
    mean_of_samples: bool = False,
    max_importance: float = 5.0,
) -> LossResult:
    """The clipped surrogate, averaged over the minibatch's tokens.

    With `mean_of_samples`, it is averaged within each sample first, and then over the samples.
    """
    return _policy_loss(batch, _token_ratio(batch), clip, clip_high, entropy_coef, mean_of_samples, max_importance)


def gspo_loss(
    batch: LossInput,
    clip: float = 3e-4,
    clip_high: float | None = 4e-4,
    entropy_coef: float = 0.0,
    max_importance: float = 5.0,
) -> LossResult:
    """The clipped surrogate with one ratio per sample: the geometric mean of its tokens' ratios."""
    log_ratios = bounded_log_ratio(batch.logprobs, batch.old_logprobs) / batch.lengths.clamp(min=1)
    ratio = log_ratios.sum(1, keepdim=True).exp()
    return _policy_loss(
        batch, ratio, clip, clip_high, entropy_coef, mean_of_samples=True, max_importance=max_importance
    )


@token_level
def dr_grpo_loss(
    batch: LossInput,
    length: float,
    clip: float = 0.2,
    clip_high: float | None = None,
    entropy_coef: float = 0.0,
    max_importance: float = 5.0,
) -> LossResult:
    """The clipped surrogate, summed over tokens and divided as if every sample had this `length`."""
    ratio = _token_ratio(batch)
    losses = _with_kl(batch, clipped_surrogate(ratio, batch.advantages, clip, clip_high), max_importance)
    loss = (losses * batch.mask).sum() / (batch.sample_count * length)
    return loss - _entropy_bonus(batch, entropy_coef), _clip_metrics(batch, ratio, *_clip_range(clip, clip_high))


@token_level
@_keeps_every_gradient
def cispo_loss(
    batch: LossInput, max_ratio: float = 5.0, entropy_coef: float = 0.0, max_importance: float = 5.0
) -> LossResult:
    """REINFORCE, averaged over the minibatch's tokens. Each is weighted by its ratio, up to `max_ratio`."""
    ratio = _token_ratio(batch).detach()
    losses = _with_kl(batch, -ratio.clamp(max=max_ratio) * batch.advantages * batch.logprobs, max_importance)
    loss = (losses * _token_mean_weights(batch)).sum()
    return loss - _entropy_bonus(batch, entropy_coef), _clip_metrics(batch, ratio, 0, max_ratio)


@token_level
@_keeps_every_gradient
def sapo_loss(
    batch: LossInput,
    temperature_pos: float = 1.0,
    temperature_neg: float = 1.05,
    entropy_coef: float = 0.0,
    max_importance: float = 5.0,
) -> LossResult:
    """A sigmoid of the ratio takes the clip's place. It is averaged within each sample, and then over the samples.

    The temperature, chosen by the advantage's sign, says how fast a gradient fades as the ratio leaves 1.
    """
    temperatures = torch.full_like(batch.advantages, temperature_neg).masked_fill(batch.advantages > 0, temperature_pos)
    gated_ratio = torch.sigmoid(temperatures * (_token_ratio(batch) - 1)) * 4 / temperatures
    losses = _with_kl(batch, -gated_ratio * batch.advantages, max_importance)
    return (losses * _sample_mean_weights(batch)).sum() - _entropy_bonus(batch, entropy_coef), {}


def _policy_loss(
    batch: LossInput,
    ratio: Tensor,
    clip: float,
    clip_high: float | None,
    entropy_coef: float,
    mean_of_samples: bool,
    max_importance: float,
) -> LossResult:
    losses = _with_kl(batch, clipped_surrogate(ratio, batch.advantages, clip, clip_high), max_importance)
    if entropy_coef:
        losses = losses - entropy_coef * batch.entropy
    weights = _sample_mean_weights(batch) if mean_of_samples else _token_mean_weights(batch)
    return (losses * weights).sum(), _clip_metrics(batch, ratio, *_clip_range(clip, clip_high))


def _token_ratio(batch: LossInput) -> Tensor:
    return bounded_log_ratio(batch.logprobs, batch.old_logprobs).exp()


def _with_kl(batch: LossInput, surrogate: Tensor, max_importance: float) -> Tensor:
    """Each token's surrogate and KL penalty, both corrected for the weights that sampled it."""
    # This is decoupled PPO's importance weight. It is 1 unless older weights sampled the token.
    importance = bounded_log_ratio(batch.old_logprobs, batch.sampler_logprobs).exp().clamp(max=max_importance)
    losses = importance * surrogate
    if not batch.kl_coef or batch.ref_logprobs is None:
        return losses
    # Without the ratio, this term's gradient would not be that of the KL.
    return losses + batch.kl_coef * importance * _token_ratio(batch) * kl_estimate(batch.logprobs, batch.ref_logprobs)


def _token_mean_weights(batch: LossInput) -> Tensor:
    return batch.mask / batch.token_count


def _sample_mean_weights(batch: LossInput) -> Tensor:
    return batch.mask / (batch.lengths.clamp(min=1) * batch.sample_count)


def _entropy_bonus(batch: LossInput, coef: float) -> Tensor | float:
    return coef * (batch.entropy * _token_mean_weights(batch)).sum() if coef else 0.0


def _clip_metrics(batch: LossInput, ratio: Tensor, lowest: float, highest: float) -> dict[str, Tensor]:
    is_clipped = (ratio < lowest) | (ratio > highest)
    return {"clip_fraction": (is_clipped * _token_mean_weights(batch)).sum()}


def value_errors(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """For each token, half the larger of the plain and the clipped squared error."""
    errors = (values - returns).square()
    if clip is not None:
        clipped = values.clamp(old_values - clip, old_values + clip)
        errors = torch.maximum(errors, (clipped - returns).square())
    return errors / 2


LOSSES: dict[str, Callable[..., LossResult]] = {
    "ppo": ppo_loss,
    "gspo": gspo_loss,
    "cispo": cispo_loss,
    "sapo": sapo_loss,
    "dr_grpo": dr_grpo_loss,
}


def needs_advantage(loss: Callable[..., LossResult]) -> bool:
    """Whether, without a KL term, zero advantages give zero gradient. That is known only of the built-in losses."""
    is_built_in = isinstance(loss, functools.partial) and loss.func in LOSSES.values()
    return is_built_in and not getattr(loss, "keywords", {}).get("entropy_coef")
