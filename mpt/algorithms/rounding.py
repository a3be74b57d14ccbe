"""Tells real differences from rounding.

Whitening, division by a group's standard deviation and Adam all scale their input up to unit size, however small it is.
So a difference that comes only from rounding has to become an exact zero before it reaches them.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Advantages are computed in fp32, as are many users' rewards. This is two units in fp32's last place.
RELATIVE_ROUNDING = 2.0**-22
# A sum such as 0.1 + 0.2 - 0.3 leaves an error around a mean of zero, which no relative bound can recognise.
ABSOLUTE_ROUNDING = 1e-12
# Two passes over the same weights can differ by this much in a token's log-prob, as a root mean square.
# SmolLM2-135M's sampler and trainer differ by 4e-6 in fp32 and by 4e-2 in bf16. fp16 has three more bits than bf16.
LOGPROB_ROUNDING = {"fp32": 2e-5, "fp16": 6e-3, "bf16": 5e-2}


def is_rounding(deviation: Any, mean: Any) -> Any:
    """Whether numbers with this standard deviation and mean differ only by rounding. It takes floats or tensors."""
    return deviation <= RELATIVE_ROUNDING * abs(mean) + ABSOLUTE_ROUNDING


def are_equal(rewards: Sequence[float]) -> bool:
    """Whether the rewards differ only by rounding. There must be at least one."""
    return bool(is_rounding(np.std(rewards), np.mean(rewards)))


def reaches(reward: float, threshold: float) -> bool:
    """Whether the reward is at least the threshold, but for rounding: 0.7 + 0.2 + 0.1 reaches 1."""
    return bool(is_rounding(threshold - reward, threshold))


def has_narrow_clip(loss: Callable[..., Any], precision: str) -> bool:
    """Whether rounding alone can take a ratio past the loss's clip.

    A loss with no `clip` argument may still clip, so its range is assumed to be narrow in 16 bits.
    """
    if getattr(loss, "keeps_every_gradient", False):
        return False
    # Following `__wrapped__` would give the function's own defaults, instead of the arguments that the user bound.
    parameters = inspect.signature(loss, follow_wrapped=False).parameters
    named = [parameters[name].default for name in ("clip", "clip_high") if name in parameters]
    clips = [clip for clip in named if isinstance(clip, int | float)]
    if not clips:
        return precision != "fp32"
    return min(clips) < 2 * LOGPROB_ROUNDING[precision]
