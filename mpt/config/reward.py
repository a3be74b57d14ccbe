"""The `reward.*` keys."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mpt.config.parallel import LAYOUT_KEYS, FrozenLayoutKeys
from mpt.errors import UsageError, require_at_least, require_default


@dataclass
class RewardConfig(FrozenLayoutKeys):
    function: Any = None
    """A reward function as file.py:name or module:name, a list of them, or a mapping of them to weights."""
    model: str | None = None
    """A sequence classifier that scores each prompt with its completion: a hub id or a folder."""
    model_weight: float = 1.0
    """The weight of reward.model in the sum of rewards."""
    model_label: str | None = None
    """For a reward model with several labels, the name or index of the one whose probability is the score."""
    timeout: float = 600.0
    """Seconds that one call of a reward function may take before it counts as failed."""
    retries: int = 0
    """Further attempts after a reward function raises, times out where it can be stopped, or loses its worker."""
    workers: int = 0
    """Processes per node that run plain reward functions while generation goes on; 0 keeps them on the main thread."""
    per_sample: bool = False
    """Promises that each reward function scores every sample alone, so that a group's samples can run in parallel."""
    by_source: dict[str, Any] = field(default_factory=dict)
    """For a data source's name, functions like reward.function that score only its samples."""
    model_sources: list[str] | None = None
    """The data sources whose samples reward.model scores; null is all."""

    def __post_init__(self) -> None:
        self.weighted_functions()
        self.weights_by_source()
        if not math.isfinite(self.model_weight):
            raise UsageError(f"reward.model_weight must be a finite number, not {self.model_weight}.")
        if self.model is None:
            require_default("reward", self, "model_weight", "model_sources", *LAYOUT_KEYS, when="without reward.model")
        if not self.timeout > 0:
            raise UsageError(f"reward.timeout must be above 0 seconds, not {self.timeout}.")
        if self.model_sources == []:
            raise UsageError("reward.model_sources is empty. Name a source, or give null for all.")
        require_at_least(0, "reward", self, "retries", "workers")
        require_at_least(1, "reward", self, *LAYOUT_KEYS)

    def model_scores(self, source: str) -> bool:
        """Whether there is a reward model that scores this data source's samples."""
        return self.model is not None and (self.model_sources is None or source in self.model_sources)

    def weighted_functions(self) -> list[tuple[str, float]]:
        """Each function that `reward.function` names, with its weight."""
        return _weighted_functions(self.function, "reward.function")

    def weights_by_source(self) -> dict[str, dict[str, float]]:
        """For each function that `reward.by_source` names, its weight in each of its sources."""
        weights: dict[str, dict[str, float]] = {}
        for source, functions in sorted(self.by_source.items()):
            for spec, weight in sorted(_weighted_functions(functions, f"reward.by_source.{source}")):
                weights.setdefault(spec, {})[source] = weight
        return weights


def _weighted_functions(value: Any, key: str) -> list[tuple[str, float]]:
    if value is None:
        return []
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        is_list = isinstance(value, Sequence) and not isinstance(value, str)
        pairs = [(spec, 1.0) for spec in (value if is_list else [value])]
    for spec, weight in pairs:
        if not isinstance(spec, str) or ":" not in spec:
            raise UsageError(f"{key} must name functions as file.py:name or module:name, not {spec!r}.")
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise UsageError(f"{key}: the weight of {spec} must be a finite number, not {weight!r}.")
    return [(spec, float(weight)) for spec, weight in pairs]
