"""Evaluation by sampling: mean reward and pass@k for each named set of prompts."""

import math
from collections.abc import Mapping, Sequence

from mpt.checkpoint.best import require_known_metric
from mpt.config.rl import RLConfig
from mpt.data.prompts import PromptSet
from mpt.reporting.console import Console
from mpt.reporting.metrics import Metrics, means
from mpt.rewards.scorer import Scorer
from mpt.rollout.collector import Collector
from mpt.seeds import derive_seed


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """The chance that k of these samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(len(passed) - sum(passed), k) / math.comb(len(passed), k)


class Evaluator:
    def __init__(self, config: RLConfig, sets: Mapping[str, PromptSet], scorer: Scorer, reported: Scorer) -> None:
        """A lone set has the name "". The scores of `reported` are shown, but are no part of the reward."""
        self.config, self.sets, self.scorer, self.reported = config, sets, scorer, reported
        self._check_metric()

    def run(self, collector: Collector, step: int, console: Console) -> Metrics:
        config, metrics = self.config, Metrics()
        sampling = config.eval.sampling(config.rollout)
        size = sampling.n_samples_per_prompt
        for name, prompts in self.sets.items():
            # The same seed at every step, so that evaluations differ only through the weights.
            seed = derive_seed(config.train.seed, "eval", name)
            collector.sync(step)
            own = {row: prompts[row] for row in collector.layout.dp.share(len(prompts))}
            rollouts = collector.generate(own, sampling, seed)
            scores, extra = (
                scorer.score(rollouts.completions, size, step, config.train.steps)
                for scorer in (self.scorer, self.reported)
            )
            passed = [score is not None and score >= config.eval.pass_reward for score in scores.total]
            groups = [passed[start : start + size] for start in range(0, len(passed), size)]
            values: dict[str, Sequence[float | None]] = {"reward": scores.total}
            for k in _reported_ks(size):
                values[f"pass@{k}"] = [pass_at(k, group) for group in groups]
            values["length"] = [len(sample.completion_ids) for sample in rollouts.samples]
            if len(scores.terms) > 1:
                values |= {f"reward/{function}": terms for function, terms in scores.terms.items()}
            values |= {f"metric/{key}": each for key, each in (extra.terms | extra.metrics | scores.metrics).items()}
            prefix = _prefix(name)
            metrics |= {prefix + key: value for key, value in means(values, collector.layout.dp).items()}
            for completion in rollouts.completions[:1]:
                console.sample(completion.prompt.content, completion.text)
        return metrics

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
