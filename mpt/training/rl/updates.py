"""What the updates of an RL step train on, what each minimises, and what they report together."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mpt.algorithms.losses import LossInput, LossResult, needs_advantage
from mpt.config.rl import PPOConfig, RLConfig
from mpt.data.sample import Sample
from mpt.reporting.metrics import Metrics
from mpt.training.experts import ROUTE_MISMATCH
from mpt.training.learner import Objective
from mpt.training.minibatches import Minibatch
from mpt.training.objectives import PolicyObjective, ValueObjective, with_value_head
from mpt.training.roles import CriticRole

Loss = Callable[[LossInput], LossResult]


@dataclass
class Experience:
    samples: list[Sample]
    """This replica's samples that have a reward, with their advantages and returns."""
    metrics: Metrics
    kl_coef: float
    step: int | None = None
    """The steps that were complete when it was collected. In any later step, it comes from an older policy."""
    is_at_reference: bool = False
    """The actor that collected it was its reference, but for rounding."""


def skips_zero_advantage(config: RLConfig, loss: Loss) -> bool:
    """A critic, and a KL term in the loss, learn from every sample."""
    algorithm = config.algorithm
    has_kl_loss = algorithm.kl_in == "loss" and algorithm.kl_coef > 0
    has_other_loss = has_kl_loss or isinstance(config, PPOConfig)
    return algorithm.skip_zero_advantage and needs_advantage(loss) and not has_other_loss


def objective_of(
    role: str,
    config: RLConfig,
    loss: Loss,
    minibatch: Minibatch,
    experience: Experience,
    step: int,
    earlier: list[Metrics],
) -> Objective:
    """`step` counts the complete steps. `earlier` has the metrics of the updates on this step's earlier minibatches."""
    algorithm = config.algorithm
    is_current = experience.step == step
    is_first_update = is_current and not earlier
    value = ValueObjective(algorithm.value_clip, algorithm.value_coef, minibatch, is_first_update)
    if role == CriticRole.name:
        return value

    has_moved = any(update.get("actor/grad_norm") for update in earlier)
    is_at_reference = is_current and experience.is_at_reference and not has_moved
    kl_coef = experience.kl_coef if algorithm.kl_in == "loss" else 0.0
    temperature = config.rollout.temperature
    policy = PolicyObjective(loss, temperature, minibatch, kl_coef, is_first_update, is_at_reference)
    has_value_head = isinstance(config, PPOConfig) and config.critic.on_actor
    return with_value_head(policy, value) if has_value_head else policy


def with_skipped(metrics: Metrics, minibatch: Minibatch) -> Metrics:
    """Completes the metrics of an update of the actor with the samples that add no gradient."""
    skipped_share = minibatch.skipped.token_count / minibatch.token_count
    metrics = metrics | {"perf/skipped_share": skipped_share}
    if (entropy := minibatch.skipped.entropy) is not None:
        # Their ratios are 1 and their loss is 0, so they would have added nothing to the other means.
        metrics["actor/entropy"] = (metrics["actor/entropy"] or 0) + entropy / minibatch.token_count
        metrics["kl/sampler"] = (metrics["kl/sampler"] or 0) / (1 - skipped_share)
    return metrics


def values_by_metric(updates: list[Metrics], roles: Iterable[str]) -> dict[str, list[float | None]]:
    """The values of each metric whose mean the step reports."""
    values: dict[str, list[float | None]] = defaultdict(list)
    # A step with no usable sample makes no update, and reports these as null.
    values |= {f"{role}/{key}": [] for role in roles for key in ("loss", "grad_norm")}
    for update in updates:
        for name, value in update.items():
            values[name].append(value)
    # Only before the first update does the distance to the sampler measure their disagreement alone.
    values["kl/sampler"] = values["kl/sampler"][:1]
    if ROUTE_MISMATCH in values:
        values[ROUTE_MISMATCH] = values[ROUTE_MISMATCH][:1]
    return values
