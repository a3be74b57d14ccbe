"""Connects the losses of `mpt.algorithms` to the heads of the actor and the critic."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from mpt.algorithms.losses import LossInput, LossResult, kl_estimate, value_errors
from mpt.errors import require
from mpt.models.gpt import GPTModel
from mpt.models.scoring import Microbatch, scored_rows, scored_values
from mpt.training.learner import Objective, add_shares
from mpt.training.minibatches import Minibatch
from mpt_kernels.head import linear_logprobs, linear_token_loss


@dataclass(frozen=True)
class PolicyObjective:
    loss: Callable[[LossInput], LossResult]
    temperature: float
    minibatch: Minibatch
    kl_coef: float = 0.0
    is_first_update: bool = False
    """The weights are still the old policy's. This pass then gives the old log-probs too, and every ratio is 1."""
    is_at_reference: bool = False
    """The weights are the reference's. This pass then gives its log-probs too, and the KL is 0."""

    def __call__(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> LossResult:
        fixed = _fixed_inputs(microbatch)
        tokens = self.minibatch.token_count
        metrics: dict[str, Any] = {}

        def evaluate(shape: Callable[[Tensor], Tensor], logprobs: Tensor, entropy: Tensor, rows: slice) -> Tensor:
            values = {"logprobs": logprobs, "entropy": entropy} | {name: each[rows] for name, each in fixed.items()}
            if self.is_first_update:
                values["old_logprobs"] = logprobs.detach()
            if self.is_at_reference:
                values["ref_logprobs"] = logprobs.detach()
            shaped: dict[str, Any] = {"ref_logprobs": None} | {name: shape(each) for name, each in values.items()}
            batch = LossInput(
                **shaped, kl_coef=self.kl_coef, token_count=tokens, sample_count=self.minibatch.sample_count
            )
            loss, shares = _checked(self.loss(batch))
            add_shares(metrics, shares)
            return loss

        head = scored_rows(model, microbatch, hidden), model.head_weight, microbatch.targets
        options: dict[str, Any] = {**model.head_options, "temperature": self.temperature}
        # An empty micro-batch goes this way too: it keeps the graph and never calls the loss.
        if getattr(self.loss, "is_token_level", False) or not microbatch.samples:
            on_chunk = functools.partial(evaluate, lambda each: each[:, None])
            loss, logprobs, entropy = linear_token_loss(*head, on_chunk, **options)
        else:
            logprobs, entropy = cast(tuple[Tensor, Tensor], linear_logprobs(*head, **options))
            loss = evaluate(microbatch.grid(), logprobs, entropy, slice(None))
            loss, shares = microbatch.counted_once((loss, metrics))
            metrics.update(shares)
        metrics["entropy"] = entropy.detach().sum() / tokens
        current = logprobs.detach()
        old = current if self.is_first_update else fixed["old_logprobs"]
        metrics["kl/old"] = kl_estimate(old, current).sum() / tokens
        metrics["kl/sampler"] = kl_estimate(fixed["sampler_logprobs"], current).sum() / tokens
        return loss, metrics


@dataclass(frozen=True)
class ValueObjective:
    clip: float | None
    coef: float
    minibatch: Minibatch
    is_first_update: bool = False
    """No value has moved yet, so only rounding could reach the clip."""

    def __call__(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> LossResult:
        values = scored_values(model, microbatch, hidden).squeeze(1)
        clip = None if self.is_first_update else self.clip
        old_values = microbatch.scored(lambda sample: sample.values)
        errors = value_errors(values, old_values, microbatch.scored(lambda sample: sample.returns), clip)
        return self.coef * errors.sum() / self.minibatch.token_count, {}


def with_value_head(policy: PolicyObjective, value: ValueObjective) -> Objective:
    """The sum of both losses, for an actor that carries the value head."""

    def objective(model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> LossResult:
        policy_loss, metrics = policy(model, microbatch, hidden)
        value_loss, _ = value(model, microbatch, hidden)
        return policy_loss + value_loss, {**metrics, "loss": policy_loss, "critic/loss": value_loss}

    return objective


def _fixed_inputs(microbatch: Microbatch) -> dict[str, Tensor]:
    """The fields of `LossInput` that do not depend on the weights, with an entry per scored token."""
    lengths = np.array([sample.loss_mask.sum() for sample in microbatch.samples], np.int64)
    fixed = {
        "old_logprobs": microbatch.scored(lambda sample: sample.old_logprobs),
        "sampler_logprobs": microbatch.scored(lambda sample: sample.sampler_logprobs),
        "advantages": microbatch.scored(lambda sample: sample.advantages),
        "mask": torch.ones_like(microbatch.targets, dtype=torch.bool),
        "lengths": microbatch.own_scored(lengths.repeat(lengths).astype(np.float32)),
    }
    if all(sample.ref_logprobs is not None for sample in microbatch.samples):
        fixed["ref_logprobs"] = microbatch.scored(lambda sample: sample.ref_logprobs)
    return fixed


def _checked(result: Any) -> LossResult:
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    is_scalar = is_pair and isinstance(result[0], Tensor) and result[0].ndim == 0
    require(
        is_scalar and (result[0].requires_grad or not torch.is_grad_enabled()),
        "algorithm.loss must return a scalar tensor that depends on logprobs or entropy, and a dict of metrics.",
    )
    return result
