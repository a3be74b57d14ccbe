"""One decode step of one pipeline stage, on buffers that never move, so that a CUDA graph can replay it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mpt.generation.cache import PAGE_SIZE, SCRATCH_PAGE, KVCache
from mpt.generation.cache_places import CachePlaces
from mpt.generation.joint_buffers import HostArrays, JointBuffers
from mpt.generation.scheduler import DEVICE_STOP_IDS, Generation
from mpt.models.batch import TokenBatch
from mpt.models.gpt import GPTModel
from mpt_kernels.decode import PageTables, group_tiles
from mpt_kernels.head import head_logits
from mpt_kernels.sampling import Penalties, sample

MAX_BURST = 16
DRAW_FIELDS = 3
NO_SLOT = -1
NO_TOKEN = -1


class StepShape(NamedTuple):
    rows: int
    prompt_pages: int
    own_pages: int
    state_rounds: int
    """The recurrent layers take a draft's tokens one after another, in this many rounds."""
    uses_top_k: bool
    uses_top_p: bool
    uses_min_p: bool
    uses_penalties: bool


class DecodeStep:
    """After `load`, a `run` of each virtual stage samples a token for every row and advances the rows on the device.

    Each token of a sequence's draft has a row after the sequence's own, as if that token had been drawn already. Keys
    and values are written before attention reads them, so those rows see each other in order.
    """

    def __init__(self, model: GPTModel, cache: KVCache, shape: StepShape, places: CachePlaces | None = None) -> None:
        """With `places`, `run` depends on no address of the cache, and `routes` must be stored after each step."""
        self.model = model
        self.cache = cache
        self.shape = shape
        self.places = places
        self.routes = cache.routes.stage(shape.rows) if places and cache.routes else None

        def buffer(dtype: torch.dtype, *size: int) -> torch.Tensor:
            return torch.zeros(size or shape.rows, dtype=dtype, device=model.layout.device)

        inputs: list[torch.Tensor] = []

        def loaded(dtype: torch.dtype, *size: int) -> torch.Tensor:
            inputs.append(torch.empty(size or shape.rows, dtype=dtype, device=model.layout.device))
            return inputs[-1]

        self.tokens = loaded(torch.int64)
        self.seeds = loaded(torch.int64)
        self.prompt_lens = loaded(torch.int32)
        self.own_lens = buffer(torch.int32)
        """The number of tokens in each row's own pages, which are those after its tile's shared prompt."""
        self.own_limits = loaded(torch.int32)
        self.own_counts = loaded(torch.int32)
        """Like `own_lens`, but it runs on past the limits."""
        self.tile_rows = loaded(torch.int32)
        self.top_k = loaded(torch.int32)
        self.temperature = loaded(torch.float32)
        self.top_p = loaded(torch.float32)
        self.min_p = loaded(torch.float32)
        self.prompt_pages = loaded(torch.int32, shape.rows, shape.prompt_pages)
        self.own_pages = loaded(torch.int32, shape.rows, shape.own_pages)
        if cache.window:
            self.window_prompt_pages = loaded(torch.int32, shape.rows, shape.prompt_pages)
            self.window_own_pages = loaded(torch.int32, shape.rows, shape.own_pages)
        hidden_values = shape.rows * model.config.hidden_size
        self.message = buffer(model.dtype, hidden_values + (shape.rows if cache.states else 0))
        """What a pipeline stage sends to the next."""
        self.hidden = self.message[:hidden_values].view(shape.rows, -1)
        if cache.states:
            self.state_slots = loaded(torch.int32, shape.state_rounds, shape.rows)
            self.state_sources = loaded(torch.int32)
            self.stop_ids = loaded(torch.int64, shape.rows, DEVICE_STOP_IDS)
            self.has_sampled = loaded(torch.bool, 1)
            self.has_stopped = loaded(torch.bool)
            self.sent_stops = self.message[hidden_values:]
            """`has_stopped`, for the stages after the first, which do not see the tokens."""
        self.is_ahead = loaded(torch.bool)
        self.columns_ahead = loaded(torch.int64)
        self.steps_done = loaded(torch.int64, 1)
        self.history = buffer(torch.float64, MAX_BURST, DRAW_FIELDS, shape.rows)
        """Each step's tokens, log-probs and entropies, on the last stage."""
        self.entropies = buffer(torch.float64)
        self.penalties: Penalties | None = None
        if shape.uses_penalties and model.layout.pp.is_last:
            self.penalties = Penalties(
                tokens=loaded(torch.int32, shape.rows, (shape.prompt_pages + shape.own_pages) * PAGE_SIZE),
                output_starts=loaded(torch.int32),
                presence=loaded(torch.float32),
                frequency=loaded(torch.float32),
                repetition=loaded(torch.float32),
            )
        self._inputs = JointBuffers(inputs)

    @property
    def buffer_bytes(self) -> int:
        return self._inputs.nbytes + self.message.nbytes + self.history.nbytes

    def load(self, sequences: list[Generation], draws_ahead: torch.Tensor | None = None) -> None:
        """Whatever this does not write starts as zero. `draws_ahead` is the history of the sequences' `steps_ahead`."""
        rows = _Rows.of(sequences)
        steps_ahead = rows.spread([each.steps_ahead for each in sequences])
        shared_pages = [each.shared_pages for each in sequences]
        prompt_lens = rows.spread(shared_pages) * PAGE_SIZE
        known = rows.spread([each.length - 1 for each in sequences]) - prompt_lens
        tiles = np.full(self.shape.rows, SCRATCH_PAGE)
        _fill(tiles, rows.spread([each.tile for each in sequences]), SCRATCH_PAGE)
        with self._inputs.filling() as host:
            _fill(host[self.tokens], [token for each in sequences for token in (each.last_token, *each.draft)], 0)
            _fill(host[self.prompt_lens], prompt_lens, 0)
            _fill(host[self.own_counts], known + rows.places + steps_ahead, 0)
            _fill(host[self.own_limits], known + rows.spread([each.tokens_left for each in sequences]), 1)
            host[self.tile_rows][:] = group_tiles(tiles, self.cache.rows_per_tile)
            self._load_sampling(host, rows)
            self._load_pages(host, rows, shared_pages)
            if self.cache.states:
                self._load_states(host, rows)
            if self.penalties:
                _load_penalties(host, self.penalties, rows)
            if draws_ahead is not None:
                _fill(host[self.is_ahead], steps_ahead > 0, False)
                _fill(host[self.columns_ahead], [each.column_ahead if each.steps_ahead else 0 for each in sequences], 0)
                host[self.steps_done][:] = len(draws_ahead)
        if draws_ahead is not None:
            self._continue_from(draws_ahead)

    def run(self, virtual_stage: int = 0) -> None:
        model = self.model
        if virtual_stage == 0:
            torch.minimum(self.own_counts.add_(1), self.own_limits, out=self.own_lens)
        written = self.own_lens - 1
        positions = self.prompt_lens + written
        # A row that has used up its budget leaves the cache alone; what it samples from then on is discarded.
        is_spent = self.own_counts > self.own_limits
        tables, slots = self._view(self.prompt_pages, self.own_pages, written, is_spent)
        batch = TokenBatch(
            self.tokens,
            positions,
            tables,
            is_decoding=True,
            cache=(self.places or self.cache).layers,
            slots=slots,
            routing=(self.routes or self.cache).recorder(slots),
            state_slots=self._live_slots(virtual_stage, is_spent) if self.cache.states else None,
            state_sources=self.state_sources if self.shape.state_rounds > 1 else None,
        )
        if self.cache.window:
            view = self._view(self.window_prompt_pages, self.window_own_pages, written, is_spent)
            batch = self.cache.with_window(batch, *view)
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
            entropy_out=self.entropies,
            vocab_size=model.config.vocab_size,
            group=model.layout.tp.group,
            backend=model.kernels,
        )
        self.tokens.copy_(tokens)
        draws = torch.stack((tokens.double(), logprobs.double(), self.entropies))
        self.history.index_copy_(0, self.steps_done, draws[None])
        self.steps_done.add_(1)

    def _continue_from(self, draws_ahead: torch.Tensor) -> None:
        """The host has not seen these tokens, so the device hands them to their new rows. They open the history."""
        draws = draws_ahead.index_select(2, self.columns_ahead)
        self.history[: len(draws)] = draws
        tokens = draws[:, 0].long()
        torch.where(self.is_ahead, tokens[-1], self.tokens, out=self.tokens)
        if self.cache.states:
            self.has_stopped |= (tokens[:, :, None] == self.stop_ids).any(2).any(0) & self.is_ahead

    def _view(
        self, prompt_pages: torch.Tensor, own_pages: torch.Tensor, written: torch.Tensor, is_spent: torch.Tensor
    ) -> tuple[PageTables, torch.Tensor]:
        """The tables of one pool of pages, and the slot in it that each row writes."""
        pages = own_pages.gather(1, (written // PAGE_SIZE).long()[:, None]).squeeze(1)
        pages.masked_fill_(is_spent, SCRATCH_PAGE)
        tables = PageTables(
            prompt_pages, self.prompt_lens, own_pages, self.own_lens, self.tile_rows, self.cache.rows_per_tile
        )
        return tables, pages.long() * PAGE_SIZE + written % PAGE_SIZE

    def _load_sampling(self, host: HostArrays, rows: "_Rows") -> None:
        samplings = [each.sampling for each in rows.sequences]
        _fill(host[self.seeds], rows.spread([each.seed for each in rows.sequences]), 0)
        _fill(host[self.temperature], rows.spread([each.temperature for each in samplings]), 1)
        if self.shape.uses_top_k:
            vocab_size = self.model.config.vocab_size
            _fill(host[self.top_k], rows.spread([min(max(each.top_k, 0), vocab_size) for each in samplings]), 0)
        if self.shape.uses_top_p:
            _fill(host[self.top_p], rows.spread([each.top_p for each in samplings]), 1)
        if self.shape.uses_min_p:
            _fill(host[self.min_p], rows.spread([each.min_p for each in samplings]), 0)

    def _load_pages(self, host: HostArrays, rows: "_Rows", shared_pages: list[int]) -> None:
        prompt_table, own_table = host[self.prompt_pages], host[self.own_pages]
        prompt_table[:] = SCRATCH_PAGE
        own_table[:] = SCRATCH_PAGE
        # A memoryview copies a short run several times faster than numpy does.
        prompt_cells, own_cells = prompt_table.ravel().data, own_table.ravel().data
        prompt_width, own_width = self.shape.prompt_pages, self.shape.own_pages
        for row, owner in enumerate(rows.owners):
            pages, shared = rows.sequences[owner].page_numbers(), shared_pages[owner]
            own = len(pages) - shared
            assert shared <= prompt_width and own <= own_width
            prompt_cells[row * prompt_width : row * prompt_width + shared] = pages[:shared]
            own_cells[row * own_width : row * own_width + own] = pages[shared:]
        if window := self.cache.window:
            host[self.window_prompt_pages][:] = window.places(prompt_table)
            host[self.window_own_pages][:] = window.places(own_table)

    def _load_states(self, host: HostArrays, rows: "_Rows") -> None:
        slots = np.array([slot for each in rows.sequences for slot in (each.slot, *each.draft_slots)], np.int64)
        by_round = host[self.state_slots]
        by_round[:] = NO_SLOT
        by_round[rows.places, np.arange(len(slots))] = slots
        # A drafted token starts from the state of the row before it.
        _fill(host[self.state_sources], np.where(rows.places > 0, np.roll(slots, 1), slots), NO_SLOT)
        stop_ids = host[self.stop_ids]
        stop_ids[:] = NO_TOKEN
        for index, owner in enumerate(rows.owners):
            own = rows.sequences[owner].device_stop_ids
            stop_ids[index, : len(own)] = own

    def _live_slots(self, virtual_stage: int, is_spent: torch.Tensor) -> torch.Tensor:
        """A row that has ended sits out the rest of the burst, so that its next turn can continue from its state."""
        if self.model.layout.starts_model(virtual_stage):
            # The first token of a burst may be a prompt's, which stops nothing.
            self.has_stopped |= (self.tokens[:, None] == self.stop_ids).any(1) & self.has_sampled
            self.has_sampled.fill_(True)
            self.sent_stops.copy_(self.has_stopped)
        return self.state_slots.masked_fill(is_spent | (self.sent_stops != 0), NO_SLOT)


class _Rows(NamedTuple):
    """A step's rows: one for each sequence, and one more for each token of its draft."""

    sequences: list[Generation]
    owners: list[int]
    """The index of each row's sequence."""
    places: np.ndarray
    """How many drafted tokens each row has taken in."""

    @staticmethod
    def of(sequences: list[Generation]) -> "_Rows":
        counts = np.array([1 + len(each.draft) for each in sequences], np.int64)
        owners = np.arange(len(sequences)).repeat(counts)
        return _Rows(sequences, owners.tolist(), np.arange(len(owners)) - (counts.cumsum() - counts)[owners])

    def spread(self, values: Sequence[float]) -> np.ndarray:
        """From a value for each sequence to one for each row."""
        array = np.array(values)
        return array if len(self.owners) == len(values) else array[self.owners]


def _load_penalties(host: HostArrays, penalties: Penalties, rows: _Rows) -> None:
    sequences = rows.sequences
    tokens = host[penalties.tokens]
    for index, (owner, place) in enumerate(zip(rows.owners, rows.places.tolist(), strict=True)):
        sequence = sequences[owner]
        if sequence.sampling.has_penalties:
            tokens[index, : sequence.length] = sequence.all_ids
            tokens[index, sequence.length : sequence.length + place] = sequence.draft[:place]
    _fill(host[penalties.output_starts], rows.spread([len(each.prompt_ids) - each.generated for each in sequences]), 0)
    _fill(host[penalties.presence], rows.spread([each.sampling.presence_penalty for each in sequences]), 0)
    _fill(host[penalties.frequency], rows.spread([each.sampling.frequency_penalty for each in sequences]), 0)
    _fill(host[penalties.repetition], rows.spread([each.sampling.repetition_penalty for each in sequences]), 1)


def _fill(column: np.ndarray, values: np.ndarray | list[int], blank: int) -> None:
    """The rows that only fill the batch get `blank`."""
    column[: len(values)] = values
    column[len(values) :] = blank
