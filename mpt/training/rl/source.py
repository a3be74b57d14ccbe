"""Where an RL step's scored samples come from: prompts, an engine and rewards. It lives on the actor's ranks."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mpt.algorithms.rounding import are_equal
from mpt.checkpoint.continuity import definition_of, require_same_data
from mpt.checkpoint.output import Output
from mpt.config.data import keyed_sets
from mpt.config.reward import RewardConfig
from mpt.config.rl import RLConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import PromptSet, renamed_tables
from mpt.data.readers import read_tables
from mpt.data.sample import Sample
from mpt.data.table import Table
from mpt.errors import printable, require
from mpt.reporting.console import Console
from mpt.reporting.logs import json_line
from mpt.reporting.metrics import Metrics, Stopwatch, means
from mpt.reporting.notices import SignalNotices
from mpt.reporting.preview import CLOSE, OPEN, epochs_line, size_line
from mpt.rewards.functions import Scores
from mpt.rewards.scorer import Scorer, WeightedFunction
from mpt.rollout.collector import Collector, Rollouts
from mpt.rollout.interface import RolloutEngine
from mpt.rollout.stream import RolloutStream
from mpt.training.data_sets import DataSets
from mpt.training.loader import ModelLoader
from mpt.training.rl.evaluation import Evaluator

Functions = Callable[..., Any] | Sequence[Callable[..., Any]]
Batches = list[tuple[Rollouts, Scores]]


@dataclass(frozen=True)
class Given:
    """What Python code passed in the place of keys."""

    prompts: Iterable[Any] | None
    eval_prompts: Any
    reward_fn: Functions
    metric_fn: Functions


class SampleSource:
    def __init__(self, config: RLConfig, given: Given, loader: ModelLoader, positions: int, console: Console) -> None:
        """Checks the data and the reward functions, before the actor loads. `connect` then completes it."""
        require(given.prompts is not None or config.data.train, "Set data.train to a file of prompts.")
        require(
            given.reward_fn or config.reward.function or config.reward.model, "Set reward.function or reward.model."
        )
        self.config, self.layout, self.tokenizer, self.positions = config, loader.layout, loader.tokenizer, positions

        self._notices = SignalNotices(config, console)
        tables = _prompt_tables(config, given)
        evaluation_tokens = config.eval.sampling(config.rollout).max_new_tokens

        def read(renderer: ChatRenderer) -> dict[str, PromptSet]:
            sets = {}
            own_tables = {key: read_own() for key, read_own in tables.items()}
            for key, own in renamed_tables(own_tables, config.data.columns).items():
                room = positions - (config.rollout.max_new_tokens if key == "data.train" else evaluation_tokens)
                sets[key] = PromptSet(own, self.tokenizer, config.data, room, renderer)
            return sets

        self.data = DataSets(loader, console, read)
        # These too end a completion, and are hidden from its text.
        self.tokenizer.end_ids.update(loader.origin.config.eos_ids)
        for key, prompts in self.data.sets.items():
            self.data.say_what_is_left_out(key, "prompts", prompts.dropped, prompts.cut, prompts.unused)
        if names := self.prompts.other_columns:
            console.say(f"data.train: columns for reward functions, unused by the prompt: {names!s:.300}")
        sets = self._evaluation_sets
        require(
            sets or not (config.eval.metric or config.eval.function or given.metric_fn), "Evaluation needs data.eval."
        )
        tokens, reported = (
            config.train.least_microbatch_tokens,
            RewardConfig(config.eval.function, timeout=config.reward.timeout),
        )
        self.scorer = Scorer(config.reward, _weighted(given.reward_fn), self.layout, tokens, **loader.options)
        self.evaluator = Evaluator(config, sets, self.scorer, Scorer(reported, _weighted(given.metric_fn), self.layout))
        self._share_date()
        if config.reward.model and self.scorer.model:
            loader.definitions["reward.model"] = definition_of(config.reward.model, self.scorer.model.text.tokenizer)
        # An episode can supply columns that the data lacks.
        for scorer in (self.scorer, self.evaluator.reported):
            scorer.functions.episodes_add_columns = bool(config.rollout.function)
        firsts = {key: prompts[0] for key, prompts in self.data.sets.items() if key != "data.train"}
        notes = self.scorer.functions.check_sets(self.prompts[0], firsts)
        for note in notes + self.evaluator.reported.functions.check_sets(None, firsts):
            console.say(note)

    def connect(self, engine: RolloutEngine) -> None:
        self.collector = Collector(self.config.rollout, engine, self.data.renderer, self.layout, self.positions)
        self.stream = RolloutStream(self.collector, self.prompts, self.config.train.seed, self.config.data.shuffle)

    @property
    def prompts(self) -> PromptSet:
        return self.data.sets["data.train"]

    def preview(self) -> list[str]:
        config, prompts = self.config, self.prompts
        first = prompts[prompts.indices(0, 1, config.train.seed, config.data.shuffle)[0]]
        placeholder = f"{OPEN}up to {config.rollout.max_new_tokens:,} sampled tokens{CLOSE}"
        return [
            *(size_line(key, len(each), "prompts", each.lengths) for key, each in self.data.sets.items()),
            epochs_line(len(prompts), "prompts", config.train.steps, config.rollout.prompts_per_step),
            f"The first prompt, with what is trained in {OPEN}brackets{CLOSE}:",
            printable(self.tokenizer.ids_to_text(first.ids.tolist())) + placeholder,
        ]

    def state(self) -> dict[str, Any]:
        return self.data.state() | {"reward_model": self.scorer.fingerprint, "data_position": self.stream.position}

    def restore(self, state: dict[str, Any], is_resume: bool) -> None:
        # Checkpoints of 0.1.0 list the reward model among the data.
        data = dict(state["data"])
        reward_model = data.pop("reward.model", state.get("reward_model"))
        self.data.restore(state | {"data": data}, is_resume)
        require_same_data({"reward.model": reward_model}, {"reward.model": self.scorer.fingerprint}, is_resume)
        self.stream.prompts, self.evaluator.sets = self.prompts, self._evaluation_sets
        self._share_date()
        self.stream.restore(state["data_position"], [])
        self.collector.version = None

    def draw(self, step: int, stopwatch: Stopwatch) -> tuple[list[Sample], Batches]:
        """This replica's samples to train on, and all that was generated to find them."""
        config, size = self.config, self.config.rollout.samples_per_prompt
        batches, groups, chosen = Batches(), dict[int, list[Sample]](), list[int]()
        with stopwatch("sync"):
            self.collector.sync(step)
        while len(batches) <= config.algorithm.dynamic_sampling and len(chosen) < config.rollout.prompts_per_step:
            with stopwatch("generate"):
                rollouts = self.stream.take(step)
            with stopwatch("reward"):
                scores = self.scorer.score(rollouts.completions, size, step, config.train.steps)
                batches.append((rollouts, scores))
                groups |= self._usable_groups(rollouts.samples, scores.total)
                chosen = sorted(group for share in self.layout.dp.gather_objects(list(groups)) for group in share)
        return [
            sample for group in chosen[: config.rollout.prompts_per_step] for sample in groups.get(group, ())
        ], batches

    def describe(self, batches: Batches, step: int) -> Metrics:
        values: dict[str, list[Any]] = defaultdict(list)
        tokens = excluded = 0
        for rollouts, scores in batches:
            samples = rollouts.samples
            values["reward/mean"] += scores.total
            for name, terms in scores.terms.items():
                values[f"reward/function/{name}"] += terms
            for name, logged in scores.metrics.items():
                values[f"reward/logged/{name}"] += logged
            values["reward/zero_signal_share"] += self._lacks_signal(scores.total)
            values["rollout/length"] += [len(sample.completion_ids) for sample in samples]
            values["rollout/cut_share"] += [sample.finish_reason == "length" for sample in samples]
            tokens += sum(len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples)
            excluded += scores.total.count(None)
            if self.config.rollout.max_staleness:
                values["rollout/staleness"] += [_staleness(sample, step) for sample in samples]
        rewards = [reward for reward in values["reward/mean"] if reward is not None]
        extremes = [min(rewards), max(rewards)] if rewards else []
        shares = self.layout.dp.gather_objects((tokens, excluded, extremes))
        tokens, excluded = sum(share[0] for share in shares), sum(share[1] for share in shares)
        totals = {"reward/excluded": excluded, "rollout/batches": len(batches), "perf/tokens": tokens}
        metrics = means(values, self.layout.dp) | totals
        self._notices.observe(step + 1, metrics, [reward for share in shares for reward in share[2]])
        return metrics

    def save(self, batches: Batches, output: Output, step: int) -> None:
        if self.config.rollout.save and self.layout.replica.is_first:
            texts = ("".join(map(json_line, rollouts.records(scores))) for rollouts, scores in batches)
            shares = (share for text in texts for share in self.layout.dp.stream_to_first(text))
            output.write_rollouts(step, shares) if self.layout.dp.is_first else list(shares)

    @property
    def _evaluation_sets(self) -> dict[str, PromptSet]:
        """By name. A lone set has the name ""."""
        sets = self.data.sets
        return {key.removeprefix("data.eval").removeprefix("."): sets[key] for key in sets if key != "data.train"}

    def _share_date(self) -> None:
        if self.scorer.model:
            self.scorer.model.text.renderer.date = self.data.renderer.date

    def _lacks_signal(self, scores: list[float | None]) -> list[bool]:
        """For each group, whether its rewards are all equal. A lone sample is no group."""
        size = self.config.rollout.samples_per_prompt
        starts = range(0, len(scores), size) if size > 1 else ()
        groups = ([score for score in scores[start : start + size] if score is not None] for start in starts)
        return [not group or are_equal(group) for group in groups]

    def _usable_groups(self, samples: list[Sample], scores: list[float | None]) -> dict[int, list[Sample]]:
        algorithm, budget = self.config.algorithm, self.config.rollout.max_new_tokens
        groups, rewards = defaultdict(list), defaultdict(list)
        for sample, score in zip(samples, scores, strict=True):
            if score is not None:
                overshoot = max(0, len(sample.completion_ids) - (budget - algorithm.length_buffer))
                penalty = (
                    algorithm.length_penalty * overshoot / algorithm.length_buffer if algorithm.length_buffer else 0
                )
                sample.score = score - penalty
                groups[sample.group].append(sample)
                rewards[sample.group].append(score)
        if not algorithm.dynamic_sampling:
            return groups
        return {group: each for group, each in groups.items() if not are_equal(rewards[group])}


def _prompt_tables(config: RLConfig, given: Given) -> dict[str, Callable[[], list[Table]]]:
    """For each set's key, a function that reads it. Rows from Python are kept, since they may come from an iterator."""
    data = config.data
    files = keyed_sets(data.train if given.prompts is None else None, data.eval if given.eval_prompts is None else None)
    readers: dict[str, Callable[[], list[Table]]] = {
        key: functools.partial(read_tables, source) for key, source in files.items()
    }
    for key, rows in keyed_sets(given.prompts, given.eval_prompts).items():
        readers[key] = [Table.from_python("prompts", rows, "prompt")].copy
    return readers


def _staleness(sample: Sample, step: int) -> int:
    """The age in steps of the weights behind its oldest token."""
    return 0 if sample.versions is None else step - int(sample.versions[sample.loss_mask].min(initial=step))


def _weighted(functions: Functions) -> list[WeightedFunction]:
    return [(function, 1.0) for function in ([functions] if callable(functions) else functions)]
