"""The cache's memory on one rank: a pool of numbered entries for each kind of layer.

A page's number in the prefix tree also names what the other pools keep for its tokens, so they need no tree.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt.models.batch import upload

SCRATCH = 0
"""The entry of every pool that is never handed out."""
# A small model's budget holds so many states that it would not bound what the host keeps about them.
MAX_SNAPSHOTS = 1 << 16

Entry = tuple[tuple[tuple[int, ...], torch.dtype], ...]
"""The shape and type of what one layer keeps per entry, in each of its tensors."""


class Pool:
    """Grows with demand, up to its limit. All ranks of a replica count the same entries, so they schedule alike."""

    def __init__(
        self, entries: Mapping[int, Entry], entry_bytes: int, device: torch.device, budget: Callable[[], int]
    ) -> None:
        """`entries` has this stage's layers of the pool's kind, by their index on the stage."""
        self.entries = entries
        self.entry_bytes = entry_bytes
        """The size of an entry on the pipeline stage where it is largest, so that all stages count the same."""
        self.device = device
        self._budget = budget
        self.by_layer: dict[int, tuple[Tensor, ...]] = {}
        self.capacity = 0
        self.free: list[int] = []
        self.quota: int | None = None
        """The pool's limit, if it shares the budget with others."""
        self.reserved = 0
        """The largest demand since the pool was last emptied. The pool may be larger, from earlier work."""

    @property
    def limit(self) -> int:
        """The most entries that the pool may hold."""
        return self._budget() // max(self.entry_bytes, 1) if self.quota is None else self.quota

    @property
    def used(self) -> int:
        return self.capacity - len(self.free)

    @property
    def own_tensors(self) -> list[Tensor]:
        return list(chain(*self.by_layer.values()))

    def allowance(self, grows_to_keep: bool) -> int:
        """The number of used entries above which the pool evicts rather than grows."""
        return self.limit if grows_to_keep else min(self.reserved, self.limit)

    def reserve(self, count: int) -> None:
        """Makes room for `count` entries, or for as many as the limit allows. Contents are kept, but they move."""
        if min(count, self.limit) > self.capacity:
            self._grow(min(max(count, self.capacity * 3 // 2), self.limit))

    def take(self, count: int) -> list[int]:
        self.reserve(self.used + count)
        return [self.free.pop() for _ in range(count)]

    def free_all(self) -> None:
        self.free = list(range(self.capacity, SCRATCH, -1))
        self.reserved = 0

    def drop_tensors(self) -> None:
        self.by_layer = {}
        self.capacity = 0
        self.free_all()

    def copy(self, sources: dict[int, int]) -> None:
        """Fills each entry from its source. All sources are read before any entry is written."""
        if not sources:
            return
        targets, origins = upload(np.array([list(sources), list(sources.values())]), self.device)
        for tensor in self.own_tensors:
            tensor.index_copy_(0, targets, tensor.index_select(0, origins))

    def _grow(self, capacity: int) -> None:
        for index, entry in self.entries.items():
            # Entries start as zeros, because kernels may read an unused slot before they mask it.
            grown = [torch.zeros(capacity + 1, *shape, dtype=dtype, device=self.device) for shape, dtype in entry]
            for new, old in zip(grown, self.by_layer.get(index, ()), strict=False):
                new[: len(old)] = old
            # Replacing one layer at a time keeps only that layer in memory twice.
            self.by_layer[index] = tuple(grown)
        self.free[:0] = range(capacity, self.capacity, -1)
        self.capacity = capacity


class EvictingPool(Pool):
    """Keeps entries that no sequence needs now, and evicts the least recently used."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.idle: OrderedDict[Any, None] = OrderedDict()

    def has_room(self, count: int) -> bool:
        return self.used - len(self.idle) + count <= self.limit

    def claim(self, count: int, grows_to_keep: bool) -> list[int]:
        allowance = self.allowance(grows_to_keep)
        while self.idle and self.used + count > allowance:
            self._evict(next(iter(self.idle)))
        return self.take(count)

    def free_all(self) -> None:
        super().free_all()
        self.idle.clear()

    def _evict(self, key: Any) -> None:
        raise NotImplementedError


class WindowPool(EvictingPool):
    """The pages of the layers with a sliding window. A page of the tree has one here only while it is of use."""

    def __init__(self, window: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.window = window
        """The longest window of these layers."""
        self.holders: Counter[int] = Counter()
        self._places = np.zeros(1, np.int32)

    def places(self, pages: np.ndarray) -> np.ndarray:
        """Each page's entry in this pool, or `SCRATCH` if it has none."""
        if (missing := int(pages.max(initial=0)) + 1 - len(self._places)) > 0:
            self._places = np.pad(self._places, (0, max(missing, len(self._places))))
        return self._places[pages]

    def hold(self, pages: list[int], grows_to_keep: bool) -> np.ndarray:
        """Keeps the pages from eviction until `unhold`. Returns which of them got a new entry, still to be written."""
        self.holders.update(pages)
        for page in pages:
            self.idle.pop(page, None)
        numbers = np.array(pages, np.int64)
        is_new = self.places(numbers) == SCRATCH
        self._places[numbers[is_new]] = self.claim(int(is_new.sum()), grows_to_keep)
        return is_new

    def unhold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                self.idle[page] = None

    def forget(self, pages: Iterable[int]) -> None:
        """Frees the entries of those pages that nobody holds."""
        for page in pages:
            if page in self.idle:
                self._evict(page)

    def free_all(self) -> None:
        super().free_all()
        self.holders.clear()
        self._places[:] = SCRATCH

    def _evict(self, key: int) -> None:
        del self.idle[key]
        self.free.append(int(self._places[key]))
        self._places[key] = SCRATCH


Anchor = int | bytes
"""A whole page in the tree, which stands for all the tokens up to its end, or a root's salt."""


@dataclass(eq=False, slots=True)
class Snapshot:
    """The recurrent state after the tokens of `anchor` and those of `tail`, which are less than a page."""

    anchor: Anchor
    tail: bytes
    slot: int
    is_parked: bool
    """A sequence left it behind, so it will probably be continued only once."""


class StatePool(EvictingPool):
    """The slots of the recurrent layers. The `SCRATCH` slot stays zero, which is the state before any token."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._snapshots: dict[Anchor, dict[bytes, Snapshot]] = {}

    def snapshots(self, anchor: Anchor, text: bytes) -> Iterator[Snapshot]:
        """Those at this anchor with whose tail `text` starts, longest first."""
        if found := self._snapshots.get(anchor):
            tails = (text[:size] for size in range(len(text), -1, -1))
            yield from (found[tail] for tail in tails if tail in found)

    def add(self, snapshot: Snapshot) -> None:
        """The snapshot can be found at once, and evicted after `allow_eviction`. It replaces one of the same tokens."""
        known = self._snapshots.get(snapshot.anchor, {}).get(snapshot.tail)
        if known and known in self.idle:
            self._evict(known)
        self._snapshots.setdefault(snapshot.anchor, {})[snapshot.tail] = snapshot

    def allow_eviction(self, snapshot: Snapshot) -> None:
        if self._snapshots[snapshot.anchor][snapshot.tail] is not snapshot:
            self.free.append(snapshot.slot)
            return
        self.idle[snapshot] = None
        if len(self.idle) > MAX_SNAPSHOTS:
            self._evict(next(iter(self.idle)))

    def note_use(self, snapshot: Snapshot) -> None:
        if snapshot in self.idle:
            self.idle.move_to_end(snapshot, last=not snapshot.is_parked)

    def forget(self, pages: Iterable[int]) -> None:
        """Frees the snapshots at these pages."""
        for page in pages:
            for snapshot in list(self._snapshots.get(page, {}).values()):
                self._evict(snapshot)

    def free_all(self) -> None:
        super().free_all()
        self._snapshots.clear()

    def _evict(self, key: Snapshot) -> None:
        del self.idle[key]
        neighbours = self._snapshots[key.anchor]
        del neighbours[key.tail]
        if not neighbours:
            del self._snapshots[key.anchor]
        self.free.append(key.slot)
