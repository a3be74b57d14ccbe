"""Which evaluation is the best."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mpt.checkpoint.manifest import Manifest
from mpt.config.rl import SampledEvalConfig
from mpt.config.run import EvalConfig
from mpt.errors import require, suggestion

_COSTS = {
    *("loss", "entropy", "perplexity", "ppl", "nll", "kl", "divergence", "distance"),
    *("mse", "rmse", "mae", "wer", "cer", "error", "errors", "cut"),
}
# In a name such as no_errors or error_free, more is better.
_NEGATIONS = {"no", "non", "not", "without", "free"}


def lower_is_better(config: EvalConfig) -> bool:
    """What `eval.lower_is_better` says, or else what the metric's name does."""
    if config.lower_is_better is not None:
        return config.lower_is_better
    *path, name = (config.metric or config.first_metric).lower().split("/")
    is_reward_term = path[-1:] == ["reward"] and isinstance(config, SampledEvalConfig)
    words = set(re.split(r"[^a-z0-9]+", name))
    return not is_reward_term and bool(words & _COSTS) and not words & _NEGATIONS


def deciding_metric(config: EvalConfig, evaluations: Sequence[Mapping[str, Any]]) -> str | None:
    """By default the first metric of a run's first evaluation, since a resume may list its sets in another order."""
    return config.metric or next((name for row in evaluations for name in row if name != "step"), None)


def deciding_value(config: EvalConfig, evaluation: Mapping[str, float | None], metric: str | None) -> float | None:
    """The value of `metric`, or else of the first one, with its sign turned so that higher is better."""
    require_known_metric(config.metric, evaluation)
    value = evaluation[metric if metric and metric in evaluation else next(iter(evaluation))]
    if value is None or math.isnan(value):
        return None
    return -value if lower_is_better(config) else value


def best_step_line(config: EvalConfig, best: Manifest | None, evaluations: list[dict[str, Any]]) -> str | None:
    """Names the step of `best_checkpoint`. `evaluations` are the rows of eval.jsonl."""
    rows = [row for row in evaluations if best and row["step"] == best.step]
    if not (best and rows):
        return None
    metric = deciding_metric(config, evaluations) or ""
    value = rows[-1].get(metric)
    if not isinstance(value, int | float):
        return None
    line = f"The best step is {best.step}, with {metric} {value:.4g}. Its checkpoint is {best.folder}"
    # The start is evaluated, but never saved.
    start = evaluations[0].get(metric) if evaluations[0]["step"] == 0 else None
    if isinstance(start, int | float) and (start < value if lower_is_better(config) else start > value):
        line += f"\nThe model was better before training, with {start:.4g}."
    return line


def require_known_metric(metric: str | None, names: Collection[str]) -> None:
    if metric is not None:
        require(metric in names, f"eval.metric={metric} is not one of: {', '.join(names)}.{suggestion(metric, names)}")
