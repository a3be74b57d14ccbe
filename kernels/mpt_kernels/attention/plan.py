"""Which keys each query of a packed batch sees."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch

Derived = TypeVar("Derived")


class AttentionPlan:
    """The structure of one packed batch, built on the host once and shared by every layer and both passes.

    Tokens form a forest of any depth, laid out depth first: key j is visible to query i exactly when
    `j <= i < end[j]`. For a sample's tokens, `end` is the end of that sample. For a shared prompt's tokens, it is the
    end of its last sample.

    `positions` gives the distances for ALiBi and windows. Tokens before `first_query` are keys only, as in a cache.
    """

    def __init__(self, end: np.ndarray, positions: np.ndarray, device: torch.device, *, first_query: int = 0) -> None:
        self.end = _as_indices(end, "end")
        self.positions = _as_indices(positions, "positions")
        self.num_keys = len(self.end)
        if len(self.positions) != self.num_keys:
            raise ValueError(f"end has {self.num_keys} entries but positions has {len(self.positions)}.")
        if not 0 <= first_query <= self.num_keys:
            raise ValueError(f"first_query must lie between 0 and the {self.num_keys} tokens, got {first_query}.")
        self.first_query = int(first_query)
        self.num_queries = self.num_keys - self.first_query
        # A segment is a stretch of tokens with one end: a document, a prompt or a sample.
        self.segment_starts = np.flatnonzero(np.diff(self.end, prepend=-1))
        _check_forest(self.end, self.segment_starts)
        self.device = torch.device(device)
        self.device_end = self.upload(self.end)
        self.device_positions = self.upload(self.positions)
        self.device = self.device_end.device  # "cuda" has now become "cuda:0", as tensors report it.
        self._derived: dict[Hashable, Any] = {}

    @classmethod
    def from_lengths(cls, lengths: Sequence[int] | np.ndarray, device: torch.device) -> Self:
        """The plan for independent sequences laid end to end."""
        sizes = _as_indices(lengths, "lengths")
        stops = np.cumsum(sizes)
        end = np.repeat(stops, sizes)
        return cls(end, np.arange(len(end)) - np.repeat(stops - sizes, sizes), device)

    def derive(self, build: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """`build(plan, *arguments)`, computed on first use only."""
        key = (build, *arguments)
        if key not in self._derived:
            self._derived[key] = build(self, *arguments)
        return self._derived[key]

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Copies an array to the plan's device, without waiting for the device."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def require_backward(self) -> None:
        if self.first_query:
            raise ValueError("Attention over cached keys (first_query > 0) is forward only: it has no gradient.")


def _as_indices(values: Sequence[int] | np.ndarray, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a flat array of integers, got {array.dtype} of shape {list(array.shape)}.")
    if array.size and not 0 <= array.min() <= array.max() < 2**31:
        raise ValueError(f"{name} must lie in [0, 2**31), got values from {array.min()} to {array.max()}.")
    return array.astype(np.int32)


def _check_forest(end: np.ndarray, starts: np.ndarray) -> None:
    outside = np.flatnonzero((end <= np.arange(len(end))) | (end > len(end)))
    if outside.size:
        token = outside[0]
        raise ValueError(f"end[{token}] is {end[token]}, but must be above {token} and at most {len(end)}.")
    # Read each segment's span as a pair of brackets. They nest if every one closes at the depth where it opened.
    ends = end[starts]
    index = np.arange(len(starts))
    closing_order = np.lexsort((-index, ends))
    sorted_ends = ends[closing_order]
    depth_at_open = index + 1 - np.searchsorted(sorted_ends, starts, side="right")
    depth_at_close = np.searchsorted(starts, sorted_ends) - index
    crossed = closing_order[depth_at_open[closing_order] != depth_at_close]
    if crossed.size:
        token = starts[crossed.min()]
        raise ValueError(
            f"end is not nested: the span [{token}, {end[token]}) partly overlaps another. Lay tokens out depth first."
        )
