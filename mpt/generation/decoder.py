"""Runs bursts of decode steps around the pipeline, with no visit to the host inside a burst."""

import functools
from collections.abc import Callable
from itertools import chain, pairwise

import numpy as np
import torch

from mpt.generation.cache import KVCache, pages_for
from mpt.generation.cache_places import CachePlaces
from mpt.generation.cuda_graphs import CudaGraphs
from mpt.generation.decode_step import DRAW_FIELDS, DecodeStep, StepShape
from mpt.generation.downloads import start_download
from mpt.generation.scheduler import Generation
from mpt.models.gpt import GPTModel
from mpt.parallel.pipeline import run_ring
from mpt_kernels.operands import ceil_div, power_of_two

Capture = Callable[[Callable[[], None]], Callable[[], None]]
"""Records a function's device work without running it, and returns a function that replays it."""
BUCKET_STRIDE = 32
# Each width of the page tables has graphs of its own. Beyond this many shapes per lane, the decoder starts afresh.
MAX_SHAPES = 256
# Graphs outlast the cache if they hold at most this share of the GPU. The planner leaves a tenth for such things.
KEPT_GRAPHS_SHARE = 0.02


def bucket_rows(rows: int) -> int:
    return power_of_two(rows) if rows <= BUCKET_STRIDE else ceil_div(rows, BUCKET_STRIDE) * BUCKET_STRIDE


class Decoder:
    """The batch is cut into a lane for each stage, so that all stages work at once.

    With `new_capture`, shapes are rounded up to buckets, and each lane, stage and bucket is captured on first use.
    The graphs find the cache through a table, so they stay valid when it grows or is freed.

    The replicas of an EP group use the same shapes, and drop their graphs together. NCCL needs all ranks of a
    collective to capture it in the same call, and to replay that same capture.
    """

    def __init__(self, model: GPTModel, cache: KVCache, new_capture: Callable[[], Capture] | None) -> None:
        self.model, self.cache, self.new_capture = model, cache, new_capture
        self._weights: list[torch.Tensor] = []
        self._draws_ahead: torch.Tensor | None = None
        self.places = CachePlaces(cache) if new_capture else None
        self.reset()

    def reset(self) -> None:
        self.steps: dict[tuple[int, StepShape], DecodeStep] = {}
        self._replays: dict[tuple[DecodeStep, int], Callable[[], None]] = {}
        self._capture = self.new_capture() if self.new_capture else None
        self._addresses: list[int] = []
        self._widths = (1, 1)

    def forget_widths(self) -> None:
        """The widths decide how attention is split, and so how it rounds. A resumed run must use the same ones."""
        self._widths = (1, 1)

    def rest(self) -> None:
        """Keeps the graphs while the cache is freed, unless they take much memory. Every rank of the replica calls."""
        if isinstance(graphs := self._capture, CudaGraphs):
            held_bytes = graphs.pool_bytes + sum(step.buffer_bytes for step in self.steps.values())
            is_large = held_bytes > KEPT_GRAPHS_SHARE * torch.cuda.mem_get_info(graphs.device)[1]
            if any(self.model.layout.replica.gather_objects(is_large)):
                self.reset()

    def decode(
        self, rows: list[Generation], steps: int, meanwhile: Callable[[], None] | None = None, steps_ahead: int = 0
    ) -> np.ndarray:
        """`[steps, 3, columns]`: tokens, log-probs and entropies, on every rank.

        A sequence's column is followed by its draft's. The host calls `meanwhile` as soon as these steps are queued.

        The device then goes on for `steps_ahead` more steps, for which the host does not wait. Their results come
        before the next call's own, and mean nothing in the columns of that call's newcomers.
        """
        pp = self.model.layout.pp
        if self.places:
            self._prepare_graphs(rows)
            self.places.update()
        shares = [rows[a:b] for a, b in pairwise(len(rows) * lane // pp.size for lane in range(pp.size + 1))]
        if any(row.draft for row in rows):
            # Lanes follow each other through the stages, which would only make a single step take longer.
            shares = [[] for _ in shares[1:]] + [rows]
        lanes = [self._load(index, share) for index, share in enumerate(shares)]
        self.run_burst(lanes, steps)
        stop = steps + max((row.steps_ahead for row in rows), default=0)
        counts = list(map(_row_count, shares))

        def history(start: int, stop: int) -> torch.Tensor:
            if not pp.is_last:
                return torch.empty(stop - start, DRAW_FIELDS, sum(counts), dtype=torch.float64)
            kept = [lane.history[start:stop, :, :count] for lane, count in zip(lanes, counts, strict=True) if lane]
            return torch.cat(kept, dim=2)

        wait_for_history = start_download(history(0, stop))
        if meanwhile:
            meanwhile()
        if steps_ahead:
            self.run_burst(lanes, steps_ahead)
            self._draws_ahead = history(stop, stop + steps_ahead)
            if isinstance(self._capture, CudaGraphs):
                self._capture.guard_pool()
        return pp.broadcast_(wait_for_history(), pp.size - 1).numpy()

    def run_burst(self, lanes: list[DecodeStep | None], steps: int) -> None:
        """In each turn a stage steps one lane and passes it on: activations, or tokens back to the first stage."""
        layout = self.model.layout
        turns = [(lane, virtual_stage) for virtual_stage in range(layout.virtual_stages) for lane in lanes] * steps

        def inbox(turn: int) -> torch.Tensor | None:
            lane, virtual_stage = turns[turn]
            if not lane or layout.pp.size == 1:
                return None
            if not layout.starts_model(virtual_stage):
                return lane.message
            return lane.tokens if turn >= len(lanes) else None

        def work(turn: int, _: torch.Tensor | None) -> torch.Tensor | None:
            lane, virtual_stage = turns[turn]
            if lane:
                self._run(lane, virtual_stage)
            if not lane or layout.pp.size == 1:
                return None
            if not layout.ends_model(virtual_stage):
                return lane.message
            return lane.tokens if turn < len(turns) - len(lanes) else None

        run_ring(layout.pp, len(turns), inbox, work)

    def _run(self, step: DecodeStep, virtual_stage: int) -> None:
        if replay := self._replays.get((step, virtual_stage)):
            replay()
        else:
            # The first, real run also compiles the kernels and opens NCCL's connections, which a capture cannot do.
            step.run(virtual_stage)
            if self._capture:
                self._replays[step, virtual_stage] = self._capture(functools.partial(step.run, virtual_stage))
        if step.routes and virtual_stage == self.model.layout.virtual_stages - 1:
            step.routes.store()

    def _load(self, lane: int, rows: list[Generation]) -> DecodeStep | None:
        """None if no replica of the EP group has a row in this lane."""
        # The samples of a prompt share one config.
        samplings = {id(row.sampling): row.sampling for row in rows}.values()
        own_filters = (
            any(each.top_k > 0 for each in samplings),
            any(each.top_p < 1 for each in samplings),
            any(each.min_p > 0 for each in samplings),
            any(each.has_penalties for each in samplings),
        )
        longest_draft = max((len(row.draft) for row in rows), default=0)
        count, longest_draft, *used = self.model.ep.largest([_row_count(rows), longest_draft, *own_filters])
        if not count:
            return None
        filters = map(bool, used)
        rounds = 1 + longest_draft if self.cache.states else 1
        if self._capture:
            prompt_width, own_width = self._widths
            if longest_draft:
                # The rows of a draft can share all of their sequence's pages.
                prompt_width += own_width
            key = lane, StepShape(bucket_rows(count), prompt_width, own_width, power_of_two(rounds), *filters)
            if key not in self.steps:
                self.steps[key] = DecodeStep(self.model, self.cache, key[1], self.places)
            step = self.steps[key]
        else:
            prompt_width = max((row.shared_pages for row in rows), default=0) or 1
            own_width = max((len(row.tree_pages) + len(row.pages) - row.shared_pages for row in rows), default=1)
            step = DecodeStep(self.model, self.cache, StepShape(count, prompt_width, own_width, rounds, *filters))
        step.load(rows, self._draws_ahead if any(row.steps_ahead for row in rows) else None)
        return step

    def find_weights(self) -> None:
        """Call this if a parameter may have been replaced. Walking the model takes too long for every burst."""
        self._weights = list(self.model.parameters()) if self._capture else []

    def _prepare_graphs(self, rows: list[Generation]) -> None:
        """Widens the page tables for these rows, and drops the graphs if a weight or a rotary table has moved."""
        held = chain(self._weights, self.model.rotary_tables)
        addresses = [tensor.data_ptr() for tensor in held if tensor is not None]
        prompt_width = max((row.tile_pages for row in rows), default=1)
        own_width = max((pages_for(row.most_cached) - row.tile_pages for row in rows), default=1)
        widths = max(self._widths[0], power_of_two(prompt_width)), max(self._widths[1], power_of_two(own_width))
        is_stale = addresses != self._addresses or len(self.steps) > MAX_SHAPES * self.model.layout.pp.size
        is_any_stale, prompt_width, own_width = self.model.ep.largest([is_stale, *widths])
        if is_any_stale:
            self.reset()
            self._addresses = addresses
        self._widths = prompt_width, own_width


def _row_count(rows: list[Generation]) -> int:
    return len(rows) + sum(len(row.draft) for row in rows)
