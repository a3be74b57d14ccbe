"""Routes on the host: the experts that a mixture of experts chose, as integers `[rows, routed layers, top_k]`.

A row holds a token and predicts the next one. Like its log-prob, its routes are stored with that next token.
"""

import base64
import io
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from mpt.data.sample import Sample

NO_ROUTE = -1
"""Fills a row that has no recorded route in a layer. The trainer's router then chooses for itself."""
ROUTE_FIELDS = ("prompt_routes", "routes")
"""The fields of a sample that hold routes."""


class RouteLog:
    """Routes that grow at the end. Rows never change once added, so a view of them stays valid in any thread."""

    def __init__(self, routes: np.ndarray | None = None) -> None:
        self._buffer = routes
        self._length = 0 if routes is None else len(routes)

    def __len__(self) -> int:
        return self._length

    def rows(self, start: int = 0, stop: int | None = None) -> np.ndarray | None:
        """Returns None if the log is empty."""
        length = self._length
        return None if self._buffer is None else self._buffer[:length][start:stop]

    def extend(self, routes: np.ndarray) -> None:
        length = self._length + len(routes)
        if self._buffer is None or length > len(self._buffer):
            grown = np.empty((max(length, 2 * self._length), *routes.shape[1:]), routes.dtype)
            if self._buffer is not None:
                grown[: self._length] = self.rows()
            self._buffer = grown
        self._buffer[self._length : length] = routes
        self._length = length


def blank_routes(rows: int, like: np.ndarray) -> np.ndarray:
    return np.full((rows, *like.shape[1:]), NO_ROUTE, like.dtype)


def routes_as_text(routes: np.ndarray) -> str:
    """An .npy file in base64."""
    file = io.BytesIO()
    np.save(file, routes)
    return base64.b64encode(file.getbuffer()).decode()


def routes_from_text(text: str, rows: int) -> np.ndarray:
    routes = np.lib.format.read_array(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
    if routes.ndim != 3 or len(routes) != rows or routes.dtype.kind != "i":
        raise ValueError(f"routes must be integers [{rows}, layers, top_k], not {routes.dtype} {list(routes.shape)}")
    return routes


def share_prompt_routes(samples: Sequence[Sample]) -> None:
    """Gives the samples of each group the same routes wherever their prompts start alike.

    Packing computes such rows once. Without this, their routes would depend on which samples share a micro-batch.
    """
    for _, group in groupby(samples, lambda sample: sample.group):
        earlier = None
        # In this order, each prompt shares the most with the one before it.
        for sample in sorted(group, key=lambda sample: sample.prompt_ids.tobytes()):
            if earlier is not None:
                _take_common_routes(sample, earlier)
            if sample.prompt_routes is not None:
                earlier = sample


def _take_common_routes(sample: Sample, source: Sample) -> None:
    assert source.prompt_routes is not None
    if np.array_equal(sample.prompt_ids, source.prompt_ids):
        sample.prompt_routes = source.prompt_routes
    elif sample.prompt_routes is not None:
        rows = min(len(sample.prompt_routes), len(source.prompt_routes))
        differences = np.flatnonzero(sample.prompt_ids[:rows] != source.prompt_ids[:rows])
        common = differences[0] if len(differences) else rows
        sample.prompt_routes = np.concatenate((source.prompt_routes[:common], sample.prompt_routes[common:]))
