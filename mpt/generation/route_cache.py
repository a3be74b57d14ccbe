"""The routes of the tokens in the KV cache.

They lie in pages with the same numbers as the keys and values, so whatever shares, copies or keeps a page does the same
for its routes.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mpt.data.routes import NO_ROUTE
from mpt.generation.downloads import start_download
from mpt.models.batch import upload
from mpt.models.gpt import GPTModel
from mpt.models.layers.router import Router
from mpt.models.routing import RouteShape


class RouteCache:
    """Each pipeline stage holds the routes of its own layers."""

    def __init__(self, model: GPTModel, shape: RouteShape, page_size: int) -> None:
        self._layout = model.layout
        self._shape = shape
        by_stage = [shape.columns(chunks) for chunks in model.stage_chunks]
        # All stages have pages of one size, so that one collective can gather them.
        width = max(map(len, by_stage))
        self._page_shape = (page_size, width, shape.top_k)
        self.page_bytes = page_size * width * shape.top_k * shape.dtype.itemsize
        homes = {column: (stage, place) for stage, own in enumerate(by_stage) for place, column in enumerate(own)}
        self._stages, self._places = np.array([homes[column] for column in sorted(homes)]).T
        # The last routed block of each model chunk writes the routes of the whole chunk, into this run of places.
        self._written_by: dict[int, slice] = {}
        start = 0
        for chunk in model.chunks:
            depths = [depth for depth in shape.depths if depth in chunk]
            if depths:
                self._written_by[depths[-1]] = slice(start, start + len(depths))
            start += len(depths)
        self.release()

    def release(self) -> None:
        self.pages = self._new_pages(0)

    def grow(self, pages: int) -> None:
        grown = self._new_pages(pages)
        grown[: len(self.pages)] = self.pages
        self.pages = grown

    def recorder(self, slots: Tensor) -> "_Recorder":
        return _Recorder(self.pages.flatten(0, 1), slots, self._written_by)

    def stage(self, rows: int) -> "StagedRoutes":
        return StagedRoutes(self, self.pages.new_zeros(rows, *self._page_shape[1:]), self._written_by)

    def start_reading(self, slots: np.ndarray) -> Callable[[], np.ndarray]:
        """Returns a function that gives `[slots, routed layers, top_k]`. Every rank of the replica calls both."""
        wait_for_own = start_download(self.pages.flatten(0, 1).index_select(0, upload(slots, self._layout.device)))
        return lambda: self._join_stages(wait_for_own())

    def _join_stages(self, own: Tensor) -> np.ndarray:
        pp = self._layout.pp
        if pp.size == 1:
            return own.numpy()
        # gloo has no 16-bit integers.
        by_stage = pp.gather(own.view(torch.uint8)[None]).view(own.dtype).numpy()
        return by_stage[self._stages, :, self._places].swapaxes(0, 1)

    def _new_pages(self, count: int) -> Tensor:
        return torch.zeros(count, *self._page_shape, dtype=self._shape.dtype, device=self._layout.device)


class StagedRoutes:
    """The routes of one decode step. A CUDA graph writes them here, because the pages may move between its replays."""

    def __init__(self, cache: RouteCache, routes: Tensor, written_by: dict[int, slice]) -> None:
        self._cache = cache
        self._written_by = written_by
        self.routes = routes
        self.rows = torch.arange(len(routes), device=routes.device)
        self.slots = torch.zeros_like(self.rows)

    def recorder(self, slots: Tensor) -> "_Recorder":
        self.slots.copy_(slots)
        return _Recorder(self.routes, self.rows, self._written_by)

    def store(self) -> None:
        """Call this outside the graph, when the step has run all of this rank's layers."""
        self._cache.pages.flatten(0, 1).index_copy_(0, self.slots, self.routes)


class _Recorder:
    """The `Routing` of one pass in generation. It costs three launches per model chunk, and no host sync."""

    def __init__(self, table: Tensor, slots: Tensor, written_by: dict[int, slice]) -> None:
        self._table = table
        self._slots = slots
        self._written_by = written_by
        self._chosen: list[Tensor] = []

    def route(self, router: Router, logits: Tensor, depth: int, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        indices, weights = router.route(logits)
        if rows is None:
            self._chosen.append(indices)
        else:
            # Prefill needs only the keys and values of the last block, so it routes no row there.
            self._chosen.append(indices.new_full((len(self._slots), indices.shape[1]), NO_ROUTE))
        if places := self._written_by.get(depth):
            routes = torch.stack(self._chosen, dim=1).to(self._table.dtype)
            self._table[:, places].index_copy_(0, self._slots, routes)
            self._chosen.clear()
        return indices, weights
