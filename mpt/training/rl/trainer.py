"""PPO and GRPO: collect experience with the current policy, then learn from it."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from mpt.algorithms.choice import choose_function
from mpt.algorithms.losses import LOSSES
from mpt.algorithms.rounding import has_narrow_clip
from mpt.checkpoint.reading import Checkpoint
from mpt.config.parallel import ParallelConfig
from mpt.config.rl import CriticConfig, GRPOConfig, PPOConfig, RLConfig
from mpt.data.routes import ROUTE_FIELDS
from mpt.data.sample import Sample
from mpt.errors import require, require_default
from mpt.models.scoring import Microbatch
from mpt.parallel.axis import wait_for
from mpt.parallel.layout import Layout
from mpt.reporting.console import Console
from mpt.reporting.metrics import Metrics, means
from mpt.rollout.ahead import arrive
from mpt.rollout.build import build_rollout
from mpt.rollout.interface import RolloutEngine
from mpt.rollout.tool_agent import Environments
from mpt.rollout.tools import Tool
from mpt.seeds import derive_seed
from mpt.training.experts import routed_update
from mpt.training.learner import Learner, Objective
from mpt.training.length import DataProgress
from mpt.training.minibatches import Minibatch, schedule_minibatches, schedule_pass
from mpt.training.rl.estimation import Estimate, Estimator, without_cut_tokens
from mpt.training.rl.handover import Handover, with_rollout_layout
from mpt.training.rl.old_policy import complete_logprobs, equals_reference, reads_old_logprobs, with_exact_old_logprobs
from mpt.training.rl.placement import merge_metrics, move_samples
from mpt.training.rl.sampler import build_sampler, check_sampler_fits
from mpt.training.rl.source import Batches, RolloutSource
from mpt.training.rl.task import Functions, Given, Task
from mpt.training.rl.updates import Experience, objective_of, skips_zero_advantage, values_by_metric, with_skipped
from mpt.training.roles import ActorRole, ReferenceRole, Role, Roles
from mpt.training.throughput import FLOPS, rates
from mpt.training.trainer import RankState, Trainer


class RLTrainer(Trainer[RLConfig]):
    """`prompts` and `eval_prompts` take the place of `data.train` and `data.eval`: strings, chats or dict rows.

    `reward_fn` adds to `reward.function`, and `metric_fn` to `eval.function`. `engine` replaces `rollout.engine`.
    `tools` adds to `rollout.tools`, and `environment_factory` takes the place of `rollout.environment`.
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
        tools: Sequence[Tool] | None = None,
        environment_factory: Environments | None = None,
        engine: RolloutEngine | None = None,
        layout: Layout | None = None,
    ) -> None:
        require(isinstance(config, self.schema), f"{type(self).__name__} needs a {self.schema.__name__}.")
        super().__init__(config, layout)
        self.given_functions = {"reward_fn": reward_fn, "metric_fn": metric_fn}
        config, loader, algorithm = self.config, self.loader, self.config.algorithm
        self.loss = choose_function("algorithm.loss", algorithm.loss, config.loss_arguments, LOSSES)
        self.estimator = Estimator(algorithm, self.layout.dp, loader.precision)

        self.handover = Handover(self.layout, config.rollout.ranks)
        self.code_rank = self.handover.first_rank
        if engine:
            require_default("rollout", config.rollout, "ranks", "tp", "pp", "ep", when="with an engine of your own")
        check_sampler_fits(loader.origin.config, self.layout)

        # The data and the rewards are checked before any weights load. Only the ranks that generate have them.
        task = None
        if self.handover.generates:
            layout = self.layout.of("rollout")
            positions = min(spec.origin.config.max_positions for spec in self.role_specs)
            given = Given(prompts, eval_prompts, reward_fn, metric_fn, tools or (), environment_factory)
            task = Task(config, given, loader.on(layout), positions, self._console_of_task(layout))
            if task.agent:
                self.given_functions["tools and environment_factory"] = task.agent.code
            self._check_task(task)
        if self.handover.has_generators:
            # The export lists these as its EOS.
            loader.tokenizer.end_ids |= self.handover.tell_trainers(lambda: loader.tokenizer.end_ids)

        # A rank that only generates keeps its cache, so its reward model could not count on finding room again.
        only_generates = self.handover.has_generators and self.handover.generates
        self.roles = Roles(self.role_specs, loader, config.train.offload and not only_generates)
        self.sampler = build_sampler(config, loader, self.roles, self.handover)
        self.source: RolloutSource | None = None
        if task:
            engine = engine or build_rollout(config.rollout, self.sampler.module, loader.tokenizer)
            self.source = RolloutSource(task, engine, loader.origin.config, self.roles, self.stopwatch)
        self._generators_state: dict[str, Any] = {}
        self._must_connect = self.layout.job.size > 1
        self._evaluates = bool(task and task.evaluator.sets)
        if self.handover.has_generators:
            definitions, self._evaluates = self.handover.tell_trainers(lambda: (loader.definitions, self._evaluates))
            loader.definitions |= definitions
            self._hear_from_generators()
        self._share_progress()
        self._finish_loading(type(self).__name__.removesuffix("Trainer"))
        if self.handover.is_needed:
            self.console.say(self.handover.summary())

    def train_step(self) -> Metrics:
        return self.learn(self.collect())

    def collect(self) -> Experience:
        """Generates and scores the next prompts, and estimates advantages."""
        source, kl_coef = self.source, self.estimator.kl_coef
        self._direct_failure_log()
        with self.roles.optimizers_parked():
            samples, batches = self._take()
            self._leave_room_for_connections()
            with self.stopwatch("exchange"):
                samples, from_generation = self.handover.move(samples)
            if self.config.algorithm.mask_cut_samples:
                samples = without_cut_tokens(samples)
            is_reference = self._annotate(samples)
        with self.stopwatch("estimate"):
            estimate = self._estimate(samples, batches, is_reference)
        if self.handover.is_needed and self.output and self.config.rollout.save:
            # The rollout log shows the advantages, and is written where the samples were generated.
            self._meet_generators(ends_step=False)
            with self.stopwatch("exchange"):
                from_generation.return_arrays(["advantages"])
        if source and self.output:
            with self.stopwatch("log"):
                source.save(batches, self.output, self.step + 1)
        with self.stopwatch("exchange"):
            samples = move_samples(samples, self.handover.own_side)[0]
        return Experience(samples, estimate.metrics, kl_coef, self.step, estimate.is_at_reference)

    def learn(self, experience: Experience) -> Metrics:
        """Updates the actor and the critic, and completes the step. Returns all its metrics."""
        updates: list[Metrics] = []
        with self.roles.updating():
            for minibatch in self._minibatches(experience) if self.learners else ():
                with self.stopwatch("pack"):
                    microbatches = minibatch.microbatches(self.layout)
                    without_gradient = minibatch.microbatches_without_gradient(self.layout)
                earlier = list(updates)
                for learner in self.learners:
                    objective = self._objective(learner.name, minibatch, experience, earlier)
                    with self.stopwatch(learner.name):
                        update = self._update(learner, microbatches, without_gradient, objective)
                    updates.append(with_skipped(update, minibatch) if learner.name == ActorRole.name else update)
        self._meet_generators(ends_step=True)
        if self.source and self.output:
            # A finished step has its rollouts on disk, before its metrics and its checkpoint.
            with self.stopwatch("log"):
                self.source.log.wait()
        self.step += 1
        self._share_progress()
        if self._progress.is_exhausted:
            self.console.say(
                f"Every prompt is now solved (data.skip_solved_after), so the run ends at step {self.step}."
            )
        return self._step_metrics(experience, updates)

    def evaluate(self) -> Metrics:
        self._direct_failure_log()
        with self.roles.optimizers_parked(), self._sampler_active() if self._evaluates else contextlib.nullcontext():
            metrics = self.source.evaluate(self.step, self._evaluation_log()) if self.source else {}
            return merge_metrics(metrics, self.layout)

    def preview(self) -> list[str]:
        """What `--dry-run` shows of the data."""
        lines = self.source.task.preview if self.source else list
        return self.handover.tell_trainers(lines) if self.handover.has_generators else lines()

    def check_logs(self) -> None:
        if self.source:
            self.source.log.finish()

    def rest(self) -> None:
        if self.source:
            self.source.rest()

    def close(self) -> None:
        if self.source:
            self.source.close()

    def data_progress(self) -> DataProgress:
        return self._progress

    def job_state(self) -> dict[str, Any]:
        return (self.source.state() if self.source else self._generators_state) | self.estimator.state()

    def rank_state(self) -> RankState:
        return self.source.rank_state() if self.source else RankState()

    def restore_job(self, state: dict[str, Any], is_resume: bool) -> None:
        if self.source:
            self.source.restore(state, is_resume)
        self._hear_from_generators()
        if self.actor:
            self.estimator.restore(state)
        self._share_progress()

    def restore_ranks(self, checkpoint: Checkpoint) -> None:
        if self.source:
            self.source.restore_ranks(checkpoint)

    def _create_layout(self) -> Layout:
        parallel, critic = self.config.parallel, getattr(self.config, "critic", CriticConfig())
        rollout = self.config.rollout
        if rollout.ranks and (sizes := rollout.own_layout(parallel, 0)):
            return Layout.create(parallel, apart=(rollout.ranks, sizes), apart_section="rollout")
        apart = critic.ranks, ParallelConfig(critic.tp, critic.pp, cp=critic.cp)
        return Layout.create(parallel, apart=apart if critic.ranks else None)

    def _with_other_layouts(self, layout: Layout) -> Layout:
        return with_rollout_layout(layout, self.config)

    def _console_of_task(self, layout: Layout) -> Console:
        """The first rank that generates speaks about the data, the samples and the rewards."""
        return Console(layout.world.is_first) if self.handover.has_generators else self.console

    def _sampler_active(self) -> contextlib.AbstractContextManager[None]:
        return self.sampler.active(self.source.free_engine if self.source else None)

    def _take(self) -> tuple[list[Sample], Batches]:
        """On a rank that generates: its replica's samples to train on, and all that it generated to find them."""
        stopwatch = self.stopwatch
        with contextlib.ExitStack() as stack:
            with stopwatch("sync"):
                stack.enter_context(self._sampler_active())
            samples, batches = self.source.take(self.step) if self.source else ([], Batches())
        if self.handover.has_generators:
            # The trainers wait here while a user's function may run, and a signal must find all ranks in such a phase.
            with stopwatch("generate"):
                self._hear_from_generators()
        return samples, batches

    def _leave_room_for_connections(self) -> None:
        """NCCL allocates when training first uses a group, and cannot take what torch keeps of a freed KV cache."""
        if self._must_connect:
            torch.cuda.empty_cache()
            self._must_connect = False

    def _hear_from_generators(self) -> None:
        """The first rank writes the data's position into checkpoints, though it may not generate."""
        if self.handover.has_generators:
            self._generators_state = self.handover.tell_trainers(self.source.state if self.source else dict)

    def _share_progress(self) -> None:
        """Ranks that do not generate have no data, but must know when the run ends."""
        progress = self.source.curriculum.progress if self.source else None
        if self.layout.job.size > self.layout.world.size:
            progress = self.layout.job.broadcast_object(progress, self.handover.first_rank)
        assert progress
        self._progress = progress

    def _is_stopping(self) -> bool:
        return bool(self.termination and self.termination.request.signal)

    def _meet_generators(self, ends_step: bool) -> None:
        """In an asynchronous run, the generating ranks come here first, and sample until the trainers have come."""
        if not (self.handover.has_generators and self.config.rollout.max_staleness):
            return
        if self.source:
            self.source.run_ahead(self.step, self._is_stopping, ends_step)
            return
        with self.stopwatch("wait"):
            wait_for(arrive(self.layout.job))

    def _check_task(self, task: Task) -> None:
        """A job's own checks of its data and rewards, before any weights load."""

    def _direct_failure_log(self) -> None:
        """Only `train` has an output folder."""
        if self.source:
            self.source.log_failures_to(self.output.failures if self.output and self.layout.world.is_first else None)

    def _annotate(self, samples: list[Sample]) -> bool:
        """Gives the samples their values and log-probs. Returns whether the actor has the reference's weights."""
        scorers = list(filter(self._needs_pass, self.roles.all))
        with self.stopwatch("exchange"):
            placed, to_critic = move_samples(samples, self.handover.own_side)
        # Roles with one layout share a pass.
        passes = itertools.groupby(scorers, lambda role: id(role.model.layout))
        is_reference = False
        for _, roles in passes:
            is_reference |= self._run_scorers(list(roles), placed)
        self.stopwatch.wait_for(self.handover.own_side.job)
        with self.stopwatch("exchange"):
            to_critic.return_arrays()
        with self.stopwatch("forward"):
            for sample in samples:
                complete_logprobs(sample)
        return is_reference

    def _run_scorers(self, scorers: list[Role], samples: list[Sample]) -> bool:
        """Their passes are balanced over the replicas, as an update's are."""
        unread = () if any(isinstance(role, ActorRole) for role in scorers) else ROUTE_FIELDS
        model = scorers[0].model
        with self.stopwatch("exchange"):
            share, shipment = schedule_pass(samples, model, self.microbatch_tokens, unread, self.layout)
        is_reference = False
        with self.stopwatch("forward"):
            microbatches = share.microbatches(model.layout)
            for role in scorers:
                with role.active():
                    role.annotate(share.samples, microbatches)
                    if isinstance(role, ReferenceRole) and self.actor:
                        is_reference = equals_reference(self.actor.model, role.model)
        self.stopwatch.wait_for(self.layout.dp)
        with self.stopwatch("exchange"):
            shipment.return_arrays()
        return is_reference

    def _needs_pass(self, role: Role) -> bool:
        """The actor needs none if it sampled on its own present weights, which gave its log-probs."""
        if not isinstance(role, ActorRole) or role.has_value_head:
            return True
        if self.source and not self.source.gives_logprobs:
            return True
        return reads_old_logprobs(self.config) and not self._is_on_policy

    @property
    def _is_on_policy(self) -> bool:
        return self.source.is_on_policy if self.source else not self.config.rollout.max_staleness

    def _estimate(self, samples: list[Sample], batches: Batches, is_reference: bool) -> Estimate:
        metrics = self.source.describe(batches, self.step) if self.source else {}
        if not self.actor:
            return Estimate(metrics)
        has_critic = isinstance(self.config, PPOConfig)
        estimate = self.estimator.estimate(samples, self.reference is not None, has_critic, is_reference)
        return replace(estimate, metrics=metrics | estimate.metrics)

    def _minibatches(self, experience: Experience) -> Iterable[Minibatch]:
        """One for each of the step's updates."""
        config, actor = self.config, self.actor
        minibatches = self._exchanged_minibatches(experience)
        rounding_could_clip = config.train.fp8 or has_narrow_clip(self.loss, self.loader.precision)
        if not (actor and rounding_could_clip and experience.step == self.step):
            return minibatches
        # The later minibatches are scored before any update. The first needs no such pass: it is its own old policy.
        exact = list(minibatches)
        temperature = config.rollout.temperature
        replays_routes = config.algorithm.routing_replay
        with self.stopwatch("forward"):
            for index in range(1, len(exact)):
                exact[index] = with_exact_old_logprobs(exact[index], actor.model, temperature, replays_routes)
        return exact

    def _exchanged_minibatches(self, experience: Experience) -> Iterator[Minibatch]:
        algorithm, model = self.config.algorithm, self.learners[0].model
        # Every sample needs a pass if the metrics count its routes, or if FP8 gives it another entropy.
        needs_every_pass = bool(model.config.moe_specs) or self.config.train.fp8
        is_sampler = self._is_on_policy and experience.step == self.step and not needs_every_pass
        for epoch in range(algorithm.epochs):
            seed = derive_seed(self.config.train.seed, "minibatches", self.step + 1, epoch)
            minibatches = schedule_minibatches(
                experience.samples,
                algorithm.minibatches,
                seed,
                model,
                self.microbatch_tokens,
                needs_advantage=self._skips_zero_advantage,
                is_sampler=is_sampler and epoch == 0,
            )
            yield from self.stopwatch.timing("exchange", minibatches)

    @property
    def _skips_zero_advantage(self) -> bool:
        return skips_zero_advantage(self.config, self.loss)

    def _update(
        self,
        learner: Learner,
        microbatches: Sequence[Microbatch],
        without_gradient: Sequence[Microbatch],
        objective: Objective,
    ) -> Metrics:
        step = self.step + 1
        # The recorded routes are the actor's, so any other model routes for itself.
        if learner.name != ActorRole.name:
            return learner.update(microbatches, objective, step)
        replays = self.config.algorithm.routing_replay
        return routed_update(learner, microbatches, objective, step, replays=replays, without_gradient=without_gradient)

    def _objective(self, role: str, minibatch: Minibatch, experience: Experience, earlier: list[Metrics]) -> Objective:
        return objective_of(role, self.config, self.loss, minibatch, experience, self.step, earlier)

    def _step_metrics(self, experience: Experience, updates: list[Metrics]) -> Metrics:
        history = values_by_metric(updates, (learner.name for learner in self.learners))
        times = self.stopwatch.take()
        flops = sum(filter(None, history.pop(FLOPS, ())))
        # The first rank's times are those of the roles on its side. Its metrics also win over the other side's.
        seconds = sum(times.get(f"time/{learner.name}", 0) for learner in self.learners)
        speed = rates(flops if self.actor else 0, seconds, self.layout, self.config.log)
        metrics = merge_metrics(experience.metrics | means(history) | speed, self.layout) | times
        return metrics | {"perf/tokens_per_second": (metrics["perf/tokens"] or 0) / times["time/step"]}


class PPOTrainer(RLTrainer):
    schema = PPOConfig


class GRPOTrainer(RLTrainer):
    schema = GRPOConfig
