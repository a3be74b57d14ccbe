"""The sampler's routes on their way to training: from an engine, and through a checkpoint."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from mpt.checkpoint.reading import Checkpoint
from mpt.data.routes import NO_ROUTE, ROUTE_FIELDS, share_prompt_routes
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.models.routing import RouteShape
from mpt.parallel.shards import Shard
from mpt.rollout.backend import Backend
from mpt.rollout.interface import RolloutEngine
from mpt.rollout.stream import SavedGroup
from mpt.training.trainer import RankState

FILES = "rollout.routes"


class RouteIntake:
    """Readies the routes of new samples for packing."""

    def __init__(
        self, shape: RouteShape | None, engine: RolloutEngine, replays: bool, say: Callable[[str], None]
    ) -> None:
        """`shape` is the actor's, and None if that is dense."""
        self._shape = shape
        self._name = f"The rollout engine {engine.name}"
        # mpt's own engines run the actor's architecture, so their routes are valid.
        self._is_trusted = isinstance(engine, Backend)
        self._warns = replays
        self._say = say

    def accept(self, samples: Sequence[Sample]) -> None:
        if not self._is_trusted:
            for sample in samples:
                self._accept_foreign(sample)
        if self._shape:
            share_prompt_routes(samples)

    def _accept_foreign(self, sample: Sample) -> None:
        if sample.routes is not None and sample.prompt_routes is not None:
            sample.routes = self._checked(sample.routes)
            sample.prompt_routes = self._checked(sample.prompt_routes)
        elif self._shape and self._warns:
            self._warns = False
            self._say(f"{self._name} gives no RolloutBatch.routes, so there is no routing replay")

    def _checked(self, routes: np.ndarray) -> np.ndarray:
        """Returns the routes in their compact type."""
        shape = self._shape
        require(shape, f"{self._name} gave routes, but the model has no experts.")
        assert shape
        require(
            routes.shape[1:] == (len(shape.depths), shape.top_k),
            f"{self._name} gave routes for {routes.shape[1]} layers x {routes.shape[2]} experts per token. The model "
            f"has {len(shape.depths)} layers with a router, and each chooses {shape.top_k}.",
        )
        ordered = np.sort(routes).astype(np.int64)
        is_unknown = (ordered == NO_ROUTE).all(2)
        is_valid = (ordered[..., 0] >= 0) & (ordered[..., -1] < shape.experts) & np.diff(ordered).all(2)
        require(
            (is_unknown | is_valid).all(),
            f"{self._name} must give each token different experts from 0 to {shape.experts - 1} in a layer, "
            f"or only {NO_ROUTE}.",
        )
        return torch.from_numpy(routes).to(shape.dtype).numpy()


def with_routes_apart(groups: list[SavedGroup], replica: int) -> RankState:
    """A replica's routes are saved as one tensor. Each array in `groups` is replaced by its place in that tensor."""
    name = f"replica_{replica}"
    arrays = []
    rows = 0
    for sample, field in _route_fields(groups):
        routes = sample[field]
        arrays.append(routes)
        sample[field] = {"tensor": name, "start": rows, "stop": rows + len(routes)}
        rows += len(routes)

    def tensors() -> dict[str, list[Shard]]:
        if not arrays:
            return {}
        joined = torch.from_numpy(np.concatenate(arrays))
        return {FILES: [Shard(name, tuple(joined.shape), (0, 0, 0), joined)]}

    return RankState(groups, tensors)


def group_readers(checkpoint: Checkpoint, shape: RouteShape | None) -> list[Callable[[], list[SavedGroup]]]:
    """A reader for each replica's unfinished groups, which have arrays in their route fields again."""
    readers = checkpoint.rank_states()
    if shape is None:
        return readers
    return [functools.partial(_read_with_routes, read, checkpoint, shape.dtype) for read in readers]


def _read_with_routes(
    read: Callable[[], list[SavedGroup]], checkpoint: Checkpoint, dtype: torch.dtype
) -> list[SavedGroup]:
    groups = read()
    joined = None
    for sample, field in _route_fields(groups):
        place = sample[field]
        if joined is None:
            joined = checkpoint.tensors(FILES).whole(place["tensor"], dtype).numpy()
        # A view would keep the routes of all groups in memory.
        sample[field] = joined[place["start"] : place["stop"]].copy()
    return groups


def _route_fields(groups: list[SavedGroup]) -> Iterator[tuple[dict[str, Any], str]]:
    for group in groups:
        for sample in group["samples"]:
            yield from ((sample, field) for field in ROUTE_FIELDS if field in sample)
