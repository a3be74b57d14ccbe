"""Evaluation by sampling: mean reward and pass@k for each named set of prompts."""

import math
from collections.abc import Mapping, Sequence

from mpt.checkpoint.best import require_known_metric
from mpt.config.rl import RLConfig
from mpt.data.prompts import PromptSet
from mpt.data.tokenizer import Tokenizer
from mpt.reporting.console import Console
from mpt.reporting.metrics import Metrics, means
from mpt.rewards.functions import Completion
from mpt.rewards.scorer import Scorer
from mpt.rollout.completion_text import completions_of
from mpt.rollout.stream import RolloutStream
from mpt.seeds import derive_seed


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """The chance that k of these samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(len(passed) - sum(passed), k) / math.comb(len(passed), k)


class Evaluator:
    def __init__(
        self, config: RLConfig, sets: Mapping[str, PromptSet], tokenizer: Tokenizer, scorer: Scorer, reported: Scorer
    ) -> None:
        """A lone set has the name "". The scores of `reported` are shown, but are no part of the reward."""
        self.config = config
        self.sets = sets
        self.tokenizer = tokenizer
        self.scorer = scorer
        self.reported = reported
        self._check_metric()

    def run(self, stream: RolloutStream, step: int, console: Console) -> Metrics:
        dp = stream.layout.dp
        sampling = self.config.eval.sampling(self.config.rollout)
        metrics = Metrics()
        for name, prompts in self.sets.items():
            # The seed is the same at every step, so that evaluations differ only through the weights.
            seed = derive_seed(self.config.train.seed, "eval", name)
            stream.sync_weights(step)
            own_prompts = {row: prompts[row] for row in dp.share(len(prompts))}
            completions = completions_of(self.tokenizer, own_prompts, stream.sample(own_prompts, sampling, seed))
            for key, mean in means(self._measure(completions, step), dp).items():
                metrics[_prefix(name) + key] = mean
            if completions:
                console.sample(completions[0].prompt.content, completions[0].text)
        return metrics

    def _measure(self, completions: list[Completion], step: int) -> dict[str, Sequence[float | None]]:
        """This replica's values for each metric."""
        config = self.config
        size = config.eval.samples_per_prompt
        scores = self.scorer.score(completions, size, step, config.train.steps)
        reported = self.reported.score(completions, size, step, config.train.steps)
        passed = [score is not None and score >= config.eval.pass_reward for score in scores.total]
        groups = [passed[start : start + size] for start in range(0, len(passed), size)]
        values: dict[str, Sequence[float | None]] = {"reward": scores.total}
        for k in _reported_ks(size):
            values[f"pass@{k}"] = [pass_at(k, group) for group in groups]
        values["length"] = [len(completion.ids) for completion in completions]
        if len(scores.terms) > 1:
            values |= {f"reward/{function}": terms for function, terms in scores.terms.items()}
        for key, logged in (reported.terms | reported.metrics | scores.metrics).items():
            values[f"metric/{key}"] = logged
        return values

    def _check_metric(self) -> None:
        metric, terms = self.config.eval.metric, self.scorer.functions.names
        keys = ["reward", *(f"pass@{k}" for k in _reported_ks(self.config.eval.samples_per_prompt)), "length"]
        if len(terms) > 1:
            keys += [f"reward/{term}" for term in terms]
        keys += [f"metric/{name}" for name in self.reported.functions.names]
        # What functions pass to log_metric is known only once they have run.
        may_be_logged = metric and metric.startswith(tuple(f"{_prefix(name)}metric/" for name in self.sets))
        if not may_be_logged:
            require_known_metric(metric, [_prefix(name) + key for name in self.sets for key in keys])


def _prefix(name: str) -> str:
    return f"eval/{name}/" if name else "eval/"


def _reported_ks(samples: int) -> list[int]:
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})
