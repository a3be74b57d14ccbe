"""On-policy distillation: the student samples, and learns a teacher's distribution at each of its own tokens."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt.algorithms.losses import needs_advantage
from mpt.checkpoint.continuity import require_same_data
from mpt.config.distill import KL_METRIC, DistillConfig
from mpt.data.sample import Sample
from mpt.data.sources import require_known_sources
from mpt.errors import require, require_default
from mpt.reporting.metrics import Metrics
from mpt.training.evaluation_log import Values
from mpt.training.learner import Objective
from mpt.training.minibatches import Minibatch, schedule_pass
from mpt.training.rl.divergence import DivergenceObjective, with_policy_loss
from mpt.training.rl.estimation import Estimate
from mpt.training.rl.evaluation import SUMS
from mpt.training.rl.placement import merge_metrics
from mpt.training.rl.source import Batches
from mpt.training.rl.task import Task
from mpt.training.rl.trainer import RLTrainer
from mpt.training.rl.updates import Experience
from mpt.training.roles import ActorRole, Role, TeacherRole, annotate_on_own_layout

_KL_SUM = f"{SUMS}kl"
_KL_TOKENS = f"{SUMS}tokens"


class DistillTrainer(RLTrainer):
    """It takes the arguments of `GRPOTrainer`. Rewards are optional."""

    schema = DistillConfig
    config: DistillConfig
    _has_policy_loss = False
    """Whether the present updates have a policy loss, besides any divergence over the vocabulary."""

    @property
    def teachers(self) -> list[TeacherRole]:
        return [role for role in self.roles.all if isinstance(role, TeacherRole)]

    def learn(self, experience: Experience) -> Metrics:
        self._has_policy_loss = self._needs_policy_loss(experience.samples)
        return {KL_METRIC: None} | _without_missing_rewards(super().learn(experience))

    def evaluate(self) -> Metrics:
        """Each set's KL comes first, so that it decides the best checkpoint."""
        log = self.standalone_log
        waiting: list[tuple[str, list[Sample]]] = []

        def on_samples(key: str, samples: list[Sample]) -> Values:
            if not log:
                # The teacher may be on other ranks, so it reads these once generation has ended.
                waiting.append((key, samples))
                return {}
            # A round must be complete when it is logged, since a resumed evaluation does not sample it again.
            total, tokens = self._evaluation_sums(samples)
            return {_KL_SUM: [total], _KL_TOKENS: [tokens]} if self.layout.dp.is_first else {}

        prefixes: dict[str, str] = {}
        if self.source:
            self.source.task.evaluator.on_samples = on_samples
            prefixes = self.source.task.evaluator.prefixes
        metrics = super().evaluate()
        prefixes, keys = self.layout.job.broadcast_object(
            (prefixes, [key for key, _ in waiting]), self.handover.first_rank
        )
        sums = {key: defaultdict(list, log.values(key) if log else {}) for key in prefixes}
        for key in keys:
            samples, _ = self.handover.move(waiting.pop(0)[1] if waiting else [])
            with self.roles.optimizers_parked():
                total, tokens = self._evaluation_sums(samples) if self.actor else (0.0, 0.0)
            sums[key][_KL_SUM].append(total)
            sums[key][_KL_TOKENS].append(tokens)
        divergences: Metrics = {}
        for key, prefix in prefixes.items():
            tokens = sum(sums[key][_KL_TOKENS])
            divergences[prefix + KL_METRIC] = sum(sums[key][_KL_SUM]) / tokens if tokens else None
        return merge_metrics(divergences, self.layout) | _without_missing_rewards(metrics)

    def job_state(self) -> dict[str, Any]:
        return super().job_state() | {"teachers": self._fingerprints}

    def restore_job(self, state: dict[str, Any], is_resume: bool) -> None:
        if self.teachers:
            require_same_data(state["teachers"], self._fingerprints, is_resume)
        super().restore_job(state, is_resume)

    @property
    def _fingerprints(self) -> dict[str, str]:
        return {teacher.key: teacher.fingerprint for teacher in self.teachers}

    @property
    def _skips_zero_advantage(self) -> bool:
        """Every sample learns from the teacher."""
        return False

    def _check_task(self, task: Task) -> None:
        teacher = self.config.teacher
        sources = {key: prompts.sources.names for key, prompts in task.data.sets.items()}
        # `mpt eval` does not read the training data, whose sources the keys may name.
        if self.trains:
            require_known_sources("teacher.by_source", teacher.by_source, set().union(*sources.values()))
        for key, names in sources.items():
            for name in names:
                rows = f"the source {name!r}" if name else "rows without a source"
                require(teacher.path_of(name), f"No teacher is given for {rows} in {key}. Set teacher.path.")
        if task.scorer.names:
            self.config.require_groups()
        if not task.has_reward:
            require_default("algorithm", self.config.algorithm, "length_buffer", when="without a reward")

    def _needs_policy_loss(self, samples: Sequence[Sample]) -> bool:
        """Without rewards it would add nothing to the gradient, and cost a second pass through the head."""
        algorithm = self.config.algorithm
        has_own_terms = algorithm.kl_coef or ":" in algorithm.advantage or not needs_advantage(self.loss)
        if self.config.distill.is_sampled or has_own_terms:
            return True
        return self._on_any_rank(any(sample.score for sample in samples))

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self.layout.dp.largest([condition])[0])

    def _run_scorers(self, scorers: list[Role], samples: list[Sample]) -> bool:
        others = [role for role in scorers if not isinstance(role, TeacherRole)]
        is_reference = False
        # Only the policy loss reads the log-probs of the actor and the reference.
        if others and self._needs_policy_loss(samples):
            is_reference = super()._run_scorers(others, samples)
        for role in scorers:
            if isinstance(role, TeacherRole):
                super()._run_scorers([role], list(filter(role.teaches, samples)))
        return is_reference

    def _estimate(self, samples: list[Sample], batches: Batches, is_reference: bool) -> Estimate:
        """A sample without a reward stays out of its group's baseline, and has only the teacher to learn from."""
        if any(sample.score for sample in samples):
            self.config.require_groups()
        has_scores = self._on_any_rank(any(sample.score is not None for sample in samples))
        for sample in samples:
            sample.advantages = np.zeros(len(sample.loss_mask), np.float32)
            if not has_scores:
                sample.score = 0.0
        scored = [sample for sample in samples if sample.score is not None]
        estimate = super()._estimate(scored, batches, is_reference)
        # The teacher's gradient is real, so the actor is never taken for its reference because of rounding alone.
        estimate = replace(estimate, is_at_reference=is_reference)
        if not (self.config.distill.is_sampled and self.teachers):
            return estimate
        for sample in samples:
            sample.advantages = sample.advantages - self.config.distill.coef * _log_ratios(sample)
        kl = self._per_token(sum(float(_log_ratios(sample).sum()) for sample in samples), samples)
        return replace(estimate, metrics=estimate.metrics | {KL_METRIC: kl})

    def _objective(self, role: str, minibatch: Minibatch, experience: Experience, earlier: list[Metrics]) -> Objective:
        policy = super()._objective(role, minibatch, experience, earlier)
        if self.config.distill.is_sampled:
            return policy
        divergence = self._divergence(minibatch.token_count)
        return with_policy_loss(divergence, policy) if self._has_policy_loss else divergence

    def _divergence(self, token_count: int) -> DivergenceObjective:
        return DivergenceObjective(self.teachers, self.config.distill, self.config.rollout.temperature, token_count)

    def _evaluation_sums(self, samples: list[Sample]) -> tuple[float, float]:
        """The reverse KL at the temperature of training, summed over all replicas' tokens, and their number."""
        total = sum(map(self._summed_kl, self._in_step_sized_parts(samples)))
        return self._with_token_count(total, samples)

    def _in_step_sized_parts(self, samples: list[Sample]) -> Iterator[list[Sample]]:
        """Yields copies, so that no more of the teacher's hidden states exist at once than in a step."""
        rollout, dp = self.config.rollout, self.layout.dp
        size = -(-rollout.prompts_per_step * rollout.samples_per_prompt // dp.size)
        (most,) = dp.largest([len(samples)])
        for start in range(0, most, size):
            yield [replace(sample) for sample in samples[start : start + size]]

    def _summed_kl(self, samples: list[Sample]) -> float:
        """This replica's term of the sum over all replicas' tokens."""
        layout = self.layout
        actor = self.roles.find(ActorRole)
        assert actor
        for teacher in self.teachers:
            self._annotate_untimed(teacher, list(filter(teacher.teaches, samples)))
        if self.config.distill.is_sampled:
            self._annotate_untimed(actor, samples)
            return sum(float(_log_ratios(sample).sum()) for sample in samples)
        microbatches = schedule_pass(samples, actor.model, self.microbatch_tokens)[0].microbatches(layout)
        objective = self._divergence(token_count=1)

        def head(index: int, hidden: Tensor) -> Tensor:
            return torch.as_tensor(objective(actor.model, microbatches[index], hidden)[1][KL_METRIC])

        with actor.active():
            sums = actor.model.run_batches([microbatch.batch for microbatch in microbatches], head)
        return layout.pp.broadcast_object(sum(map(float, sums)), layout.pp.size - 1)

    def _annotate_untimed(self, role: Role, samples: list[Sample]) -> None:
        annotate_on_own_layout(role, samples, self.layout, self.microbatch_tokens)

    def _per_token(self, own_total: float, samples: Sequence[Sample]) -> float | None:
        total, tokens = self._with_token_count(own_total, samples)
        return total / tokens if tokens else None

    def _with_token_count(self, own_total: float, samples: Sequence[Sample]) -> tuple[float, float]:
        own_tokens = sum(np.count_nonzero(sample.loss_mask) for sample in samples)
        total, tokens = self.layout.dp.sum_(torch.tensor([own_total, own_tokens], dtype=torch.float64)).tolist()
        return total, tokens


def _without_missing_rewards(metrics: Metrics) -> Metrics:
    """Where a step, a set or a source has no mean reward, its other metrics of rewards would only mislead."""
    means = (re.fullmatch(r"(.*/|)reward(/mean)?", name) for name, value in metrics.items() if value is None)
    prefixes = [mean[1] for mean in means if mean]
    dropped = tuple(prefix + kind for prefix in prefixes for kind in ("reward", "pass@", "zero_signal_share"))
    return {name: value for name, value in metrics.items() if not name.startswith(dropped)}


def _log_ratios(sample: Sample) -> np.ndarray:
    """The student's log-prob less the teacher's, at the trained tokens. Its mean estimates the reverse KL."""
    assert sample.old_logprobs is not None and sample.teacher_logprobs is not None
    return np.where(sample.loss_mask, sample.old_logprobs - sample.teacher_logprobs, np.float32(0))
