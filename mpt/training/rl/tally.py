"""What the replicas tell each other about a step's rollouts."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from mpt.rewards.function import Place


class Tally(NamedTuple):
    tokens: int
    excluded: int
    retries: int
    rewards: np.ndarray
    longest_waits: Counter[Place]
    """Those of the replica that waited longest for its rewards."""

    @staticmethod
    def combine(tallies: list["Tally"]) -> "Tally":
        tokens, excluded, retries, rewards, waits = zip(*tallies, strict=True)
        return Tally(sum(tokens), sum(excluded), sum(retries), np.concatenate(rewards), max(waits, key=Counter.total))
