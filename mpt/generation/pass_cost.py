"""The estimated time of a decode pass, from the model's shape alone. No clock is read, so all ranks agree."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mpt.generation.cache import PAGE_SIZE, KVCache
from mpt.generation.scheduler import LEAST_DRAFT_TILE_PAGES, Generation


class Speeds(NamedTuple):
    """Only the ratios between these matter, and they differ far less from device to device than the speeds do."""

    bytes_per_second: float
    cache_bytes_per_second: float
    """The speed at which attention reads keys and values."""
    flops_per_second: float
    layer_seconds: float
    """What a layer takes beyond its reads and its arithmetic: the launches of its kernels."""
    round_seconds: float
    """What each further token of the longest draft adds to a recurrent layer's launches."""
    logit_seconds: float
    """The sampler's time per row and token of the vocabulary."""
    visit_seconds: float
    """The host's work between two bursts."""
    lone_row_saving: float = 0
    """The share of the weights' reading time that a pass of one row saves, by matrix-vector products."""


# The first four follow the decode steps that were measured on an H100. The visit is a cautious guess.
GPU = Speeds(3e12, 3e12, 4e14, 40e-6, 10e-6, 3e-12, 1e-3)
# These follow SmolLM2-135M's decode steps on two cores.
CPU_16_BITS = Speeds(6e10, 7e9, 7e11, 270e-6, 250e-6, 2e-9, 0)
CPU_FP32 = Speeds(6e9, 6e9, 8e10, 500e-6, 400e-6, 4e-9, 0, lone_row_saving=0.5)


class PassTimes(NamedTuple):
    """In seconds, for one batch."""

    plain: float
    """A step inside a burst."""
    verifying: float
    """A pass that could verify drafts, before it gets any."""
    per_draft_token: float
    per_draft_position: float
    """The cost of each token of the longest draft."""


class PassEstimator:
    def __init__(self, cache: KVCache) -> None:
        model = cache.model
        config, layout = model.config, model.layout
        speeds = CPU_FP32 if model.dtype == torch.float32 else CPU_16_BITS
        if layout.device.type == "cuda":
            speeds = GPU
        self._speeds = speeds
        self._stages = layout.pp.size
        bandwidth = speeds.bytes_per_second
        flops = config.flops_per_token + config.head_flops
        seconds_per_flop = 1 / (speeds.flops_per_second * layout.tp.size)
        # A token spends two FLOPs on each weight that it uses.
        read_seconds_per_flop = torch.finfo(model.dtype).bits / 16 / (bandwidth * layout.tp.size)

        mixtures = config.moe_specs.values()
        self._mixture = next(iter(mixtures), None)
        expert_flops = sum(moe.top_k * moe.expert_flops for moe in mixtures)
        self._all_experts_read = sum(moe.experts * moe.expert_flops for moe in mixtures) * read_seconds_per_flop
        self._dense_read = (flops - expert_flops) * read_seconds_per_flop
        self._fixed = config.num_layers * speeds.layer_seconds + self._dense_read

        # The cache gives the sizes on one pipeline stage.
        state_bytes = self._stages * cache.states.entry_bytes if cache.states else 0
        self._row = flops * seconds_per_flop + 2 * state_bytes / bandwidth + config.vocab_size * speeds.logit_seconds
        self._pair = config.flops_per_pair * seconds_per_flop
        self._page_read = self._stages * cache.entry_bytes / speeds.cache_bytes_per_second
        self._round = cache.recurrent_layers * speeds.round_seconds
        self.per_prefill_token = config.flops_per_token * seconds_per_flop / self._stages

    def least(self, burst: int) -> float:
        """The seconds of a step inside a burst with one short sequence."""
        return self._fixed + self._expert_read(1) + self._row / self._stages + self._speeds.visit_seconds / burst

    def of(self, rows: Sequence[Generation], burst: int) -> PassTimes:
        count = len(rows)
        tokens = sum(row.length for row in rows)
        tile_pages = sum(row.tile_pages for row in rows)
        own_pages = tokens / PAGE_SIZE - tile_pages
        row_seconds = self._row + self._pair * tokens / count
        fixed = self._fixed + self._expert_read(count)
        # A further row also reads those of its experts that no other row has chosen.
        further_experts = self._expert_read(count + 1) - self._expert_read(count)
        batch = count * row_seconds + own_pages * self._page_read
        visit = self._speeds.visit_seconds
        # A draft's rows read the sequence's own pages once more. If those are many, they may read the prompt instead.
        has_draft_tiles = own_pages >= LEAST_DRAFT_TILE_PAGES * count
        reread = (min(tile_pages, own_pages) if has_draft_tiles else own_pages) / count * self._page_read
        saving = self._speeds.lone_row_saving * self._dense_read if count <= self._stages else 0
        return PassTimes(
            # In a burst the pipeline's stages work on parts of the batch at once.
            plain=fixed - saving + batch / self._stages + visit / burst,
            verifying=fixed + batch + visit,
            per_draft_token=row_seconds + further_experts + reread,
            per_draft_position=self._round,
        )

    def _expert_read(self, rows: int) -> float:
        return self._all_experts_read * self._mixture.chosen_share(rows) if self._mixture else 0.0
