"""Evaluation by sampling: mean reward and pass@k for each named set of prompts."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mpt.checkpoint.best import require_known_metric
from mpt.config.distill import KL_METRIC
from mpt.config.rl import RLConfig
from mpt.data.prompts import PromptSet
from mpt.data.sample import Sample
from mpt.data.tokenizer import Tokenizer
from mpt.parallel.layout import Layout
from mpt.reporting.console import Console
from mpt.reporting.metrics import Metrics, means
from mpt.rewards.scorer import Scorer
from mpt.rollout.stream import RolloutStream
from mpt.seeds import derive_seed
from mpt.training.evaluation_log import EvaluationLog, Values
from mpt.training.rl.by_source import GroupMeasure, metric_names, values_by_source
from mpt.training.rl.failures import FailurePolicy
from mpt.training.rl.scoring import GroupScoring, ScoredBatch
from mpt.training.roles import FrozenRewardRole

FAILED = "failed"
SUMS = "sums/"
"""Starts the names of logged values that are no metrics themselves."""
ENVIRONMENTS_PER_ROUND = 2048
"""On each replica. An environment may have to stay alive until its round is scored."""


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """The chance that k of these samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(len(passed) - sum(passed), k) / math.comb(len(passed), k)


class Evaluator:
    def __init__(
        self,
        config: RLConfig,
        sets: Mapping[str, PromptSet],
        tokenizer: Tokenizer,
        scorer: Scorer,
        reported: Scorer,
        failures: FailurePolicy,
    ) -> None:
        """A lone set has the name "". The scores of `reported` are shown, but are no part of the reward."""
        self.config = config
        self.sets = sets
        self.tokenizer = tokenizer
        self.scorer = scorer
        self.reported = reported
        self._failures = failures
        self.on_samples: Callable[[str, list[Sample]], Values] | None = None
        """Gets a set's key and this replica's samples after each round. The log keeps the `SUMS` that it returns."""
        self._check_metric()

    def run(
        self,
        stream: RolloutStream,
        reward_model: FrozenRewardRole | None,
        step: int,
        console: Console,
        log: EvaluationLog,
    ) -> Metrics:
        ranks = stream.layout.world
        metrics = Metrics()
        for name, prompts in self.sets.items():
            key = _key(name)
            stream.sync_weights(step)
            shown = None
            for rows in log.rounds(key, len(prompts), self._round_size(prompts, stream.layout), ranks):
                batch = self._run_round(stream, reward_model, name, rows, step, log)
                shown = shown or batch
            metrics |= {_prefix(name) + metric: value for metric, value in _summary(log.values(key)).items()}
            if shown:
                console.sample(shown.completions, shown.scores, f"sample of {key}")
        log.publish_samples(step, ranks)
        # What evaluation has cost is no part of the next step.
        stream.take_costs()
        return metrics

    @property
    def prefixes(self) -> dict[str, str]:
        """For each set's key, how the names of its metrics start."""
        return {_key(name): _prefix(name) for name in self.sets}

    def _round_size(self, prompts: PromptSet, layout: Layout) -> int:
        keys = self.config.eval
        # A function may count or compare what it is given, so a set is split only where it must be.
        usual = len(prompts)
        if self.scorer.functions.has_environments:
            usual = math.ceil(ENVIRONMENTS_PER_ROUND * layout.dp.size / keys.samples_per_prompt)
        size = keys.prompts_per_round or usual
        # Rounds are at least half this size. With EP, a user's engine needs a prompt on every replica.
        return max(size, 2 * layout.dp.size) if layout.ep.size > 1 else size

    def _run_round(
        self,
        stream: RolloutStream,
        reward_model: FrozenRewardRole | None,
        name: str,
        rows: range,
        step: int,
        log: EvaluationLog,
    ) -> ScoredBatch:
        """Samples and scores this replica's share of the set's `rows`."""
        config = self.config
        layout = stream.layout
        key = _key(name)
        prompts = self.sets[name]
        share = layout.dp.share(len(rows))
        own_rows = rows[share.start : share.stop]
        own_prompts = {row: prompts[row] for row in own_rows}
        journal = log.journal(key, own_rows, layout.replica)
        # The seed is the same at every step, so that evaluations differ only through the weights.
        seed = derive_seed(config.train.seed, "eval", name)
        scoring = GroupScoring(self.tokenizer, own_prompts.__getitem__, self.scorer, reward_model, self.reported)
        start_scoring = scoring.listener(step)

        def on_group(samples: list[Sample]) -> None:
            # The bar assumes that the other replicas are as far as this one.
            log.advance(layout.dp.size)
            if start_scoring:
                start_scoring(samples)

        with scoring.cancelled_on_error():
            samples = stream.sample(own_prompts, config.eval.sampling(config.rollout), seed, on_group, journal=journal)
            if stream.has_episodes:
                failed_before = int(sum(log.values(key).get(FAILED, ())))
                total = len(prompts) * config.eval.samples_per_prompt
                self._failures.apply(samples, key, prompts, int, step, failed_before, total)
            batch = scoring.finish(samples, step)
        sums: Values = {}
        if self.on_samples:
            sums = self.on_samples(key, [replace(each, source=own_prompts[each.group].source) for each in samples])
        if not layout.replica.is_first:
            log.finish_round(key, rows, layout.world, {})
            return batch
        values = {**self._measure(batch), **sums}
        values |= values_by_source([batch], prompts.sources.reported(), self._pass_measures)
        if stream.has_episodes:
            values[FAILED] = [completion.has_failed for completion in batch.completions]
        log.finish_round(key, rows, layout.world, values, _records(name, batch) if config.rollout.save else None)
        return batch

    @property
    def _pass_measures(self) -> dict[str, GroupMeasure]:
        keys = self.config.eval

        def measure(k: int, rewards: list[float | None]) -> float:
            return pass_at(k, [reward is not None and reward >= keys.pass_reward for reward in rewards])

        return {f"pass@{k}": functools.partial(measure, k) for k in _reported_ks(keys.samples_per_prompt)}

    def _measure(self, batch: ScoredBatch) -> dict[str, Sequence[float | None]]:
        """This replica's values for each metric."""
        scores, reported = batch.scores, batch.reported
        assert reported
        groups = [[scores.total[place] for place in places] for places in batch.groups().values()]
        values: dict[str, Sequence[float | None]] = {"reward": scores.total}
        for name, measure in self._pass_measures.items():
            values[name] = list(map(measure, groups))
        values["length"] = [len(completion.ids) for completion in batch.completions if not completion.has_failed]
        values |= {f"reward/{function}": terms for function, terms in scores.terms.items()}
        for key, logged in (reported.terms | reported.metrics | scores.metrics).items():
            values[f"metric/{key}"] = logged
        return values

    def _check_metric(self) -> None:
        metric, terms = self.config.eval.metric, self.scorer.names
        keys = ["reward", *self._pass_measures, "length"]
        if self.config.has_teacher:
            keys.append(KL_METRIC)
        if len(terms) > 1:
            keys += [f"reward/{term}" for term in terms]
        keys += [f"metric/{name}" for name in self.reported.names]
        # What functions pass to log_metric, and the terms that episodes give, are known only once they have run.
        functions = self.scorer.functions
        open_kinds = (
            ("metric", "reward") if functions.episodes_add_columns or functions.has_environments else ("metric",)
        )
        open_prefixes = tuple(f"{_prefix(name)}{kind}/" for name in self.sets for kind in open_kinds)
        if not (metric and metric.startswith(open_prefixes)):
            known = [
                _prefix(name) + key
                for name, prompts in self.sets.items()
                for key in keys + metric_names(prompts.sources.reported(), self._pass_measures)
            ]
            require_known_metric(metric, known)


def _records(name: str, batch: ScoredBatch) -> Iterator[dict[str, Any]]:
    """The rows of a rollout log, with the set's name and the scores that are only reported."""
    assert batch.reported
    for index, record in enumerate(batch.records()):
        record["set"] = name
        if reported := batch.reported.terms_of(index):
            record["metrics"] = reported
        yield record


def _summary(values: dict[str, list[float]]) -> Metrics:
    """A set's metrics. One sum over all samples makes them the same on any layout."""
    found = means({name: each for name, each in values.items() if not name.startswith(SUMS)})
    # A lone term says no more than the reward. Only now are the terms of all replicas known.
    terms = [key for key in found if key.startswith("reward/")]
    if len(terms) == 1:
        del found[terms[0]]
    if FAILED in found:
        found[FAILED] = int(sum(values[FAILED]))
    return found


def _key(name: str) -> str:
    return f"data.eval.{name}" if name else "data.eval"


def _prefix(name: str) -> str:
    return f"eval/{name}/" if name else "eval/"


def _reported_ks(samples: int) -> list[int]:
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})
