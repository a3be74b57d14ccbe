"""How a mixture of experts turns its router's logits into experts and weights."""

import math
from dataclasses import dataclass
from typing import Literal

# This keeps the normalisation finite when all of a token's sigmoids underflow, as in transformers.
SIGMOID_EPSILON = 1e-20


@dataclass(frozen=True)
class RoutingRule:
    """A token goes to the `top_k` experts with the highest scores, and their scores weigh their outputs.

    A softmax over the chosen logits alone, as in gpt-oss, equals a softmax over all of them with `normalize`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    """Divides a token's weights by their sum."""
    scale: float = 1.0
    """Multiplies the weights, after any normalisation."""
    groups: int = 1
    """The experts form this many equal runs. A group's score is the sum of its two highest."""
    top_groups: int = 1
    """A token's experts all come from this many best groups."""

    def __post_init__(self) -> None:
        if self.scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"Unknown scoring {self.scoring!r}: choose softmax or sigmoid.")
        if self.top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {self.top_k}.")
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive and finite, not {self.scale}.")
        if not 1 <= self.top_groups <= self.groups:
            raise ValueError(f"top_groups must be from 1 to the {self.groups} groups, not {self.top_groups}.")
        if self.limits_groups and self.scoring != "sigmoid":
            raise ValueError("Choosing among groups of experts needs sigmoid scoring.")

    @property
    def limits_groups(self) -> bool:
        return self.top_groups < self.groups

    def check_experts(self, experts: int) -> None:
        """Raises an error if the rule cannot choose among this many experts."""
        if experts % self.groups or (self.limits_groups and experts < 2 * self.groups):
            raise ValueError(f"{experts} experts do not form {self.groups} equal groups of two or more.")
        eligible = experts // self.groups * self.top_groups
        if self.top_k > eligible:
            raise ValueError(f"top_k is {self.top_k}, but a token has only {eligible} experts to choose from.")
