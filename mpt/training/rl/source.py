"""Where an RL step's scored samples come from. It lives on the ranks that generate."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mpt.algorithms.rounding import are_equal
from mpt.checkpoint.continuity import require_same_data
from mpt.checkpoint.output import Output
from mpt.checkpoint.reading import Checkpoint
from mpt.checkpoint.rollout_log import RolloutLog
from mpt.data.sample import RewardTerm, Sample
from mpt.models.config import GPTConfig
from mpt.models.routing import RouteShape
from mpt.reporting.console import is_milestone
from mpt.reporting.metrics import Metrics, NamedSums, means
from mpt.reporting.notices import SignalNotices, SlowRewardNotice
from mpt.reporting.stopwatch import Stopwatch
from mpt.rewards.function import Place
from mpt.rollout.ahead import AheadStream
from mpt.rollout.backend import Backend
from mpt.rollout.hybrid import HybridEngine
from mpt.rollout.interface import RolloutEngine
from mpt.rollout.stream import RolloutCosts, RolloutStream
from mpt.training.evaluation_log import EvaluationLog
from mpt.training.rl.answers import AnswerStore
from mpt.training.rl.by_source import values_by_source
from mpt.training.rl.curriculum import Curriculum
from mpt.training.rl.routes import RouteIntake, group_readers, with_routes_apart
from mpt.training.rl.scoring import GroupScoring, ScoredBatch
from mpt.training.rl.tally import Tally
from mpt.training.rl.task import Task
from mpt.training.roles import FrozenRewardRole, Roles
from mpt.training.trainer import RankState

Batches = list[ScoredBatch]


class RolloutSource:
    """Samples the task's prompts on an engine, and scores them with the task's rewards."""

    def __init__(self, task: Task, engine: RolloutEngine, actor: GPTConfig, roles: Roles, stopwatch: Stopwatch) -> None:
        config = task.config
        self.task = task
        self.config = config
        self.layout = task.layout
        self._route_shape = RouteShape.of(actor)
        self.curriculum = Curriculum(config, task.order, len(task.sources.codes), task.layout)
        self._reported_sources = task.sources.reported()
        drafts = isinstance(engine, HybridEngine) and config.rollout.speculation != "off"
        # An episode's later turns have other contexts on each visit.
        is_single_turn = not (config.rollout.function or task.agent)
        self.answers = AnswerStore(self.curriculum, task.layout) if drafts and is_single_turn else None
        runs_ahead = config.rollout.ranks and config.rollout.max_staleness
        self.stream = (AheadStream if runs_ahead else RolloutStream)(
            config.rollout,
            engine,
            task.layout,
            task.data.renderer,
            task.prompt_at,
            config.train.seed,
            task.positions,
            task.agent,
            task.console.say,
            records_routes=self._route_shape is not None,
            choose_groups=self.curriculum.next_groups,
            expected_tokens=self.curriculum.expected_tokens,
            earlier_answers=self.answers.fetch if self.answers else None,
        )
        if isinstance(engine, HybridEngine):
            engine.engine.cache.lent_bytes = roles.lent_bytes
        self._route_intake = RouteIntake(self._route_shape, engine, config.algorithm.routing_replay, task.console.say)
        self.stream.check_batch_size(config.rollout.prompts_per_step, "rollout.prompts_per_step")
        for prompts in task.evaluator.sets.values():
            self.stream.check_batch_size(len(prompts), "each set of data.eval")
        self.log = RolloutLog(self.layout.dp, config.rollout.keep_steps)
        self._world_sums = NamedSums(self.layout.world)
        self._stopwatch = stopwatch
        self._notices = SignalNotices(config, task.console)
        self._slow_rewards = SlowRewardNotice(config.reward, task.console)
        self._generation_seconds = 0.0
        self._costs = RolloutCosts()
        self._reward_model = roles.find(FrozenRewardRole)
        self._scoring = GroupScoring(
            task.tokenizer,
            task.prompt_at,
            task.scorer,
            self._reward_model,
            spans_steps=config.rollout.max_staleness > 0,
        )
        self._share_date()
        task.scorer.wait_for_workers()

    @property
    def is_on_policy(self) -> bool:
        """Whether the sampler's log-probs are the actor's own. Another engine's weights or numerics may differ."""
        return isinstance(self.stream.engine, HybridEngine) and not self.config.rollout.max_staleness

    @property
    def gives_logprobs(self) -> bool:
        """A user's engine may give none."""
        return isinstance(self.stream.engine, Backend)

    def take(self, step: int) -> tuple[list[Sample], Batches]:
        """Returns this replica's samples to train on, and all that was generated to find them."""
        stopwatch = self._stopwatch
        wanted = self.config.rollout.prompts_per_step
        batches = Batches()
        own_groups: dict[int, list[Sample]] = {}
        self._generation_seconds = 0.0
        with stopwatch("sync"):
            self.stream.sync_weights(step)
        # Dynamic sampling draws further batches, until enough groups have rewards that differ.
        for _ in range(1 + self.config.algorithm.dynamic_sampling):
            with stopwatch("generate"), self._scoring.cancelled_on_error():
                start = time.perf_counter()
                generated = self.stream.take(step, self._scoring.listener(step))
                self._generation_seconds += time.perf_counter() - start
                self._route_intake.accept(generated)
            if self.stream.has_episodes:
                self._apply_failure_policy(generated, step)
            with stopwatch("reward"), self._scoring.cancelled_on_error():
                batches.append(self._score(generated, step))
                own_groups |= self._usable_groups(batches[-1])
            with stopwatch("wait"):
                # Another replica may still be in a user's function, and a signal must find all ranks in one phase.
                stopwatch.phase = "reward"
                shares = self.layout.dp.gather_objects(list(own_groups))
                chosen = sorted(group for share in shares for group in share)[:wanted]
                samples = [sample for group in chosen for sample in own_groups.get(group, ())]
            if len(chosen) == wanted:
                break
        with stopwatch("exchange"):
            self.curriculum.observe(batches)
            if self.answers:
                self.answers.observe(batches, self.stream.position)
        self._costs = self.stream.take_costs()
        if self.stream.has_episodes:
            stopwatch.move(self._costs.tool_seconds, "generate", "tools")
        return samples, batches

    def run_ahead(self, step: int, is_stopping: Callable[[], bool], ends_step: bool) -> None:
        """On ranks that only generate: samples for later steps until all other ranks have called `arrive`."""
        assert isinstance(self.stream, AheadStream)
        with self._stopwatch("ahead"), self._scoring.cancelled_on_error():
            self.stream.run_ahead(self.layout.job, self._scoring.listener(step), is_stopping, ends_step)

    def evaluate(self, step: int, log: EvaluationLog) -> Metrics:
        return self.task.evaluator.run(self.stream, self._reward_model, step, self.task.console, log)

    def describe(self, batches: Batches, step: int) -> Metrics:
        """The metrics of these batches over all replicas."""
        values: dict[str, list[Any]] = defaultdict(list)
        tokens = excluded = retries = 0
        waits: Counter[Place] = Counter()
        for batch in batches:
            samples, scores = batch.samples, batch.scores
            values["reward/mean"] += scores.total
            for name, terms in scores.terms.items():
                values[f"reward/function/{name}"] += terms
            for name, logged in scores.metrics.items():
                values[f"reward/logged/{name}"] += logged
            rewards_by_group = ([scores.total[place] for place in places] for places in batch.groups().values())
            values["reward/zero_signal_share"] += map(self._group_lacks_signal, rewards_by_group)
            samples = [sample for sample in samples if not (sample.episode and sample.episode.failure)]
            values["rollout/length"] += [len(sample.completion_ids) for sample in samples]
            values["rollout/cut_share"] += [sample.finish_reason == "length" for sample in samples]
            tokens += sum(len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples)
            excluded += scores.total.count(None)
            retries += scores.retries
            waits.update(scores.waits)
            if self.config.rollout.max_staleness:
                values["rollout/staleness"] += [_staleness(sample, step) for sample in samples]
        rewards = [reward for reward in values["reward/mean"] if reward is not None]
        tally = self.layout.dp.reduce_objects(Tally(tokens, excluded, retries, np.array(rewards), waits), Tally.combine)
        totals = {"reward/excluded": tally.excluded, "rollout/batches": len(batches), "perf/tokens": tally.tokens}
        if self.config.reward.retries:
            totals["reward/retries"] = tally.retries
        values |= values_by_source(batches, self._reported_sources, {"zero_signal_share": self._group_lacks_signal})
        metrics = means(values, self.layout.dp) | totals | self._rollout_counts(batches)
        metrics |= self.curriculum.take_metrics()
        metrics["reward/std"] = float(tally.rewards.std(ddof=1)) if len(tally.rewards) > 1 else None
        self._notices.observe(step + 1, metrics, tally.rewards.tolist())
        self._slow_rewards.observe(step + 1, self._generation_seconds, tally.longest_waits)
        return metrics

    def save(self, batches: Batches, output: Output, step: int) -> None:
        """Starts to write the rollout log, and now and then shows a sample on the console."""
        if self.config.rollout.save and self.layout.replica.is_first:
            self.log.start(output, step, [list(batch.records()) for batch in batches])
        if is_milestone(step, self.task.planned_steps):
            self.task.console.sample(batches[0].completions, batches[0].scores, f"sample of step {step}")

    def log_failures_to(self, path: Path | None) -> None:
        self.task.failures.log = path

    def rest(self) -> None:
        self.log.abandon()
        self.free_engine()

    def free_engine(self) -> None:
        """Frees the KV cache and the CUDA graphs, which the next step makes again."""
        if isinstance(self.stream.engine, HybridEngine):
            self.stream.engine.engine.free_memory()

    def close(self) -> None:
        self._scoring.cancel()
        self.task.background.close()
        self.stream.close()

    def state(self) -> dict[str, Any]:
        order = {"data_position": self.stream.position, "curriculum": self.curriculum.state()}
        return self.task.data.state() | {"reward_model": self._fingerprint} | order

    def restore(self, state: dict[str, Any], is_resume: bool) -> None:
        # Checkpoints of 0.1.0 list the reward model among the data.
        data = dict(state["data"])
        saved_fingerprint = data.pop("reward.model", state.get("reward_model"))
        self.task.restore(state | {"data": data}, is_resume)
        require_same_data({"reward.model": saved_fingerprint}, {"reward.model": self._fingerprint}, is_resume)
        self._share_date()
        self._scoring.cancel()
        self.stream.restore(state["data_position"], [])
        self.curriculum.restore(state.get("curriculum"), state["data_position"], is_resume)
        if self.answers:
            self.answers.restore(state["data_position"], is_resume)

    def rank_state(self) -> RankState:
        groups = self.stream.unfinished()
        own = RankState() if groups is None else with_routes_apart(groups, self.layout.dp.rank)
        history = self.curriculum.tensors()
        answers = self.answers.tensors() if self.answers else dict
        return RankState(own.json, lambda: {**own.tensors(), **history(), **answers()})

    def restore_ranks(self, checkpoint: Checkpoint) -> None:
        self.stream.restore(self.stream.position, group_readers(checkpoint, self._route_shape))
        self.curriculum.load_history(checkpoint)
        if self.answers:
            self.answers.load(checkpoint)

    @property
    def _fingerprint(self) -> str | None:
        return self._reward_model.fingerprint if self._reward_model else None

    def _share_date(self) -> None:
        """Some chat templates write the date, which is fixed for a run."""
        if self._reward_model:
            self._reward_model.module.text.renderer.date = self.task.data.renderer.date

    def _apply_failure_policy(self, samples: list[Sample], step: int) -> None:
        task = self.task
        with self._stopwatch("wait"), self._scoring.cancelled_on_error():
            # Another replica may still be in a user's function, and a signal must find all ranks in such a phase.
            self._stopwatch.phase = "generate"
            task.failures.apply(samples, "data.train", task.prompts, task.row_at, step + 1)

    def _rollout_counts(self, batches: Batches) -> Metrics:
        """Totals over all replicas."""
        counts: Counter[str] = Counter()
        if isinstance(self.stream.engine, Backend):
            counts["rollout/prefill_tokens"] = self._costs.prefill_tokens
            counts["sampled"] = self._costs.sampled_tokens
            counts["passes"] = self._costs.sequence_passes
        records = [sample.episode for batch in batches for sample in batch.samples if sample.episode]
        if self.stream.has_episodes:
            counts["rollout/turns"] = sum(record.turns for record in records)
            counts["rollout/failed"] = sum(record.failure is not None for record in records)
        if self.task.agent:
            counts["rollout/tool_calls"] = sum(record.tool_calls for record in records)
            counts["rollout/tool_errors"] = sum(record.tool_errors for record in records)
        # Only the first rank of a replica is sure to know what prefill has read.
        totals = self._world_sums(counts if self.layout.replica.is_first else {})
        sampled, passes = totals.pop("sampled", 0), totals.pop("passes", 0)
        metrics: Metrics = {name: int(total) for name, total in totals.items()}
        return metrics | {"rollout/tokens_per_pass": sampled / passes if passes else None}

    def _score(self, samples: list[Sample], step: int) -> ScoredBatch:
        batch = self._scoring.finish(samples, step)
        for sample, completion in zip(samples, batch.completions, strict=True):
            sample.columns = completion.prompt.columns
            sample.source = completion.prompt.source
        return batch

    def _usable_groups(self, batch: ScoredBatch) -> dict[int, list[Sample]]:
        """Gives each sample its score. Leaves out those with nothing to learn, and in dynamic sampling equal groups."""
        groups, rewards = defaultdict(list), defaultdict(list)
        for place, (sample, reward) in enumerate(zip(batch.samples, batch.scores.total, strict=True)):
            if reward is not None:
                penalty = self._length_penalty(sample)
                sample.score = reward + penalty.weight * penalty.value
                if self.config.algorithm.reads_reward_terms:
                    sample.reward_terms = [*batch.scores.weighted_terms(place), penalty]
                groups[sample.group].append(sample)
                rewards[sample.group].append(reward)
            elif self.config.has_teacher and not (sample.episode and sample.episode.failure):
                groups[sample.group].append(sample)
        if not self.config.algorithm.dynamic_sampling:
            return groups
        return {group: samples for group, samples in groups.items() if not are_equal(rewards[group])}

    def _length_penalty(self, sample: Sample) -> RewardTerm:
        algorithm = self.config.algorithm
        free_length = self.config.rollout.max_new_tokens - algorithm.length_buffer
        overshoot = max(0, len(sample.completion_ids) - free_length)
        value = -overshoot / algorithm.length_buffer if algorithm.length_buffer else 0.0
        return RewardTerm("algorithm.length_penalty", value, algorithm.length_penalty)

    def _group_lacks_signal(self, rewards: list[float | None]) -> bool | None:
        """Whether a group's rewards are all equal. A lone sample is no group."""
        known = [reward for reward in rewards if reward is not None]
        return None if len(rewards) == 1 else not known or are_equal(known)


def _staleness(sample: Sample, step: int) -> int:
    """The age in steps of the weights behind its oldest token."""
    return 0 if sample.versions is None else step - int(sample.versions[sample.loss_mask].min(initial=step))
