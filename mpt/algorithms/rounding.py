"""Tells real differences from rounding.

Whitening, a group's deviation and Adam each scale whatever they are given up to full size. So a difference that is only
rounding has to become an exact zero before it reaches them.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Advantages are computed in fp32, as are many users' rewards. This is two units in its last place.
RELATIVE_ROUNDING = 2.0**-22
# What a sum such as 0.1 + 0.2 - 0.3 leaves behind has no size of its own to be compared with.
ABSOLUTE_ROUNDING = 1e-12
# The root mean square by which two passes over the same weights can differ in a token's log-prob, for each precision.
# SmolLM2-135M's sampler and trainer differ by 4e-6 in fp32 and by 4e-2 in bf16. fp16 has three more bits than bf16.
LOGPROB_ROUNDING = {"fp32": 2e-5, "fp16": 6e-3, "bf16": 5e-2}


def is_rounding(deviation: Any, mean: Any) -> Any:
    """Whether numbers with this deviation and mean are equal but for rounding. It takes floats or tensors."""
    return deviation <= RELATIVE_ROUNDING * abs(mean) + ABSOLUTE_ROUNDING


def are_equal(rewards: Sequence[float]) -> bool:
    """Whether one or more rewards are equal but for rounding."""
    return bool(is_rounding(np.std(rewards), np.mean(rewards)))


def has_narrow_clip(loss: Callable[..., Any], precision: str) -> bool:
    """Whether rounding alone can take a ratio past the loss's clip. A loss that names no clip may still have one."""
    # The wrapped function has the defaults, and not the arguments that the user bound.
    parameters = inspect.signature(loss, follow_wrapped=False).parameters
    named = [parameters[name].default for name in ("clip", "clip_high") if name in parameters]
    clips = [clip for clip in named if isinstance(clip, int | float)]
    if not clips:
        return precision != "fp32"
    return min(clips) < 2 * LOGPROB_ROUNDING[precision]
