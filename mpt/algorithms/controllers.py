"""The values that an RL run adapts from step to step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mpt.algorithms.rounding import is_rounding


def adapt_kl_coef(coef: float, kl: float, target: float, samples: int, horizon: float) -> float:
    """Moves the KL coefficient toward the value at which the KL meets its target."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    # If a step has far more samples than the horizon, the factor could be negative and turn the penalty into a bonus.
    return coef * max(1 + error * samples / horizon, 0.1)


@dataclass
class RunningMoments:
    """The mean and standard deviation of all values so far, by Welford's algorithm."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0

    def update(self, values: Sequence[float]) -> None:
        for value in values:
            self.count += 1
            distance = value - self.mean
            self.mean += distance / self.count
            self.squared_deviations += distance * (value - self.mean)

    @property
    def deviation(self) -> float:
        """The standard deviation. It is 1 while the values differ only by rounding, so that it is safe to divide by."""
        deviation = math.sqrt(self.squared_deviations / max(1, self.count - 1))
        return 1.0 if is_rounding(deviation, self.mean) else deviation
