"""PPO and GRPO: collect experience with the current policy, then learn from it."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mpt.algorithms.choice import choose_function
from mpt.algorithms.losses import LOSSES
from mpt.algorithms.rounding import has_narrow_clip
from mpt.checkpoint.continuity import require_same_reference
from mpt.checkpoint.reading import Checkpoint
from mpt.config.parallel import ParallelConfig
from mpt.config.rl import CriticConfig, GRPOConfig, PPOConfig, RLConfig
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.models.gpt import GPTModel
from mpt.models.pretrained import Pretrained
from mpt.models.roles import Actor, Critic
from mpt.models.scoring import forward_scores, make_microbatches, per_sample
from mpt.parallel.layout import Layout
from mpt.parallel.offload import Offload
from mpt.reporting.console import is_milestone
from mpt.reporting.metrics import Metrics, means
from mpt.rollout.build import build_rollout
from mpt.rollout.hybrid import HybridEngine
from mpt.rollout.interface import RolloutEngine
from mpt.seeds import derive_seed
from mpt.training.learner import Objective
from mpt.training.minibatches import Minibatch, deal_minibatches
from mpt.training.objectives import PolicyObjective, ValueObjective, with_value_head
from mpt.training.rl.estimation import Estimate, Estimator
from mpt.training.rl.old_policy import equals_reference, rescored
from mpt.training.rl.placement import Bridge
from mpt.training.rl.source import Batches, Functions, Given, SampleSource
from mpt.training.trainer import Trainer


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


class RLTrainer(Trainer[RLConfig]):
    """`prompts` and `eval_prompts` take the place of `data.train` and `data.eval`: strings, chats or dict rows.

    `reward_fn` adds to `reward.function`, and `metric_fn` to `eval.function`. `engine` replaces `rollout.engine`.
    """

    schema: type[RLConfig]

    def __init__(
        self,
        config: RLConfig,
        *,
        prompts: Iterable[Any] | None = None,
        eval_prompts: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        reward_fn: Functions = (),
        metric_fn: Functions = (),
        engine: RolloutEngine | None = None,
        layout: Layout | None = None,
    ) -> None:
        require(isinstance(config, self.schema), f"{type(self).__name__} needs a {self.schema.__name__}.")
        super().__init__(config, layout)
        self.given_functions = {"reward_fn": reward_fn, "metric_fn": metric_fn}
        config, loader, algorithm = self.config, self.loader, self.config.algorithm
        self.loss = choose_function("algorithm.loss", algorithm.loss, algorithm.loss_args, LOSSES)
        self.estimator, self.bridge = Estimator(algorithm, self.layout.dp, loader.precision), Bridge(self.layout)
        self.critic_config = critic = config.critic if isinstance(config, PPOConfig) else None
        self._has_value_head = bool(critic and critic.on_actor)
        holds_critic = critic and not critic.on_actor and (self.layout.placement or not self.bridge.is_split)
        critic_origin = loader.companion("critic.path", critic.path if critic else None, is_loaded=bool(holds_critic))
        reference = loader.companion("reference.path", config.reference.path, is_loaded=not self.layout.placement)
        self.source: SampleSource | None = None
        self.actor: Actor | None = None
        self.critic: Critic | None = None
        self.reference: GPTModel | None = None
        self._reference_print: str | None = None

        if not self.layout.placement:
            positions = min(origin.config.max_positions for origin in (loader.origin, critic_origin, reference))
            given = Given(prompts, eval_prompts, reward_fn, metric_fn)
            self.source = SampleSource(config, given, loader, positions, self.console)
            self._load_policy(reference)
            self.source.connect(engine or build_rollout(config.rollout, self.actor, loader.tokenizer))
        if critic and holds_critic:
            self.critic, learner = loader.trained("critic", Critic, critic_origin, critic.lr)
            self.learners.append(learner)
        self._frozen, self._optimizer_state = self._offloads() if config.train.offload else (Offload(), Offload())
        self._frozen.park()
        self._finish_loading(type(self).__name__.removesuffix("Trainer"))

    def train_step(self) -> Metrics:
        return self.learn(self.collect())

    def collect(self) -> Experience:
        """Generates and scores the next prompts, and estimates advantages."""
        source, kl_coef = self.source, self.estimator.kl_coef
        metrics, estimate = Metrics(), Estimate({})
        with self._optimizer_state.parked():
            samples, batches = source.draw(self.step, self.stopwatch) if source else ([], Batches())
            with self.stopwatch("forward"):
                is_reference = self._add_model_outputs(self.bridge.to_critic(samples))
                self.bridge.return_values(samples)
        with self.stopwatch("estimate"):
            if source:
                metrics = source.describe(batches, self.step)
                estimate = self.estimator.estimate(
                    samples, bool(self.reference), bool(self.critic_config), is_reference
                )
                metrics |= estimate.metrics
            if source and self.output:
                source.save(batches, self.output, self.step + 1)
                for completion in batches[0][0].completions[: is_milestone(self.step + 1, self.config.train.steps)]:
                    self.console.sample(completion.prompt.content, completion.text)
            return Experience(self.bridge.to_critic(samples), metrics, kl_coef, self.step, estimate.is_at_reference)

    def learn(self, experience: Experience) -> Metrics:
        """Updates the actor and the critic, and completes the step. Returns all its metrics."""
        step = self.step + 1
        # A step with no usable sample makes no update, and reports these as null.
        history = defaultdict[str, list[float | None]](
            list, {f"{each.name}/{key}": [] for each in self.learners for key in ("loss", "grad_norm")}
        )
        is_current = experience.step == self.step
        minibatches = self._minibatches(experience.samples, step)
        for index, minibatch in enumerate(self._with_exact_ratios(minibatches) if is_current else minibatches):
            is_first = is_current and index == 0
            is_at_reference = is_current and experience.is_at_reference and not any(history["actor/grad_norm"])
            with self.stopwatch("pack"):
                microbatches = make_microbatches(minibatch.samples, self.microbatch_tokens, self.layout)
            for learner in self.learners:
                objective = self._objective(learner.name, minibatch, experience.kl_coef, is_first, is_at_reference)
                with self.stopwatch(learner.name):
                    update = learner.update(microbatches, objective, step)
                for name, result in update.items():
                    history[name].append(result)
        # Only before the first update does the distance to the sampler measure their disagreement alone.
        history["kl/sampler"] = history["kl/sampler"][:1]
        self.step = step
        with self.stopwatch("wait"):
            self.layout.job.barrier()
        metrics = self.bridge.merge(experience.metrics | means(history) | self.stopwatch.take())
        return metrics | {"perf/tokens_per_second": (metrics["perf/tokens"] or 0) / (metrics["time/step"] or 1)}

    def evaluate(self) -> Metrics:
        with self._optimizer_state.parked():
            source = self.source
            return self.bridge.merge(source.evaluator.run(source.collector, self.step, self.console) if source else {})

    def preview(self) -> list[str]:
        """What `--dry-run` shows of the data."""
        return self.source.preview() if self.source else []

    def holding_state(self) -> contextlib.AbstractContextManager[None]:
        return self._optimizer_state.held()

    def rest(self) -> None:
        if self.source and isinstance(engine := self.source.collector.engine, HybridEngine):
            engine.engine.free_memory()

    def close(self) -> None:
        if self.source:
            self.source.collector.engine.shutdown()

    def job_state(self) -> dict[str, Any]:
        if not self.source:
            return {}
        return self.source.state() | {"reference": self._reference_print, **self.estimator.state()}

    def rank_state(self) -> Any:
        return self.source.stream.unfinished() if self.source else None

    def restore_job(self, state: dict[str, Any], is_resume: bool) -> None:
        if not self.source:
            return
        self.source.restore(state, is_resume)
        require_same_reference(state.get("reference"), self._reference_print, is_resume, self.config.reference.path)
        self.estimator.restore(state)

    def restore_ranks(self, checkpoint: Checkpoint) -> None:
        if self.source:
            self.source.stream.restore(self.source.stream.position, checkpoint.rank_states())

    def _create_layout(self) -> Layout:
        parallel, critic = self.config.parallel, getattr(self.config, "critic", CriticConfig())
        return Layout.create(
            parallel, apart=(critic.ranks, ParallelConfig(critic.tp, critic.pp)) if critic.ranks else None
        )

    def _load_policy(self, reference: Pretrained) -> None:
        algorithm, loader = self.config.algorithm, self.loader
        self.actor, learner = loader.trained("actor", Actor, loader.origin, None, value_head=self._has_value_head)
        self.learners.append(learner)
        if algorithm.kl_coef > 0 or algorithm.loss not in LOSSES:
            self.reference = loader.reference(self.actor, reference)
            self._reference_print = loader.fingerprint(reference)

    def _offloads(self) -> tuple[Offload, Offload]:
        """Of the reference and of the optimizers. A reward model offloads itself."""
        trained = [weight for learner in self.learners for weight in learner.model.parameters()]
        buckets = [bucket for learner in self.learners for bucket in learner.optimizer.buckets]
        state = [tensor for bucket in buckets for kind, tensor in bucket.state.items() if kind != "gradient"]
        if self.source:
            self.source.scorer.offload_model()
        return (
            Offload(self.reference.parameters() if self.reference else (), spared=trained),
            Offload(state, zeroed=[bucket.gradients for bucket in buckets], spared=trained),
        )

    def _add_model_outputs(self, samples: list[Sample]) -> bool:
        """Gives the samples their values and log-probs. Returns whether the actor has the reference's weights."""
        config, temperature, is_reference = self.config, self.config.rollout.temperature, False
        microbatches = make_microbatches(samples, self.microbatch_tokens, self.layout)
        if self.critic:
            scored = forward_scores(self.critic.model, microbatches)[:, 0]
            for sample, values in per_sample(samples, scored):
                sample.values = values
        if not (self.actor and self.source):
            return False
        if self.reference:
            with self._frozen.fetched():
                scored = forward_scores(self.reference, microbatches, temperature)[:, 0]
                for sample, logprobs in per_sample(samples, scored):
                    sample.ref_logprobs = logprobs
                is_reference = equals_reference(self.actor.model, self.reference)
        # Another engine's weights or numerics may differ from the actor's, which the decoupled loss then corrects.
        is_on_policy = isinstance(self.source.collector.engine, HybridEngine) and not config.rollout.max_staleness
        if not is_on_policy or self._has_value_head:
            outputs = forward_scores(self.actor.model, microbatches, temperature)
            for sample, logprobs in per_sample(samples, outputs[:, 0]):
                sample.old_logprobs = logprobs
            if self._has_value_head:
                for sample, values in per_sample(samples, outputs[:, 1]):
                    sample.values = values
        for sample in samples:
            if sample.old_logprobs is None:
                sample.old_logprobs = sample.sampler_logprobs
            if sample.sampler_logprobs is None:
                sample.sampler_logprobs = sample.old_logprobs
        return is_reference

    def _minibatches(self, samples: list[Sample], step: int) -> Iterator[Minibatch]:
        """One for each of the step's updates."""
        algorithm = self.config.algorithm
        for epoch in range(algorithm.epochs):
            seed = derive_seed(self.config.train.seed, "minibatches", step, epoch)
            yield from deal_minibatches(samples, algorithm.minibatches, seed, self.layout.dp)

    def _with_exact_ratios(self, minibatches: Iterable[Minibatch]) -> Iterable[Minibatch]:
        """Scores the later minibatches before any update, if rounding could otherwise reach the clip."""
        config = self.config
        if not (self.actor and (config.train.fp8 or has_narrow_clip(self.loss, self.loader.precision))):
            return minibatches
        exact = list(minibatches)
        with self.stopwatch("forward"):
            # The first update needs no such pass: it is its own old policy.
            for index in range(1, len(exact)):
                exact[index] = rescored(
                    exact[index], self.actor.model, self.microbatch_tokens, config.rollout.temperature
                )
        return exact

    def _objective(
        self, role: str, minibatch: Minibatch, kl_coef: float, is_first_update: bool, is_at_reference: bool
    ) -> Objective:
        algorithm = self.config.algorithm
        value = ValueObjective(algorithm.value_clip, algorithm.value_coef, minibatch, is_first_update)
        if role == "critic":
            return value
        kl_in_loss = kl_coef if algorithm.kl_in == "loss" else 0.0
        temperature = self.config.rollout.temperature
        policy = PolicyObjective(self.loss, temperature, minibatch, kl_in_loss, is_first_update, is_at_reference)
        return with_value_head(policy, value) if self._has_value_head else policy


class PPOTrainer(RLTrainer):
    schema = PPOConfig


class GRPOTrainer(RLTrainer):
    schema = GRPOConfig
