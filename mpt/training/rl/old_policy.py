"""The actor before a step's updates: its log-probs as training rounds them, and whether it is the reference."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mpt.config.distill import DistillConfig
from mpt.config.rl import RLConfig
from mpt.data.sample import Sample
from mpt.models.gpt import GPTModel
from mpt.models.routing import with_routing
from mpt.models.scoring import Microbatch, from_last_stage, per_sample, scored_rows
from mpt.training.minibatches import Minibatch
from mpt.training.role_specs import needs_reference


def reads_old_logprobs(config: RLConfig) -> bool:
    """A step's first update computes them for itself. Later updates read them, and so does a KL before the update."""
    has_sampled_teacher_kl = isinstance(config, DistillConfig) and config.distill.is_sampled
    has_later_updates = config.algorithm.epochs * config.algorithm.minibatches > 1
    return has_later_updates or needs_reference(config) or has_sampled_teacher_kl


def complete_logprobs(sample: Sample) -> None:
    """The sampler's log-probs and the old policy's stand in for each other. A sample that trains nothing needs none."""
    if sample.old_logprobs is None:
        sample.old_logprobs = sample.sampler_logprobs
    if sample.old_logprobs is None and not sample.loss_mask.any():
        sample.old_logprobs = np.zeros(len(sample.loss_mask), np.float32)
    if sample.sampler_logprobs is None:
        sample.sampler_logprobs = sample.old_logprobs


def with_exact_old_logprobs(
    minibatch: Minibatch, actor: GPTModel, temperature: float, replays_routes: bool
) -> Minibatch:
    """A copy whose old log-probs are exactly those that its update would compute with the actor's present weights.

    Rounding depends on how samples are packed, so the pass uses the micro-batches that the update will use.
    """
    copy = replace(minibatch, samples=[replace(sample) for sample in minibatch.samples])
    microbatches = with_routing(actor, copy.microbatches(actor.layout), replays_routes)
    scored = _training_logprobs(actor, microbatches, temperature)
    for sample, logprobs in per_sample(copy.samples, scored):
        sample.old_logprobs = logprobs
    if minibatch.without_gradient:
        others = with_exact_old_logprobs(minibatch.without_gradient, actor, temperature, replays_routes)
        copy = replace(copy, without_gradient=others)
    return copy


def equals_reference(actor: GPTModel, reference: GPTModel) -> bool:
    """Whether the two give the same distribution, judged by their weights. Every rank calls this."""
    is_equal_here = actor.config == reference.config and _has_same_weights(actor, reference)
    (differs,) = actor.layout.world.largest([int(not is_equal_here)])
    return not differs


def _training_logprobs(model: GPTModel, microbatches: Sequence[Microbatch], temperature: float) -> np.ndarray:
    def head(index: int, hidden: Tensor) -> Tensor:
        microbatch = microbatches[index]
        logprobs = model.token_logprobs(scored_rows(model, microbatch, hidden), microbatch.targets, temperature)
        return microbatch.joined(logprobs)

    batches = [microbatch.batch for microbatch in microbatches]
    return from_last_stage(model.run_batches(batches, head, as_in_training=True), model.layout)


def _has_same_weights(actor: GPTModel, reference: GPTModel) -> bool:
    """Stops at the first tensor that differs, so a trained actor costs one comparison."""
    own, theirs = dict(actor.named_parameters()), dict(reference.named_parameters())
    if not theirs.keys() <= own.keys():
        return False
    for name, weight in own.items():
        if name in theirs:
            if not (weight.is_set_to(theirs[name]) or torch.equal(weight, theirs[name])):
                return False
        # Only the actor has this tensor: a value head, or a new adapter, which adds nothing while its B is zero.
        elif name.endswith("lora_B") and weight.any():
            return False
    return True
