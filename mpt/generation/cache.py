"""The cache of one rank: pages of keys and values, and the pools of windowed and recurrent layers."""

import math
from bisect import bisect_right
from dataclasses import replace
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from mpt.generation.pools import SCRATCH, Entry, Pool, StatePool, WindowPool
from mpt.generation.route_cache import RouteCache
from mpt.models.batch import Routing, TokenBatch
from mpt.models.gpt import GPTModel
from mpt.models.layers.spec import KVState, RecurrentState
from mpt.models.routing import RouteShape
from mpt_kernels.attention import AttentionPlan
from mpt_kernels.decode import PageTables, rows_per_tile
from mpt_kernels.operands import ceil_div

PAGE_SIZE = 16
# Rows that only fill a batch, or that have used up their budget, write here.
SCRATCH_PAGE = SCRATCH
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
    """torch gives its idle segments back when an allocation needs them, but not the gaps in one that is in use."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    gaps = torch.cuda.memory_stats(device).get("inactive_split_bytes.all.current", 0)
    return torch.cuda.mem_get_info(device)[0] + idle - gaps


def _entry(state: KVState | RecurrentState, dtype: torch.dtype) -> Entry:
    if isinstance(state, RecurrentState):
        return ((state.conv_width - 1, state.channels), dtype), (state.shape, torch.float32)
    page = (PAGE_SIZE, state.kv_heads, state.head_dim), dtype
    return page, page


class KVCache(Pool):
    """The pool of the prefix tree's pages, which hold the layers with full attention. It owns the other pools."""

    def __init__(self, model: GPTModel, budget_gib: float | None) -> None:
        self.model = model
        self.budget_gib = budget_gib
        states = [layer.mixer.cache_state(model.layout.tp.size) for layer in model.config.layers]
        attention = {depth: state for depth, state in enumerate(states) if isinstance(state, KVState)}
        recurrent = {depth: state for depth, state in enumerate(states) if isinstance(state, RecurrentState)}
        windows = {
            depth: state.window
            for depth, state in attention.items()
            if state.window and state.window < model.config.max_positions
        }

        def pool_of(depths: set[int]) -> tuple:
            entries = {depth: _entry(states[depth], model.dtype) for depth in depths}
            sizes = {
                depth: sum(math.prod(shape) * dtype.itemsize for shape, dtype in entry)
                for depth, entry in entries.items()
            }
            largest = max(sum(sizes.get(depth, 0) for depth in chain(*chunks)) for chunks in model.stage_chunks)
            own = {index: entries[block.depth] for index, block in enumerate(model.blocks) if block.depth in depths}
            return own, largest, model.layout.device, self.budget_bytes

        super().__init__(*pool_of(attention.keys() - windows.keys()))
        self.window = WindowPool(max(windows.values()), *pool_of(set(windows))) if windows else None
        self.window_pages = pages_for(self.window.window - 1) if self.window else 0
        """The whole pages before its own that a token of a windowed layer can see."""
        self.states = StatePool(*pool_of(set(recurrent))) if recurrent else None
        self.recurrent_layers = len(recurrent)
        self.conv_widths = {state.conv_width for state in recurrent.values()}
        shape = RouteShape.of(model.config)
        self.routes = RouteCache(model, shape, PAGE_SIZE) if shape else None
        """Only a mixture of experts has routes."""
        if self.routes:
            self.entry_bytes += self.routes.page_bytes
        # All layers read one set of tiles, so those must fit each of them.
        tiles = (rows_per_tile(state.query_heads, state.kv_heads) for state in attention.values())
        self.rows_per_tile = min(tiles, default=1)
        self.lent_bytes = 0
        """What the training phases take back of the memory that is free during generation, activations aside."""
        self._room_beside_training: int | None = None
        self._known_peak = 0
        self.release()

    def release(self) -> None:
        for pool in self.pools:
            pool.drop_tensors()
            pool.quota = None
        self._room: int | None = None
        self._lasting_room = 0

    def drop_tensors(self) -> None:
        super().drop_tensors()
        if self.routes:
            self.routes.release()

    @property
    def pools(self) -> list[Pool]:
        return [pool for pool in (self, self.window, self.states) if pool]

    @property
    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """The tensors of each of this stage's layers."""
        by_layer = {index: tensors for pool in self.pools for index, tensors in pool.by_layer.items()}
        return cast(list[tuple[Tensor, Tensor]], [by_layer[index] for index in sorted(by_layer)])

    @property
    def own_tensors(self) -> list[Tensor]:
        return super().own_tensors + ([self.routes.pages] if self.routes else [])

    @property
    def tensors(self) -> list[Tensor]:
        """Everything that is stored, in all pools."""
        return [tensor for pool in self.pools for tensor in pool.own_tensors]

    @property
    def page_bytes(self) -> int:
        """The size of a page's tokens in all layers with attention."""
        return self.entry_bytes + (self.window.entry_bytes if self.window else 0)

    @property
    def size_bytes(self) -> int:
        return sum(pool.capacity * pool.entry_bytes for pool in self.pools)

    @property
    def used_pages(self) -> int:
        return self.used

    @property
    def max_pages(self) -> int:
        """The most pages that one sequence can have, if it has the budget to itself."""
        if len(self.pools) == 1:
            return self.limit
        counts = range(1, pages_for(self.model.config.max_positions) + 2)
        return bisect_right(counts, self.budget_bytes(), key=self.least_bytes)

    @property
    def fits_beside_training(self) -> bool:
        room = self._room_beside_training
        if room is None:
            self._measure_room()
            room = int(RESIDENT_SHARE * self._lasting_room)
        return self.size_bytes <= room

    def budget_bytes(self) -> int:
        return self._default_budget() if self.budget_gib is None else int(self.budget_gib * 2**30)

    def first_window_page(self, position: int) -> int:
        """The first page that the windowed layers keep for a token at this position."""
        return max(0, position // PAGE_SIZE - self.window_pages)

    def needs(self, pages: int) -> dict[Pool, int]:
        """The entries with which a sequence of so many pages can run alone."""
        needs: dict[Pool, int] = {self: pages}
        if self.window:
            # A read holds the windows at its start and its end, and passes two more from chunk to chunk.
            needs[self.window] = min(pages, 4 * self.window_pages + 3)
        if self.states:
            needs[self.states] = 1
        return needs

    def least_bytes(self, pages: int) -> int:
        """The smallest budget for a sequence of so many pages."""
        return _bytes_of(self.needs(pages)) + self._zero_state_bytes

    def divide_budget(self, *targets: dict[Pool, int]) -> dict[Pool, int]:
        """Each pool's quota. The targets are met in turn, and the first that does not fit is met in proportion."""
        spare = max(0, self.budget_bytes() - self._zero_state_bytes)
        quotas = dict.fromkeys(self.pools, 0)
        for target in targets:
            lacking = {pool: max(0, target[pool] - quotas[pool]) for pool in quotas}
            if _bytes_of(lacking) > spare:
                break
            spare -= _bytes_of(lacking)
            quotas = {pool: quotas[pool] + lacking[pool] for pool in quotas}
        else:
            # What is left over keeps finished sequences.
            lacking = quotas
        total = max(_bytes_of(lacking), 1)
        return {pool: quotas[pool] + spare * lacking[pool] // total for pool in quotas if pool.entry_bytes}

    def set_quotas(self, quotas: dict[Pool, int]) -> None:
        """The cache must be empty."""
        for pool, quota in quotas.items():
            pool.quota = quota
            if pool.capacity > quota:
                pool.drop_tensors()

    def with_window(
        self,
        batch: TokenBatch,
        visibility: AttentionPlan | PageTables,
        slots: Tensor,
        earlier_slots: Tensor | None = None,
    ) -> TokenBatch:
        """The batch, with the view of it that the windowed layers have."""
        assert self.window
        view = replace(batch, visibility=visibility, slots=slots, earlier_slots=earlier_slots)
        return replace(batch, views=dict.fromkeys(self.window.entries, view))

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
            room = int(SHARED_LIMIT * usable) - (peak - self.size_bytes)
        self._room_beside_training = min(layout.replica.gather_objects(room))

    def recorder(self, slots: Tensor) -> Routing | None:
        """Writes the routes of a pass whose rows have these slots."""
        return self.routes.recorder(slots) if self.routes else None

    @property
    def _zero_state_bytes(self) -> int:
        """Unlike a scratch page, the slot of zeros is large enough to count."""
        return self.states.entry_bytes if self.states else 0

    def _grow(self, capacity: int) -> None:
        super()._grow(capacity)
        if self.routes:
            self.routes.grow(capacity + 1)

    def _default_budget(self) -> int:
        self._measure_room()
        assert self._room is not None
        return self._room

    def _measure_room(self) -> None:
        """Measures while there is no cache. All ranks of the replica get the same numbers."""
        if self._room is not None:
            return
        layout = self.model.layout
        own = [CPU_BUDGET_BYTES, CPU_BUDGET_BYTES]
        if layout.device.type == "cuda":
            free = free_gpu_bytes(layout.device)
            own = [int(GPU_BUDGET_SHARE * size) for size in (free, free - self.lent_bytes)]
        self._room, self._lasting_room = map(min, zip(*layout.replica.gather_objects(own), strict=True))


def _bytes_of(counts: dict[Pool, int]) -> int:
    return sum(pool.entry_bytes * count for pool, count in counts.items())
