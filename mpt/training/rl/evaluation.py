"""Evaluation by sampling: mean reward and pass@k for each named set of prompts."""

import math
from collections.abc import Mapping, Sequence

from mpt.checkpoint.best import require_known_metric
from mpt.config.rl import RLConfig
from mpt.data.prompts import PromptSet
from mpt.data.tokenizer import Tokenizer
from mpt.reporting.console import Console
from mpt.reporting.metrics import Metrics, means
from mpt.rewards.scorer import Scorer
from mpt.rollout.stream import RolloutStream
from mpt.seeds import derive_seed
from mpt.training.rl.failures import FailurePolicy
from mpt.training.rl.scoring import GroupScoring, ScoredBatch
from mpt.training.roles import FrozenRewardRole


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
        self._check_metric()

    def run(self, stream: RolloutStream, reward_model: FrozenRewardRole | None, step: int, console: Console) -> Metrics:
        dp = stream.layout.dp
        sampling = self.config.eval.sampling(self.config.rollout)
        metrics = Metrics()
        for name, prompts in self.sets.items():
            # The seed is the same at every step, so that evaluations differ only through the weights.
            seed = derive_seed(self.config.train.seed, "eval", name)
            stream.sync_weights(step)
            own_prompts = {row: prompts[row] for row in dp.share(len(prompts))}
            scoring = GroupScoring(self.tokenizer, own_prompts.__getitem__, self.scorer, reward_model, self.reported)
            with scoring.cancelled_on_error():
                samples = stream.sample(own_prompts, sampling, seed, scoring.listener(step))
                if stream.has_episodes:
                    key = f"data.eval.{name}".removesuffix(".")
                    metrics[_prefix(name) + "failed"] = self._failures.apply(samples, key, prompts, int, step)
                batch = scoring.finish(samples, step)
            found = means(self._measure(batch), dp)
            # A lone term says no more than the reward. Only now are the terms of all replicas known.
            terms = [key for key in found if key.startswith("reward/")]
            if len(terms) == 1:
                del found[terms[0]]
            metrics |= {_prefix(name) + key: mean for key, mean in found.items()}
            if batch.completions:
                console.sample(batch.completions[0].prompt.content, batch.completions[0].text)
        # What evaluation has cost is no part of the next step.
        stream.take_costs()
        return metrics

    def _measure(self, batch: ScoredBatch) -> dict[str, Sequence[float | None]]:
        """This replica's values for each metric."""
        config, scores, reported = self.config, batch.scores, batch.reported
        assert reported
        size = config.eval.samples_per_prompt
        passed = [score is not None and score >= config.eval.pass_reward for score in scores.total]
        groups = [passed[start : start + size] for start in range(0, len(passed), size)]
        values: dict[str, Sequence[float | None]] = {"reward": scores.total}
        for k in _reported_ks(size):
            values[f"pass@{k}"] = [pass_at(k, group) for group in groups]
        values["length"] = [len(completion.ids) for completion in batch.completions if not completion.has_failed]
        values |= {f"reward/{function}": terms for function, terms in scores.terms.items()}
        for key, logged in (reported.terms | reported.metrics | scores.metrics).items():
            values[f"metric/{key}"] = logged
        return values

    def _check_metric(self) -> None:
        metric, terms = self.config.eval.metric, self.scorer.names
        keys = ["reward", *(f"pass@{k}" for k in _reported_ks(self.config.eval.samples_per_prompt)), "length"]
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
            require_known_metric(metric, [_prefix(name) + key for name in self.sets for key in keys])


def _prefix(name: str) -> str:
    return f"eval/{name}/" if name else "eval/"


def _reported_ks(samples: int) -> list[int]:
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})
