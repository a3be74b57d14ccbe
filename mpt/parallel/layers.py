"""Tensor-parallel layers.

Weights start at zero: `mpt.parallel.weights` fills them. A size that TP does not divide is padded with zeros.
With `sequence_parallel`, the rows between a row-parallel layer and the next column-parallel one are split over TP.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mpt.parallel.axis import Axis
from mpt.parallel.functions import embed, linear, sum_partials
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Part

# Sampling picks among blocks of this many tokens, and no block may straddle two ranks.
VOCAB_BLOCK = 128


@dataclass(frozen=True)
class Output:
    """One of the matrices that a column-parallel linear fuses."""

    features: int
    copies: int = 1
    """Adjacent ranks that hold the same features, as when there are fewer KV heads than ranks."""


def zero_parameter(layout: Layout, dtype: torch.dtype, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=dtype, device=layout.device))


def padded_vocab_size(vocab_size: int, tp: int) -> int:
    return _ceil_div(vocab_size, VOCAB_BLOCK * tp) * VOCAB_BLOCK * tp


def _ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


class ColumnParallelLinear(nn.Module):
    """Each rank computes its share of the output features; of each of them in turn, if several are fused."""

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, Output],
        layout: Layout,
        *,
        bias: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.tp = layout.tp
        self.outputs = {"": Output(out_features)} if isinstance(out_features, int) else dict(out_features)
        self.widths = [_ceil_div(output.features, self.tp.size // output.copies) for output in self.outputs.values()]
        self.weight = zero_parameter(layout, dtype, sum(self.widths), in_features)
        self.bias = zero_parameter(layout, dtype, sum(self.widths)) if bias else None

    def forward(self, x: Tensor, sequence_parallel: bool = False) -> Tensor:
        return linear(x, self.weight, self.bias, self.tp, sequence_parallel)

    def parts(self, local: Part) -> Iterator[Part]:
        start = 0
        for (name, output), width in zip(self.outputs.items(), self.widths, strict=True):
            shape = (output.features, *local.shape[1:])
            offset = (self.tp.rank // output.copies * width, *local.offset[1:])
            yield Part(name, shape, offset, local.parameter, range(start, start + width), output.copies)
            start += width


class RowParallelLinear(nn.Module):
    """Takes each rank's share of the input features, and sums the results."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        layout: Layout,
        *,
        bias: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.tp, self.in_features = layout.tp, in_features
        self.weight = zero_parameter(layout, dtype, out_features, _ceil_div(in_features, self.tp.size))
        self.bias = zero_parameter(layout, dtype, out_features) if bias else None

    def forward(self, x: Tensor, sequence_parallel: bool = False) -> Tensor:
        if self.tp.size == 1:
            return linear(x, self.weight, self.bias, self.tp, False)
        total = sum_partials(linear(x, self.weight, None, Axis(), False), self.tp, sequence_parallel)
        return total if self.bias is None else total + self.bias

    def parts(self, local: Part) -> Iterator[Part]:
        if local.parameter is self.bias:
            yield local
        else:
            rows, columns = local.shape
            yield replace(local, shape=(rows, self.in_features), offset=(0, self.tp.rank * columns), copies=1)


class VocabParallelEmbedding(nn.Module):
    """Each rank holds a run of the vocabulary's rows. The same table serves as the output head."""

    def __init__(self, vocab_size: int, features: int, layout: Layout, *, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.tp, self.vocab_size = layout.tp, vocab_size
        rows = padded_vocab_size(vocab_size, self.tp.size) // self.tp.size
        self.weight = zero_parameter(layout, dtype, rows, features)

    def forward(self, ids: Tensor, sequence_parallel: bool = False) -> Tensor:
        if self.tp.size == 1:
            return embed(ids, self.weight)
        local = ids - self.tp.rank * len(self.weight)
        clamped = local.clamp(0, len(self.weight) - 1)
        return sum_partials(embed(clamped, self.weight) * (clamped == local)[..., None], self.tp, sequence_parallel)

    def parts(self, local: Part) -> Iterator[Part]:
        rows, features = local.shape
        yield replace(local, shape=(self.vocab_size, features), offset=(self.tp.rank * rows, 0), copies=1)
