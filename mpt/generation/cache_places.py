"""Tells the decode kernels where the cache is now, so that CUDA graphs outlive its growth and its release."""

from itertools import chain

import torch

from mpt.generation.cache import KVCache
from mpt.models.batch import LayerCache, upload
from mpt_kernels.movable import Movable, places_of


class CachePlaces:
    """A table on the device that never moves. It holds no reference to the cache's tensors."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._known = places_of([])
        # Each layer has two tensors, and each place has two numbers.
        self.table = torch.zeros(len(cache.model.blocks), 2, 2, dtype=torch.int64, device=cache.device)

    def update(self) -> None:
        """Call this before each burst. The copy is queued on the stream that the burst will run on."""
        places = places_of(list(chain(*self._cache.layers)))
        if not torch.equal(places, self._known):
            self.table.copy_(upload(places.numpy(), self.table.device).view_as(self.table))
            self._known = places

    @property
    def layers(self) -> list[LayerCache]:
        return [
            (Movable(first, places[0]), Movable(second, places[1]))
            for (first, second), places in zip(self._cache.layers, self.table, strict=True)
        ]
