"""Samples as micro-batches on the device, and forward passes over them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from mpt.algorithms.losses import LossResult
from mpt.data.packing import Pack, pack_samples
from mpt.data.sample import Sample
from mpt.data.schedule import Flops, Lengths, Limits, Schedule, count_microbatches, cut_microbatches
from mpt.errors import require
from mpt.models.batch import TokenBatch, upload
from mpt.models.config import GPTConfig
from mpt.models.dropout import Dropout, row_seeds
from mpt.models.gpt import GPTModel
from mpt.parallel.context import own_run
from mpt.parallel.functions import gather_rows
from mpt.parallel.layout import Layout
from mpt_kernels.sampling.noise import row_keys

# Matmul kernels are fastest on a multiple of this many rows.
ROW_MULTIPLE = 8
# Above this share of scored rows, picking them out for the last block costs as much as it saves.
MOSTLY_SCORED = 0.8


class Microbatch:
    """Packed samples. Its N scored tokens are those that the loss masks keep, in the samples' own order.

    All ranks of a CP group have the same samples and `pack`. But `batch` holds only this rank's run of the rows, and
    the N scored tokens are only those in that run. `joined` and `grid` give the tokens of all the ranks.
    """

    def __init__(self, samples: Sequence[Sample], layout: Layout, dropout: tuple[float, int] | None = None) -> None:
        """`dropout` is a rate and a seed. Its masks follow the group ids, which must then be the same on any layout."""
        # Sequence parallelism gives each TP rank an equal share of the rows.
        pack = pack_samples(samples, math.lcm(ROW_MULTIPLE, layout.tp.size) * layout.cp.size)
        self.samples = samples
        self.pack = pack
        self.device = layout.device
        self.padding = pack.padding
        self.cp = layout.cp
        self.batch = TokenBatch.packed(pack.ids, pack.positions, pack.end, self.device, self.cp)
        self._holders, rows = np.divmod(pack.scored_rows, len(self.batch.ids))
        """The CP rank of each of the pack's scored tokens."""
        self.rows = self.own_scored(rows)
        self.targets = self.own_scored(pack.targets)
        if len(self.rows) <= MOSTLY_SCORED * len(self.batch.ids):
            self.batch = replace(self.batch, read_rows=self.rows)
        if dropout and dropout[0]:
            self.batch = replace(self.batch, dropout=self._dropout(pack, *dropout, layout))

    def scored(
        self, field: Callable[[Sample], np.ndarray | None], dtype: DTypeLike = np.float32, shape: tuple[int, ...] = ()
    ) -> Tensor:
        """`[N, *shape]`: a per-token field at the scored tokens. Every sample that has such a token must have it.

        The type and a token's shape are given, because an empty micro-batch has no sample to take them from.
        """
        runs = [np.zeros((0, *shape), dtype)]
        for sample in self.samples:
            values = field(sample)
            if values is not None and len(values):
                runs.append(values[sample.loss_mask])
        return self.own_scored(np.concatenate(runs, dtype=dtype))

    def own_scored(self, values: np.ndarray) -> Tensor:
        """This rank's N entries, on the device, of an array that has one for each of the pack's scored tokens."""
        assert len(values) == len(self._holders)
        return upload(values if self.cp.size == 1 else values[self.is_scored_here], self.device)

    @property
    def is_scored_here(self) -> np.ndarray:
        """For each of the pack's scored tokens, whether it is among this rank's N."""
        return self._holders == self.cp.rank

    def joined(self, values: Tensor) -> Tensor:
        """From each CP rank's `[N, ...]` to the values of all the pack's scored tokens, on all those ranks.

        A loss on the result must go through `counted_once`.
        """
        if self.cp.size == 1:
            return values
        longest, places = self._gathered_places
        padded = torch.cat((values, values.new_zeros(longest - len(values), *values.shape[1:])))
        return gather_rows(padded, self.cp, partial_gradient=True).index_select(0, places)

    def counted_once(self, result: LossResult) -> LossResult:
        """This rank's share of a loss and of metrics that all CP ranks have computed alike."""
        if self.cp.is_first:
            return result
        loss, metrics = result
        # The other ranks keep their graphs, because the backward pass has collectives.
        return loss * 0, {name: value * 0 for name, value in metrics.items()}

    def grid(self) -> Callable[[Tensor], Tensor]:
        """A function that joins `[N]` values and spreads them over `[samples, longest completion]`, between zeros."""
        width = max(len(sample.loss_mask) for sample in self.samples)
        cells = [row * width + np.flatnonzero(sample.loss_mask) for row, sample in enumerate(self.samples)]
        index = upload(np.concatenate(cells), self.device)

        def spread(values: Tensor) -> Tensor:
            flat = values.new_zeros(len(cells) * width).index_copy(0, index, self.joined(values))
            return flat.view(len(cells), width)

        return spread

    @functools.cached_property
    def _gathered_places(self) -> tuple[int, Tensor]:
        """The length to which each CP rank pads its values, and each scored token's place once they are gathered."""
        counts = np.bincount(self._holders, minlength=self.cp.size)
        longest = max(1, int(counts.max()))
        places = np.empty(len(self._holders), np.int64)
        for rank, count in enumerate(counts):
            places[self._holders == rank] = rank * longest + np.arange(count)
        return longest, upload(places, self.device)

    def _dropout(self, pack: Pack, rate: float, seed: int, layout: Layout) -> Dropout:
        require(0 <= rate < 1, f"A dropout rate must be at least 0 and below 1, not {rate}.")
        seeds = upload(own_run(row_seeds(pack, seed), self.cp), self.device)
        keys = row_keys(seeds, self.batch.positions)
        return Dropout(rate, keys.view(layout.tp.size, -1)[layout.tp.rank])


def plan_schedule(
    lengths: Lengths, config: GPTConfig, layout: Layout, tokens: int, has_vocabulary: bool = True
) -> Schedule:
    """The schedule of a whole batch for this model and layout, in micro-batches of at most `tokens` rows.

    It has a share for each of `layout.cp_groups`.
    """
    flops = Flops(config.flops_per_token, config.head_flops if has_vocabulary else 0, config.flops_per_pair)
    return Schedule.plan(lengths.rounded_up(config.row_multiple), layout.cp_groups.size, flops, _limits(tokens, layout))


def make_microbatches(
    samples: Sequence[Sample], tokens: int, layout: Layout, dropout: tuple[float, int] | None = None
) -> list[Microbatch]:
    """Packs samples, in their order, for a pass that one replica makes by itself, or with its EP group.

    All ranks of a CP group must give the same samples.
    """
    lengths = Lengths.of(samples)
    # CP groups can straddle EP groups, and so tie all replicas to each other.
    in_lockstep = layout.dp if min(layout.ep.size, layout.cp.size) > 1 else layout.ep
    (count,) = in_lockstep.largest([count_microbatches(lengths, _limits(tokens, layout))])
    return [Microbatch(samples[run], layout, dropout) for run in cut_microbatches(lengths, tokens, count)]


def _limits(tokens: int, layout: Layout) -> Limits:
    """A pipeline gets at least a micro-batch for each stage, and the interleaved schedule needs whole rounds."""
    stages = layout.pp.size
    return Limits(tokens, least_count=stages, count_multiple=stages if layout.virtual_stages > 1 else 1)


def scored_rows(model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
    """`[N, hidden]`: the input of the vocabulary head."""
    return model.head_input(hidden).index_select(0, microbatch.rows)


def scored_values(model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
    """`[N, scores]`: the output of the score head."""
    return model.token_scores(hidden).index_select(0, microbatch.rows)


def forward_scores(model: GPTModel, microbatches: Sequence[Microbatch], temperature: float = 1.0) -> np.ndarray:
    """For all scored tokens, on every rank: a column of log-probs, the score head's columns, or both in that order."""

    def head(microbatch: Microbatch, hidden: Tensor) -> Tensor:
        columns = []
        if model.has_vocabulary:
            rows = scored_rows(model, microbatch, hidden)
            columns.append(model.token_logprobs(rows, microbatch.targets, temperature)[:, None])
        if model.score is not None:
            columns.append(scored_values(model, microbatch, hidden))
        return microbatch.joined(torch.cat(columns, dim=1))

    return forward_rows(model, microbatches, head)


def forward_rows(
    model: GPTModel, microbatches: Sequence[Microbatch], head: Callable[[Microbatch, Tensor], Tensor]
) -> np.ndarray:
    """The rows that `head` makes of each micro-batch's last hidden rows, joined in order, on every rank."""
    order = list(range(len(microbatches)))
    # With EP, the order decides whose rows share a matmul. It stays that of an update, so that both round alike.
    if model.ep.size == 1:
        # Stages wait least for each other when neighbouring micro-batches have similar lengths.
        order.sort(key=lambda index: -len(microbatches[index].batch.ids))

    batches = [microbatches[index].batch for index in order]
    results = model.run_batches(batches, lambda turn, hidden: head(microbatches[order[turn]], hidden))
    if results:
        results = [results[turn] for turn in np.argsort(order)]
    return from_last_stage(results, model.layout)


def from_last_stage(results: list[Tensor], layout: Layout) -> np.ndarray:
    """Joins the last stage's results, and gives them to every stage."""
    joined = torch.cat(results).cpu().numpy() if layout.pp.is_last else np.zeros(0)
    return layout.pp.broadcast_object(joined, layout.pp.size - 1)


def per_sample(samples: Sequence[Sample], scored: np.ndarray) -> Iterator[tuple[Sample, np.ndarray]]:
    """Each sample with its part of the `[N]` values of the scored tokens, and zeros at its other tokens."""
    start = 0
    for sample in samples:
        stop = start + sample.loss_mask.sum()
        values = np.zeros(len(sample.loss_mask), np.float32)
        values[sample.loss_mask] = scored[start:stop]
        yield sample, values
        start = stop
