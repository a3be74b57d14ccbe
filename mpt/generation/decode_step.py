"""One decode step of one pipeline stage, on buffers that never move, so that a CUDA graph can replay it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mpt.generation.cache import PAGE_SIZE, SCRATCH_PAGE, KVCache, page_table
from mpt.generation.scheduler import Generation
from mpt.models.batch import TokenBatch
from mpt.models.gpt import GPTModel
from mpt_kernels.decode import PageTables, group_tiles
from mpt_kernels.head import head_logits
from mpt_kernels.sampling import Penalties, sample

MAX_BURST = 16


class StepShape(NamedTuple):
    rows: int
    prompt_pages: int
    own_pages: int
    uses_top_k: bool
    uses_top_p: bool
    uses_min_p: bool
    uses_penalties: bool


class DecodeStep:
    """After `load`, a `run` of each virtual stage samples a token for every row and advances the rows on the device."""

    def __init__(self, model: GPTModel, cache: KVCache, shape: StepShape) -> None:
        self.model = model
        self.cache = cache
        self.shape = shape

        def buffer(dtype: torch.dtype, *size: int) -> torch.Tensor:
            return torch.zeros(size or shape.rows, dtype=dtype, device=model.layout.device)

        self.tokens = buffer(torch.int64)
        self.seeds = buffer(torch.int64)
        self.prompt_lens = buffer(torch.int32)
        self.own_lens = buffer(torch.int32)
        """The number of tokens in each row's own pages, which are those after its tile's shared prompt."""
        self.own_limits = buffer(torch.int32)
        self.own_counts = buffer(torch.int32)
        """Like `own_lens`, but it runs on past the limits."""
        self.tile_rows = buffer(torch.int32)
        self.top_k = buffer(torch.int32)
        self.temperature = buffer(torch.float32)
        self.top_p = buffer(torch.float32)
        self.min_p = buffer(torch.float32)
        self.prompt_pages = buffer(torch.int32, shape.rows, shape.prompt_pages)
        self.own_pages = buffer(torch.int32, shape.rows, shape.own_pages)
        self.hidden = buffer(model.dtype, shape.rows, model.config.hidden_size)
        self.steps_done = buffer(torch.int64, 1)
        self.history = buffer(torch.float64, MAX_BURST, 2, shape.rows)
        """Each step's tokens and log-probs, on the last stage."""
        self.penalties: Penalties | None = None
        if shape.uses_penalties and model.layout.pp.is_last:
            self.penalties = Penalties(
                tokens=buffer(torch.int32, shape.rows, (shape.prompt_pages + shape.own_pages) * PAGE_SIZE),
                output_starts=buffer(torch.int32),
                presence=buffer(torch.float32),
                frequency=buffer(torch.float32),
                repetition=buffer(torch.float32),
            )

    def load(self, rows: list[Generation]) -> None:
        filler = self.shape.rows - len(rows)
        vocab_size = self.model.config.vocab_size
        tiles = np.array([row.tile for row in rows] + [SCRATCH_PAGE] * filler)
        prompt_lens = [row.tile_pages * PAGE_SIZE for row in rows]
        own_counts = [row.length - 1 - shared for row, shared in zip(rows, prompt_lens, strict=True)]
        for buffer, values, blank in (
            (self.tokens, [row.last_token for row in rows], 0),
            (self.seeds, [row.seed for row in rows], 0),
            (self.prompt_lens, prompt_lens, 0),
            (self.own_counts, own_counts, 0),
            (self.own_limits, [count + row.tokens_left for row, count in zip(rows, own_counts, strict=True)], 1),
            (self.temperature, [row.sampling.temperature for row in rows], 1),
            (self.top_k, [min(max(row.sampling.top_k, 0), vocab_size) for row in rows], 0),
            (self.top_p, [row.sampling.top_p for row in rows], 1),
        ):
            _write_rows(buffer, values, blank)
        _write(self.tile_rows, group_tiles(tiles, self.cache.rows_per_tile))
        prompt_pages = [row.tree_pages[: row.tile_pages] for row in rows]
        own_pages = [row.tree_pages[row.tile_pages :] + row.pages for row in rows]
        _write(self.prompt_pages, page_table(prompt_pages, self.prompt_pages.shape))
        _write(self.own_pages, page_table(own_pages, self.own_pages.shape))
        if self.shape.uses_min_p:
            _write_rows(self.min_p, [row.sampling.min_p for row in rows], 0)
        if self.penalties:
            _load_penalties(self.penalties, rows)
        self.steps_done.zero_()

    def run(self, virtual_stage: int = 0) -> None:
        model = self.model
        if virtual_stage == 0:
            torch.minimum(self.own_counts.add_(1), self.own_limits, out=self.own_lens)
        written = self.own_lens - 1
        pages = self.own_pages.gather(1, (written // PAGE_SIZE).long()[:, None]).squeeze(1)
        # A row that has used up its budget leaves its pages alone; what it samples from then on is discarded.
        pages.masked_fill_(self.own_counts > self.own_limits, SCRATCH_PAGE)
        tables = PageTables(
            self.prompt_pages, self.prompt_lens, self.own_pages, self.own_lens, self.tile_rows, self.cache.rows_per_tile
        )
        positions = self.prompt_lens + written
        slots = pages.long() * PAGE_SIZE + written % PAGE_SIZE
        recorder = self.cache.recorder(slots)
        batch = TokenBatch(
            self.tokens, positions, tables, is_decoding=True, cache=self.cache.layers, slots=slots, routing=recorder
        )
        hidden = model.run_stage(
            batch, None if model.layout.starts_model(virtual_stage) else self.hidden, virtual_stage
        )
        if not model.layout.ends_model(virtual_stage):
            self.hidden.copy_(hidden)
            return
        if self.penalties:
            # The text grows on the device, so the tokens of this burst count too.
            self.penalties.tokens.scatter_(1, positions.long()[:, None], self.tokens.int()[:, None])
        tokens, logprobs = sample(
            head_logits(hidden, model.head_weight),
            self.seeds,
            positions,
            self.temperature,
            self.top_k if self.shape.uses_top_k else None,
            self.top_p if self.shape.uses_top_p else None,
            min_p=self.min_p if self.shape.uses_min_p else None,
            penalties=self.penalties,
            vocab_size=model.config.vocab_size,
            group=model.layout.tp.group,
            backend=model.kernels,
        )
        self.tokens.copy_(tokens)
        self.history.index_copy_(0, self.steps_done, torch.stack((tokens.double(), logprobs.double()))[None])
        self.steps_done.add_(1)


def _load_penalties(penalties: Penalties, rows: list[Generation]) -> None:
    tokens = np.zeros(penalties.tokens.shape, np.int32)
    for index, row in enumerate(rows):
        if row.sampling.has_penalties:
            tokens[index, : row.length] = row.all_ids
    _write(penalties.tokens, tokens)
    _write_rows(penalties.output_starts, [len(row.prompt_ids) - row.generated for row in rows], 0)
    _write_rows(penalties.presence, [row.sampling.presence_penalty for row in rows], 0)
    _write_rows(penalties.frequency, [row.sampling.frequency_penalty for row in rows], 0)
    _write_rows(penalties.repetition, [row.sampling.repetition_penalty for row in rows], 1)


def _write_rows(buffer: torch.Tensor, values: Sequence[float], blank: float) -> None:
    """The rows that only fill the batch get `blank`."""
    _write(buffer, np.array([*values, *[blank] * (len(buffer) - len(values))]))


def _write(buffer: torch.Tensor, values: np.ndarray) -> None:
    buffer.copy_(torch.from_numpy(values).to(buffer.dtype), non_blocking=True)
