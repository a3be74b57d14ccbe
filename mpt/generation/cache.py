"""The paged KV cache of one rank."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from mpt.generation.route_cache import RouteCache
from mpt.models.batch import Routing, upload
from mpt.models.gpt import GPTModel
from mpt.models.routing import RouteShape
from mpt_kernels.decode import rows_per_tile
from mpt_kernels.operands import ceil_div

PAGE_SIZE = 16
# Rows that only fill a batch, or that have used up their budget, write here.
SCRATCH_PAGE = 0
CPU_BUDGET_BYTES = 4 << 30
GPU_BUDGET_SHARE = 0.8
# Until a training phase has been seen, a cache stays for it only below this share of its default budget.
RESIDENT_SHARE = 0.1
# The share of a GPU that the training phase and a resident cache may take together.
SHARED_LIMIT = 0.85


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_SIZE)


def slots_of(pages: list[int], tokens: int) -> np.ndarray:
    page, offset = np.divmod(np.arange(tokens), PAGE_SIZE)
    return np.array(pages, np.int64)[page] * PAGE_SIZE + offset


def page_table(rows: list[list[int]], shape: tuple[int, ...]) -> np.ndarray:
    table = np.full(shape, SCRATCH_PAGE, np.int32)
    for index, pages in enumerate(rows):
        table[index, : len(pages)] = pages
    return table


def free_gpu_bytes(device: torch.device) -> int:
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


class KVCache:
    """Grows with demand, up to its budget. All ranks of a replica count the same pages, so they schedule alike."""

    def __init__(self, model: GPTModel, budget_gib: float | None) -> None:
        self.model = model
        self.budget_gib = budget_gib
        states = [layer.mixer.cache_state(model.layout.tp.size) for layer in model.config.layers]
        self._states = [states[block.depth] for block in model.blocks]
        by_stage = [sum(states[depth].values_per_token for depth in chain(*chunks)) for chunks in model.stage_chunks]
        self.page_bytes = PAGE_SIZE * max(by_stage) * model.dtype.itemsize
        """The size of a page on the pipeline stage where it is largest, so that all stages count the same pages."""
        shape = RouteShape.of(model.config)
        self.routes = RouteCache(model, shape, PAGE_SIZE) if shape else None
        """Only a mixture of experts has routes."""
        if self.routes:
            self.page_bytes += self.routes.page_bytes
        # All layers read one set of page tables, so its tiles must fit each of them.
        self.rows_per_tile = min(rows_per_tile(state.query_heads, state.kv_heads) for state in states)
        self._room_beside_training: int | None = None
        self._known_peak = 0
        self.release()

    def release(self) -> None:
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.capacity = 0
        self.free: list[int] = []
        self._room: int | None = None
        if self.routes:
            self.routes.release()

    @property
    def limit(self) -> int:
        """The most pages that the cache may hold."""
        budget = self._default_budget() if self.budget_gib is None else int(self.budget_gib * 2**30)
        return budget // self.page_bytes

    @property
    def tensors(self) -> list[Tensor]:
        """Everything that is stored by page."""
        routes = [self.routes.pages] if self.routes else []
        return [*chain(*self.layers), *routes]

    @property
    def used_pages(self) -> int:
        return self.capacity - len(self.free)

    @property
    def fits_beside_training(self) -> bool:
        room = self._room_beside_training
        if room is None:
            room = int(RESIDENT_SHARE * self._default_budget())
        return self.capacity * self.page_bytes <= room

    def note_rollout_peak(self) -> None:
        if (device := self.model.layout.device).type == "cuda":
            self._known_peak = torch.cuda.max_memory_allocated(device)

    def note_training_peak(self) -> None:
        """Every rank calls this after a training phase. A peak that was there before it may be a larger cache's."""
        layout, room = self.model.layout, self._room_beside_training
        if layout.device.type != "cuda":
            return
        if (peak := torch.cuda.max_memory_allocated(layout.device)) > self._known_peak or room is None:
            usable = torch.cuda.mem_get_info(layout.device)[0] + torch.cuda.memory_reserved(layout.device)
            room = int(SHARED_LIMIT * usable) - (peak - self.capacity * self.page_bytes)
        self._room_beside_training = min(layout.replica.gather_objects(room))

    def reserve(self, pages: int) -> None:
        """Makes room for `pages`, or for as many as the budget allows. Contents are kept, but they move."""
        if min(pages, self.limit) <= self.capacity:
            return
        capacity = min(max(pages, self.capacity * 3 // 2), self.limit)
        for index, state in enumerate(self._states):
            shape = (2, capacity + 1, PAGE_SIZE, state.kv_heads, state.head_dim)
            # The pages start as zeros, because kernels may read an unused slot before they mask it.
            keys, values = torch.zeros(shape, dtype=self.model.dtype, device=self.model.layout.device)
            if self.capacity:
                keys[: self.capacity + 1], values[: self.capacity + 1] = self.layers[index]
                # Replacing one layer at a time keeps only that layer in memory twice.
                self.layers[index] = (keys, values)
            else:
                self.layers.append((keys, values))
        if self.routes:
            self.routes.grow(capacity + 1)
        self.free[:0] = range(capacity, self.capacity, -1)
        self.capacity = capacity

    def recorder(self, slots: Tensor) -> Routing | None:
        """Writes the routes of a pass whose rows have these slots."""
        return self.routes.recorder(slots) if self.routes else None

    def take(self, count: int) -> list[int]:
        return [self.free.pop() for _ in range(count)]

    def free_all(self) -> None:
        self.free = list(range(self.capacity, SCRATCH_PAGE, -1))

    def copy_pages(self, sources: dict[int, int]) -> None:
        """Fills each page from its source. All sources are read before any page is written."""
        if not sources:
            return
        targets, origins = upload(np.array([list(sources), list(sources.values())]), self.model.layout.device)
        for pages in self.tensors:
            pages.index_copy_(0, targets, pages.index_select(0, origins))

    def _default_budget(self) -> int:
        """Measured while there is no cache, and the same on all ranks of the replica."""
        if self._room is None:
            device, room = self.model.layout.device, CPU_BUDGET_BYTES
            if device.type == "cuda":
                room = int(GPU_BUDGET_SHARE * free_gpu_bytes(device))
            self._room = min(self.model.layout.replica.gather_objects(room))
        return self._room
