"""Continuous batching on the training shards. A replica's ranks make the same calls and get the same results.

With EP, each replica steps through its own samples, and then calls `serve_peers`.
"""

import contextlib
import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, takewhile
from typing import NamedTuple

import numpy as np
import torch

from mpt import heartbeat
from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.generation.cache import PAGE_SIZE, KVCache
from mpt.generation.cuda_graphs import CudaGraphs
from mpt.generation.decode_step import MAX_BURST
from mpt.generation.decoder import Decoder
from mpt.generation.lockstep import Lockstep
from mpt.generation.mixed_scheduler import MixedScheduler
from mpt.generation.prefix_tree import as_text
from mpt.generation.scheduler import Generation, Prefix, Reads, Scheduler
from mpt.generation.speculation import Speculator, accepted
from mpt.models.gpt import GPTModel
from mpt.parallel.layers import ParallelLinear
from mpt.seeds import derive_seed
from mpt_kernels.packed import can_pack, pack, reading

# Tokens before a stop string's first byte that can still change how it is decoded.
STOP_CONTEXT_TOKENS = 4
# On a CPU, decoding reads a second copy of the weights, if that pays for its making and is of a modest size.
PACKING_PAYS_AFTER = 12
MOST_PACKED_WEIGHTS = 1 << 30
# The device runs so many steps of the next burst while the host reads the last one and schedules.
STEPS_AHEAD = 2


class _RoutesUnderway(NamedTuple):
    counts: dict[Generation, int]
    """How many routes each sequence has in the copy. It keeps only those up to its last token."""
    wait: Callable[[], np.ndarray]


class Engine:
    """Call `weights_changed` after changing the weights, unless the engine is idle and outside `tracked_weights`."""

    def __init__(self, model: GPTModel, tokenizer: Tokenizer | None = None, config: EngineConfig | None = None) -> None:
        config = config or EngineConfig()
        self.model = model
        self.tokenizer = tokenizer
        self.config = config
        model.check_in_place()
        self.version = 0
        self.prefill_tokens = 0
        """A running total of the tokens that prefill has computed."""
        self.sampled_tokens = 0
        self.sequence_passes = 0
        """A running total of the decode passes that gave a sequence tokens. Drafts keep it below `sampled_tokens`."""
        self.decode_passes = 0
        """A running total, which includes the passes that only served the EP group."""
        on_gpu = model.layout.device.type == "cuda"
        # A burst spares host time and pipeline bubbles, but a row that ends early idles until the burst does.
        self.burst = MAX_BURST if on_gpu else 4 if model.layout.pp.size > 1 else 1
        self.cache = KVCache(model, config.cache_gib)
        scheduler = MixedScheduler if self.cache.window or self.cache.states else Scheduler
        self.scheduler: Scheduler = scheduler(self.cache, config.max_batch, config.prefix_cache)
        use_graphs = config.cuda_graphs and on_gpu and model.kernels == "triton"
        self.decoder = Decoder(model, self.cache, partial(CudaGraphs, model.layout.device) if use_graphs else None)
        # Without graphs the host is the slower side. With PP or EP, other ranks would have to run ahead too.
        self.steps_ahead = STEPS_AHEAD if use_graphs and model.layout.pp.size == model.ep.size == 1 else 0
        self.speculator = Speculator(self.cache, config)
        self.lockstep = Lockstep(model.ep)
        self.eos_ids = frozenset((*model.config.eos_ids, *(tokenizer.end_ids if tokenizer else ())))
        self._has_newcomers = True
        # So many samples at the end of the queue have arrived since the cache was last sized.
        self._unreserved = 0
        self._packed: dict[torch.Tensor, torch.Tensor] = {}
        self._steps_on_these_weights = 0
        self._tracks_weights = False
        self._routes_underway: _RoutesUnderway | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    @property
    def must_queue(self) -> bool:
        """Whether some samples would wait for the batch or the cache, if all ran to their limit. It walks the queue."""
        scheduler = self.scheduler
        if len(scheduler.running) + len(scheduler.waiting) > self.config.max_batch:
            return True
        needed_bytes = sum(pool.entry_bytes * count for pool, count in scheduler.demands().items())
        return needed_bytes > self.cache.budget_bytes()

    @property
    def cached_tokens(self) -> int:
        """The tokens in the cache that a new request could reuse."""
        return self.scheduler.tree.tokens

    @property
    def free_pages(self) -> int:
        """The pages of the cache's budget that no running sequence needs."""
        return self.cache.limit - self.cache.used_pages + self.scheduler.tree.unused_pages

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its continuation can have together."""
        return min(self.model.config.max_positions, (self.cache.max_pages - 1) * PAGE_SIZE)

    def check(self, prompt_ids: Sequence[int] | np.ndarray, new_tokens: int) -> None:
        config, length = self.model.config, len(prompt_ids)
        require(length, "A prompt has no tokens.")
        asked = f"A prompt of {length} tokens"
        asked += f" and max_new_tokens={new_tokens} exceed" if new_tokens else " exceeds"
        require(
            length + new_tokens <= config.max_positions,
            f"{asked} the model's {config.max_positions} positions.",
        )
        require(
            np.min(prompt_ids) >= 0 and np.max(prompt_ids) < config.vocab_size,
            f"Token ids must be in [0, {config.vocab_size}).",
        )
        require(
            length + new_tokens <= self.max_length,
            f"{asked} the {max(self.max_length, 0)} tokens "
            "that the KV cache's budget holds. Raise rollout.cache_gib, or lower max_new_tokens.",
        )

    def add(
        self,
        prompt_ids: Sequence[int] | np.ndarray,
        sampling: SamplingConfig,
        seed: int,
        first_index: int = 0,
        generated: int = 0,
        *,
        cache_salt: str | None = None,
    ) -> list[Generation]:
        """Queues a prompt's samples. Each one's tokens depend only on the weights, `seed` and its index.

        To continue a sample, indices count from `first_index`, and the prompt's last `generated` tokens are its
        earlier output. Requests share cached tokens only if they have the same `cache_salt`.
        """
        self.check(prompt_ids, sampling.max_new_tokens)
        require(0 <= generated <= len(prompt_ids), f"generated must be from 0 to the prompt's length, not {generated}.")
        require(self.tokenizer or not sampling.stop, "Stop strings need a tokenizer.")
        stop_ids = frozenset(sampling.stop_ids) | (frozenset() if sampling.ignore_eos else self.eos_ids)
        prompt = np.array(prompt_ids, np.int64)
        prefix = self._prefix_of(prompt[: max(0, len(prompt) - generated - 1)], cache_salt)
        group = [
            Generation(
                prompt,
                sampling,
                derive_seed(seed, first_index + index),
                stop_ids,
                prefix,
                generated=generated,
            )
            for index in range(sampling.n_samples_per_prompt)
        ]
        self.scheduler.waiting += group
        self._unreserved += len(group)
        self._has_newcomers = True
        return group

    def generate(
        self, prompts: Sequence[Sequence[int] | np.ndarray], sampling: SamplingConfig, seeds: Sequence[int]
    ) -> list[Generation]:
        """All samples, finished, with those of a prompt adjacent."""
        generations: list[Generation] = []
        try:
            for prompt, seed in zip(prompts, seeds, strict=True):
                generations += self.add(prompt, sampling, seed)
            self.finish()
        finally:
            self.cancel(generations)
        return generations

    def finish(self) -> None:
        """Steps until all samples have ended, also those of the other replicas in the EP group."""
        while not self.is_idle:
            self.step()
        self.serve_peers()

    def serve_peers(self) -> None:
        """Lends this replica's experts to the rest of its EP group, until all of them have called this."""
        # A parameter may have been replaced since this replica last had samples.
        self._has_newcomers = True
        self.lockstep.serve_peers(self._run_filler)
        # A rollout ends here, and its filler rows have taken the widths of the other replicas.
        self.decoder.forget_widths()

    @contextlib.contextmanager
    def tracked_weights(self, grow_to_keep: bool = True) -> Iterator[None]:
        """The caller promises to report any change of the weights, so the prefix cache outlives idle moments.

        With `grow_to_keep`, the cache grows up to its budget before it evicts a finished sequence. Every rank of the
        replica must enter and leave at the same point in its calls.
        """
        outer = self._tracks_weights, self.scheduler.grows_to_keep
        self._tracks_weights = True
        self.scheduler.grows_to_keep |= grow_to_keep
        try:
            yield
        finally:
            self._tracks_weights, self.scheduler.grows_to_keep = outer
            self._retire()

    @torch.no_grad()
    def step(self) -> list[Generation]:
        """Admits what fits, and decodes one burst or verifies drafts. Returns the samples that grew."""
        self._reserve_cache()
        try:
            unread = self.scheduler.schedule(max(self.burst, 1 + self.speculator.most_tokens))
            if not (rows := self.scheduler.batch()):
                if steps := self.lockstep.agree_on_steps(0):
                    self._run_filler(steps)
                return []
            self._take_draws(rows, *self._compute(unread, rows))
        except BaseException:
            # The prefix tree already lists the tokens that this step should have written, and states have moved on.
            self.weights_changed(self.version)
            raise
        self._collect_routes()
        self._retire()
        heartbeat.beat()
        return rows

    def cancel(self, generations: Sequence[Generation]) -> None:
        if unfinished := [generation for generation in generations if not generation.finish_reason]:
            for generation in unfinished:
                generation.finish_reason = "cancelled"
            self.scheduler.waiting = deque(each for each in self.scheduler.waiting if not each.finish_reason)
            self._retire()

    def sort_queue(self, priority: Callable[[Generation], float]) -> None:
        """The highest priority is admitted first. Preempted samples stay in front, while their tokens are cached."""
        waiting = self.scheduler.waiting
        preempted = list(takewhile(lambda generation: generation.tokens, waiting))
        others = sorted(islice(waiting, len(preempted), None), key=priority, reverse=True)
        self.scheduler.waiting = deque(preempted + others)
        if self._unreserved:
            self._unreserved = len(waiting)

    def weights_changed(self, version: int) -> None:
        """Empties the cache. Unfinished samples keep their tokens, and are read again with the new weights."""
        self.version = version
        self._packed = {}
        self._steps_on_these_weights = 0
        self.scheduler.empty_cache()
        self.speculator.reset()
        self.decoder.forget_widths()
        self._unreserved = len(self.scheduler.waiting)
        self._has_newcomers = True

    def free_cache(self) -> None:
        """Frees the cache, and keeps the graphs if they are small. Every rank of the replica calls this."""
        self._release_cache()
        self.decoder.rest()

    def free_memory(self) -> None:
        """Frees the cache and the graphs. The next step makes them again."""
        self._release_cache()
        self.decoder.reset()

    def _release_cache(self) -> None:
        self.weights_changed(self.version)
        self.cache.release()

    def _prefix_of(self, ids: np.ndarray, cache_salt: str | None) -> Prefix:
        text = as_text(ids)
        salt = hashlib.sha256(ascii(cache_salt).encode())
        if not self.config.prefix_cache:
            # Each prompt then has a tree of its own.
            salt.update(text)
        return Prefix(salt.digest(), text)

    def _compute(self, unread: Reads, rows: list[Generation]) -> tuple[np.ndarray, int]:
        """Prefills, then decodes one burst. Returns the decoder's history, and the steps that run on after it."""
        most_left = max(row.tokens_left - row.steps_ahead for row in rows)
        # Short turns never have many steps ahead of them, so the steps so far count too.
        if self._steps_on_these_weights + most_left >= PACKING_PAYS_AFTER and not self._packed:
            self._pack_weights()
        started = max(row.steps_ahead for row in rows)
        # A draft must follow a sequence's latest tokens, and the host has not seen those of started steps.
        drafts = None if started else self.speculator.choose(rows, self.burst)
        # The scheduler has given pages for one burst, which must hold the steps ahead at both of its ends.
        room = self.burst - started
        ahead = self._steps_to_run_ahead(rows) if most_left > room else 0
        steps = self.lockstep.agree_on_steps(1 if drafts else max(1, min(room - ahead, most_left)))
        # The host must see a draft's result before the next step, so it is dropped if an EP peer wants a burst.
        if drafts and steps == 1:
            self.speculator.attach(rows, drafts)
        self._steps_on_these_weights += min(steps, most_left)
        self.prefill_tokens += unread.tokens
        with reading(self._packed):
            return self._run_passes(unread, rows, steps, ahead), ahead

    def _steps_to_run_ahead(self, rows: list[Generation]) -> int:
        steps = min(self.steps_ahead, (self.burst - 1) // 2)
        # Drafts and penalties both need a sequence's whole text on the host.
        if not steps or self.speculator.applies_to(rows) or any(row.sampling.has_penalties for row in rows):
            return 0
        return steps

    def _take_draws(self, rows: list[Generation], history: np.ndarray, steps_ahead: int) -> None:
        # Each list is flat, with all the steps of a sequence next to each other.
        tokens = history[:, 0].T.astype(np.int64).ravel().tolist()
        logprobs, entropies = (history[:, field].T.ravel().tolist() for field in (1, 2))
        if any(row.draft for row in rows):
            for row, run in zip(rows, accepted(rows, tokens), strict=True):
                self.speculator.detach(row, kept=self._extend(row, run, tokens, logprobs, entropies))
            self.sequence_passes += len(rows)
            return
        steps, started = len(history), max(row.steps_ahead for row in rows)
        for column, row in enumerate(rows):
            run = slice(column * steps + started - row.steps_ahead, (column + 1) * steps)
            row.steps_ahead = steps_ahead
            row.column_ahead = column
            self.sequence_passes += self._extend(row, run, tokens, logprobs, entropies)

    @torch.no_grad()
    def _run_filler(self, steps: int) -> None:
        # Filler rows write to the scratch page, which only a cache that has been made has.
        for pool in self.cache.pools:
            pool.reserve(1)
        self._run_passes(self.scheduler.nothing_unread(), [], steps)

    def _run_passes(self, unread: Reads, rows: list[Generation], steps: int, ahead: int = 0) -> np.ndarray:
        if self._has_newcomers:
            self.decoder.find_weights()
            self._has_newcomers = False
        self.decode_passes += steps + ahead
        unread.prefill(self.cache, self.config.prefill_tokens)
        meanwhile = partial(self._during_burst, rows, steps) if rows else None
        return self.decoder.decode(rows, steps, meanwhile, ahead)

    def _during_burst(self, rows: list[Generation], steps: int) -> None:
        self._routes_underway = self._request_routes(rows, steps)
        self.speculator.read(rows, steps)

    def _request_routes(self, rows: list[Generation], steps: int) -> _RoutesUnderway | None:
        """The copy is queued before the steps that run ahead, or the host would have to wait for those too."""
        if self.cache.routes is None:
            return None
        slots = {row: row.unread_route_slots(steps) for row in rows if row.routes_from is not None}
        if not slots:
            return None
        wait = self.cache.routes.start_reading(np.fromiter(chain(*slots.values()), np.int64))
        return _RoutesUnderway({row: len(own) for row, own in slots.items()}, wait)

    def _collect_routes(self) -> None:
        """New routes leave the cache after every burst, since a sequence can lose its pages before the next."""
        underway, self._routes_underway = self._routes_underway, None
        if underway is None:
            return
        routes, start = underway.wait(), 0
        for row, count in underway.counts.items():
            row.routes.extend(routes[start : start + len(row.unread_routes())])
            start += count

    def _reserve_cache(self) -> None:
        """Counting the demand walks the whole queue, so it waits until a new sample is near enough to be admitted."""
        samples_ahead = len(self.scheduler.waiting) - self._unreserved
        if self._unreserved and samples_ahead < self.config.max_batch:
            self.scheduler.reserve()
            self._unreserved = 0

    def _retire(self) -> None:
        self.scheduler.retire_finished()
        # The weights of an idle engine may change without its being told.
        if self.is_idle and not self._tracks_weights:
            self.weights_changed(self.version)

    def _pack_weights(self) -> None:
        model = self.model
        if can_pack(next(model.parameters(), torch.empty(0))) and model.num_weights <= MOST_PACKED_WEIGHTS:
            weights: list[torch.Tensor] = [each.weight for each in model.modules() if isinstance(each, ParallelLinear)]
            weights += [model.head_weight] if model.layout.pp.is_last else []
            self._packed = {weight: pack(weight) for weight in weights}

    def _extend(
        self, row: Generation, run: slice, drawn: list[int], logprobs: list[float], entropies: list[float]
    ) -> int:
        """Gives the sample a run of the draws. Returns how many of them come before its end."""
        first, left = run.start, row.tokens_left
        tokens = drawn[first : min(run.stop, first + left)]
        steps = min(len(tokens) + row.steps_ahead, left)
        if not row.stop_ids.isdisjoint(tokens):
            tokens = tokens[: 1 + next(index for index, token in enumerate(tokens) if token in row.stop_ids)]
            row.finish_reason = "stop"
        if row.sampling.stop and (count := self._tokens_to_stop_string(row, tokens)):
            tokens, row.finish_reason = tokens[:count], "stop"
        count = len(tokens)
        row.has_overrun = count < steps and tokens[-1] not in row.device_stop_ids
        logprobs = logprobs[first : first + count]
        require(not math.isnan(sum(logprobs)), "The model's logits are not finite. In fp16, try bf16 instead.")
        row.tokens += tokens
        row.logprobs += logprobs
        row.entropies += entropies[first : first + count]
        row.versions += [self.version] * count
        if count == left and not row.finish_reason:
            row.finish_reason = "length"
        self.sampled_tokens += count
        return count

    def _tokens_to_stop_string(self, row: Generation, tokens: list[int]) -> int | None:
        assert self.tokenizer
        decode, stops = self.tokenizer.ids_to_text, row.sampling.stop
        # A token has at least a byte, so a stop string cannot reach further back than this.
        reach = min(max(len(stop.encode()) for stop in stops) + STOP_CONTEXT_TOKENS, row.generated + len(row.tokens))
        # One token more, whose text is left out: some tokenizers drop the space that a text opens with.
        context = row.last_tokens(reach + 1)
        start = len(decode(context[: len(context) - reach]))

        def matches(count: int) -> int:
            text = decode(context + tokens[:count])[start:]
            return sum(map(text.count, stops))

        if not (found := matches(len(tokens))) or found <= (known := matches(0)):
            return None
        return next(count for count in range(1, len(tokens) + 1) if matches(count) > known)
