"""Samples as micro-batches on the device, and forward passes over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mpt.data.packing import Extents, pack_samples
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.models.batch import TokenBatch, upload
from mpt.models.dropout import Dropout, row_seeds
from mpt.models.gpt import GPTModel
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt_kernels.sampling.noise import row_keys

# Matmul kernels are fastest on a multiple of this many rows.
ROW_MULTIPLE = 8
# Above this share of scored rows, picking them out for the last block costs as much as it saves.
MOSTLY_SCORED = 0.8


class Microbatch:
    """Packed samples. Its N scored tokens are those that the loss masks keep, in the order of the samples."""

    def __init__(self, samples: Sequence[Sample], length: int, device: torch.device) -> None:
        pack = pack_samples(samples, length)
        self.samples, self.device = samples, device
        self.batch = TokenBatch.packed(pack.ids, pack.positions, pack.end, device)
        self.rows, self.targets = upload(pack.scored_rows, device), upload(pack.targets, device)
        if len(pack.scored_rows) <= MOSTLY_SCORED * length:
            self.batch = replace(self.batch, read_rows=self.rows)

    def add_dropout(self, rate: float, seed: int, tp: Axis) -> None:
        require(0 <= rate < 1, f"A dropout rate must be at least 0 and below 1, not {rate}.")
        seeds = upload(row_seeds(self.samples, len(self.batch.ids), seed), self.device)
        keys = row_keys(seeds, self.batch.positions).view(tp.size, -1)[tp.rank]
        self.batch = replace(self.batch, dropout=Dropout(rate, keys))

    def scored(self, field: Callable[[Sample], np.ndarray | None]) -> Tensor:
        """`[N]`: a per-token field at the scored tokens. Every sample must have it."""
        runs = [np.zeros(0, np.float32)]
        for sample in self.samples:
            values = field(sample)
            assert values is not None
            runs.append(values[sample.loss_mask])
        return upload(np.concatenate(runs, dtype=np.float32), self.device)

    def grid(self) -> Callable[[Tensor], Tensor]:
        """A function that spreads `[N]` values over `[samples, longest completion]`, with zeros between."""
        width = max(len(sample.loss_mask) for sample in self.samples)
        cells = [row * width + np.flatnonzero(sample.loss_mask) for row, sample in enumerate(self.samples)]
        index = upload(np.concatenate(cells), self.device)
        return lambda values: values.new_zeros(len(cells) * width).index_copy(0, index, values).view(-1, width)


def microbatch_runs(extents: Extents, tokens: int, layout: Layout) -> list[slice]:
    runs = extents.split(layout.pp.size, tokens)
    # The interleaved schedule takes whole rounds. Runs that no sample is left for stay empty.
    missing = -len(runs) % layout.pp.size if layout.virtual_stages > 1 else 0
    return extents.split(len(runs) + missing, tokens) if missing else runs


def make_microbatches(
    samples: Sequence[Sample], tokens: int, layout: Layout, dropout: tuple[float, int] | None = None
) -> list[Microbatch]:
    """Balanced micro-batches of about `tokens` rows at most. With stages: at least one each, all of one length.

    `dropout` is a rate and a seed. Its masks follow the group ids, which must then be the same on any layout.
    """
    extents = Extents.of(samples)
    runs = microbatch_runs(extents, tokens, layout)
    lengths = np.array([max(1, extents[run].total) for run in runs])
    if layout.pp.size > 1:
        lengths[:] = lengths.max()
    lengths += -lengths % np.lcm(ROW_MULTIPLE, layout.tp.size)
    made = [Microbatch(samples[run], int(length), layout.device) for run, length in zip(runs, lengths, strict=True)]
    if dropout and dropout[0]:
        for microbatch in made:
            microbatch.add_dropout(*dropout, layout.tp)
    return made


def scored_rows(model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
    """`[N, hidden]`: the input of the vocabulary head."""
    return model.head_input(hidden).index_select(0, microbatch.rows)


def scored_values(model: GPTModel, microbatch: Microbatch, hidden: Tensor) -> Tensor:
    """`[N, scores]`: the output of the score head."""
    return model.token_scores(hidden).index_select(0, microbatch.rows)


def forward_scores(model: GPTModel, microbatches: Sequence[Microbatch], temperature: float = 1.0) -> np.ndarray:
    """For all scored tokens, on every rank: a column of log-probs, the score head's columns, or both in that order."""
    pp = model.layout.pp

    def head(index: int, hidden: Tensor) -> Tensor:
        microbatch, columns = microbatches[index], []
        if model.has_vocabulary:
            rows = scored_rows(model, microbatch, hidden)
            columns.append(model.token_logprobs(rows, microbatch.targets, temperature)[:, None])
        if model.score is not None:
            columns.append(scored_values(model, microbatch, hidden))
        return torch.cat(columns, dim=1)

    results = model.run_batches([microbatch.batch for microbatch in microbatches], head)
    return pp.broadcast_object(torch.cat(results).cpu().numpy() if pp.is_last else np.zeros(0), pp.size - 1)


def per_sample(samples: Sequence[Sample], scored: np.ndarray) -> Iterator[tuple[Sample, np.ndarray]]:
    """Each sample with its part of the `[N]` values of the scored tokens, and zeros at its other tokens."""
    start = 0
    for sample in samples:
        stop = start + sample.loss_mask.sum()
        values = np.zeros(len(sample.loss_mask), np.float32)
        values[sample.loss_mask] = scored[start:stop]
        yield sample, values
        start = stop
