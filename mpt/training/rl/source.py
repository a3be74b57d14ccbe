"""Where an RL step's scored samples come from: prompts, an engine and rewards. It lives on the actor's ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpt.data.prompts import PromptSet, load_prompts, make_prompts
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.rollout.collector import Collector, Rollouts
from mpt.rollout.interface import RolloutEngine
from mpt.rollout.reward_config import RewardConfig
from mpt.rollout.rewards import Scores
from mpt.rollout.scorer import Scorer, WeightedFunction
from mpt.rollout.stream import RolloutStream
from mpt.training.console import Console
from mpt.training.continuity import require_same_data
from mpt.training.loader import ModelLoader
from mpt.training.metrics import Metrics, Stopwatch, means
from mpt.training.output import Output, json_line
from mpt.training.rl.config import RLConfig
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

        def read(key: str, rows: Any, source: Any, new_tokens: int) -> PromptSet:
            reader, data = (load_prompts, source) if rows is None else (make_prompts, rows)
            prompts = reader(data, loader.tokenizer, config.data, positions - new_tokens)
            if prompts.dropped or prompts.cut:
                console.say(f"{key}: {prompts.dropped} overlong prompts dropped, {prompts.cut} cut")
            return prompts

        self.prompts = read("data.train", given.prompts, config.data.train, config.rollout.max_new_tokens)
        chosen = config.data.eval if given.eval_prompts is None else given.eval_prompts
        named = chosen if isinstance(chosen, Mapping) else {} if chosen is None else {"": chosen}
        new_tokens = config.eval.sampling(config.rollout).max_new_tokens
        sets = {
            str(name): read("data.eval", None if given.eval_prompts is None else each, each, new_tokens)
            for name, each in named.items()
        }
        require(
            sets or not (config.eval.metric or config.eval.function or given.metric_fn), "Evaluation needs data.eval."
        )
        tokens, reported = (
            config.train.least_microbatch_tokens,
            RewardConfig(config.eval.function, timeout=config.reward.timeout),
        )
        self.scorer = Scorer(config.reward, _weighted(given.reward_fn), self.layout, tokens, **loader.options)
        self.evaluator = Evaluator(config, sets, self.scorer, Scorer(reported, _weighted(given.metric_fn), self.layout))
        # An episode can supply columns that the data lacks.
        for scorer in (self.scorer, self.evaluator.reported):
            scorer.functions.episodes_add_columns = bool(config.rollout.function)
        if not config.rollout.function:
            self.scorer.functions.check(self.prompts[0])
            self.evaluator.check_columns()

    def connect(self, engine: RolloutEngine) -> None:
        self.collector = Collector(self.config.rollout, engine, self.tokenizer, self.layout, self.positions)
        self.stream = RolloutStream(self.collector, self.prompts, self.config.train.seed, self.config.data.shuffle)

    @property
    def fingerprints(self) -> dict[str, str]:
        sets = {f"data.eval.{name}".strip("."): prompts for name, prompts in self.evaluator.sets.items()}
        prints = {key: prompts.fingerprint for key, prompts in ({"data.train": self.prompts} | sets).items()}
        return prints | ({"reward.model": self.scorer.fingerprint} if self.scorer.fingerprint else {})

    def state(self) -> dict[str, Any]:
        return {"data": self.fingerprints, "data_position": self.stream.position}

    def restore(self, state: dict[str, Any], is_resume: bool) -> None:
        require_same_data(state["data"], self.fingerprints, is_resume)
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
            values["rollout/length"] += [len(sample.completion_ids) for sample in samples]
            values["rollout/cut_share"] += [sample.finish_reason == "length" for sample in samples]
            tokens += sum(len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples)
            excluded += scores.total.count(None)
            if self.config.rollout.max_staleness:
                values["rollout/staleness"] += [_staleness(sample, step) for sample in samples]
        tokens, excluded = map(sum, zip(*self.layout.dp.gather_objects((tokens, excluded)), strict=True))
        totals = {"reward/excluded": excluded, "rollout/batches": len(batches), "perf/tokens": tokens}
        return means(values, self.layout.dp) | totals

    def save(self, batches: Batches, output: Output, step: int) -> None:
        if self.config.rollout.save and self.layout.replica.is_first:
            texts = ("".join(map(json_line, rollouts.records(scores))) for rollouts, scores in batches)
            shares = (share for text in texts for share in self.layout.dp.stream_to_first(text))
            output.write_rollouts(step, shares) if self.layout.dp.is_first else list(shares)

    def _usable_groups(self, samples: list[Sample], scores: list[float | None]) -> dict[int, list[Sample]]:
        algorithm, budget = self.config.algorithm, self.config.rollout.max_new_tokens
        groups, distinct = defaultdict(list), defaultdict(set)
        for sample, score in zip(samples, scores, strict=True):
            if score is not None:
                overshoot = max(0, len(sample.completion_ids) - (budget - algorithm.length_buffer))
                penalty = (
                    algorithm.length_penalty * overshoot / algorithm.length_buffer if algorithm.length_buffer else 0
                )
                sample.score = score - penalty
                groups[sample.group].append(sample)
                distinct[sample.group].add(score)
        return {
            group: each for group, each in groups.items() if len(distinct[group]) > 1 or not algorithm.dynamic_sampling
        }


def _staleness(sample: Sample, step: int) -> int:
    """The age in steps of the weights behind its oldest token."""
    return 0 if sample.versions is None else step - int(sample.versions[sample.loss_mask].min(initial=step))


def _weighted(functions: Functions) -> list[WeightedFunction]:
    return [(function, 1.0) for function in ([functions] if callable(functions) else functions)]
