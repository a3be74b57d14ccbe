"""The loss of distillation over the whole vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mpt.algorithms.losses import LossResult
from mpt.config.distill import KL_METRIC, DivergenceConfig
from mpt.models.gpt import GPTModel
from mpt.models.scoring import Microbatch, scored_rows
from mpt.models.teacher import taught_rows
from mpt.training.learner import Objective, add_shares
from mpt.training.roles import TeacherRole
from mpt_kernels.head import linear_divergence


@dataclass(frozen=True)
class DivergenceObjective:
    teachers: Sequence[TeacherRole]
    config: DivergenceConfig
    temperature: float
    token_count: int

    def __call__(self, model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> LossResult:
        rows = scored_rows(model, microbatch, hidden)
        options: dict[str, Any] = {**model.head_options, "beta": self.config.head_beta, "temperature": self.temperature}
        losses = []
        metrics: dict[str, Any] = {}
        # A teacher with no row here goes this way too, so that an empty micro-batch keeps its graph.
        for teacher in self.teachers:
            assert teacher.kept_for_updates is not None
            head = teacher.kept_for_updates
            places, teacher_rows = taught_rows(microbatch, list(map(teacher.teaches, microbatch.samples)), head)
            own_rows = rows if len(places) == len(rows) else rows.index_select(0, places)
            total, reverse_kl, entropy = linear_divergence(own_rows, model.head_weight, teacher_rows, head, **options)
            losses.append(total / self.token_count)
            sums = {KL_METRIC: reverse_kl.sum(), "distill/loss": total, "entropy": entropy.sum()}
            add_shares(metrics, {name: each / self.token_count for name, each in sums.items()})
        return self.config.coef * sum(losses[1:], losses[0]), metrics


def with_policy_loss(divergence: DivergenceObjective, policy: Objective) -> Objective:
    def objective(model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> LossResult:
        loss, metrics = divergence(model, microbatch, hidden)
        policy_loss, policy_metrics = policy(model, microbatch, hidden)
        return loss + policy_loss, {**metrics, **policy_metrics}

    return objective
