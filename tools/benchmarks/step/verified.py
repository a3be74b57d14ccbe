"""What the verified workloads add: a verifier that waits, groups with equal rewards, and long-tailed lengths."""

import asyncio
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tools.benchmarks.model_shapes import even_share

VERIFIER_SECONDS = 0.05
# The logarithm of a length has deviation 1. Much of that is the prompt's, since a hard question has long answers.
PROMPT_DEVIATION = 0.8
SAMPLE_DEVIATION = 0.6


async def verify(completion_ids: list[list[int]], is_solved: list[bool], **_: Any) -> list[float]:
    """Each sample waits, all at once. Every sample of a solved prompt gets the same reward."""
    await asyncio.gather(*(asyncio.sleep(VERIFIER_SECONDS) for _ in completion_ids))
    return [1.0 if solved else share for solved, share in zip(is_solved, even_share(completion_ids), strict=True)]


def forced_length(prompt_ids: Sequence[int] | np.ndarray, index: int, median: int, longest: int) -> int:
    """The length of a prompt's sample with this index, for random weights that would never end by themselves."""
    prompt = zlib.crc32(np.asarray(prompt_ids, np.int32).tobytes())
    shared = PROMPT_DEVIATION * np.random.default_rng(prompt).normal()
    own = SAMPLE_DEVIATION * np.random.default_rng([prompt, index + 1]).normal()
    return int(np.clip(median * np.exp(shared + own), 1, longest))
