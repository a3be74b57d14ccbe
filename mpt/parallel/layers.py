"""Tensor-parallel layers.

Weights start at zero: `mpt.parallel.weights` fills them. A size that TP does not divide is padded with zeros.
With `sequence_parallel`, the rows between a row-parallel layer and the next column-parallel one are split over TP.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from mpt.parallel.axis import Axis
from mpt.parallel.functions import add_low_rank, embed, gather_rows, linear, sum_partials
from mpt.parallel.layout import Layout
from mpt.parallel.low_rank import adapted_linear, block_diagonal
from mpt.parallel.shards import Part
from mpt_kernels.operands import ceil_div
from mpt_kernels.sampling.reference import BLOCK as VOCAB_BLOCK
from mpt_kernels.skinny import NO_GROUP, LowRank

ALONE = Axis()
Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From the input, the weight and the bias to the result, with no communication."""


@dataclass(frozen=True)
class Projection:
    """One of the matrices that a column-parallel linear fuses."""

    features: int
    copies: int = 1
    """The number of adjacent ranks that hold the same features, as when there are fewer KV heads than ranks."""


def zero_parameter(layout: Layout, dtype: torch.dtype, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=dtype, device=layout.device))


def padded_vocab_size(vocab_size: int, tp: int) -> int:
    """Sampling picks among blocks of tokens, and no block may straddle two ranks."""
    return ceil_div(vocab_size, VOCAB_BLOCK * tp) * VOCAB_BLOCK * tp


class ParallelLinear(nn.Module):
    """The weights of a column- or row-parallel linear, and any LoRA factors.

    Each group of adapted projections has its own rows of `lora_A`. `lora_B` has a row for each output feature.
    """

    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None
    lora_mask: Tensor | None
    training_matmul: Matmul | None = None
    """Takes the place of the plain matmul in passes that compute gradients. FP8 training sets it."""

    def __init__(
        self,
        projections: Mapping[str, Projection],
        widths: list[int],
        columns: int,
        layout: Layout,
        bias: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.tp = layout.tp
        self.projections = dict(projections)
        self.widths = widths
        """The number of this rank's output features in each projection."""
        self.weight = zero_parameter(layout, dtype, sum(widths), columns)
        self.bias = zero_parameter(layout, dtype, sum(widths)) if bias else None
        self.remove_factors()

    def add_factors(self, rank: int, scale: float, groups: Sequence[tuple[str, ...]]) -> None:
        rows, columns = self.weight.shape
        self.lora_groups = list(groups)
        self.lora_scale = scale
        self.lora_A = nn.Parameter(self.weight.new_zeros(len(groups) * rank, columns))
        self.lora_B = nn.Parameter(self.weight.new_zeros(rows, rank))
        if self.lora_groups != [tuple(self.projections)]:
            members = torch.tensor([[[name in group] for group in groups] for name in self.projections])
            self.lora_mask = members.repeat_interleave(torch.tensor(self.widths), 0).to(self.weight)

    def remove_factors(self) -> None:
        self.lora_A = self.lora_B = self.lora_mask = None
        self.lora_groups = []
        self.lora_scale = 0.0

    @property
    def low_rank(self) -> LowRank | None:
        """The factors, as `skinny_linear` takes them."""
        if self.lora_A is None or self.lora_B is None:
            return None
        indices = {name: index for index, group in enumerate(self.lora_groups) for name in group}
        groups = tuple(indices.get(name, NO_GROUP) for name in self.projections)
        return LowRank(self.lora_A, self.lora_B, self.lora_scale, tuple(self.widths), groups)

    def _uses_training_matmul(self, sequence_parallel: bool) -> bool:
        if self.training_matmul is None or not torch.is_grad_enabled():
            return False
        # With TP, training is always sequence-parallel.
        return sequence_parallel or self.tp.size == 1

    def _run_training_matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        assert self.training_matmul is not None
        output = self.training_matmul(x, self.weight, bias)
        # The adapter adds in place, which autograd forbids on a view that a custom function made.
        return output.clone() if self.lora_groups else output

    def _trains_only_factors(self) -> bool:
        """Whether this is an update of nothing but LoRA's factors, with no TP and no FP8."""
        if not self.lora_groups or self.tp.size > 1 or self.training_matmul or not torch.is_grad_enabled():
            return False
        is_frozen = not (self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad))
        return is_frozen and hasattr(self.lora_A, "main_grad") and hasattr(self.lora_B, "main_grad")

    def _run_adapted(self, x: Tensor) -> Tensor:
        down, up = cast(Tensor, self.lora_A), cast(Tensor, self.lora_B)
        return adapted_linear(x, self.weight, self.bias, down, up, self.lora_mask, self.lora_scale)

    def _adapt(self, output: Tensor, x: Tensor, tp: Axis, gather_input: bool) -> Tensor:
        down = cast(Tensor, self.lora_A)
        up = cast(Tensor, self.lora_B)
        # Gathering after the first factor moves only `rank` numbers per row.
        low = linear(x, down, None, ALONE if gather_input else tp, False)
        if gather_input:
            low = gather_rows(low, tp, partial_gradient=True)
        return add_low_rank(output, low, block_diagonal(up, self.lora_mask), self.lora_scale)


class ColumnParallelLinear(ParallelLinear):
    """Each rank computes its share of the output features. If several projections are fused, it has a share of each."""

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, Projection],
        layout: Layout,
        *,
        bias: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        projections = {"": Projection(out_features)} if isinstance(out_features, int) else out_features
        widths = [
            ceil_div(projection.features, layout.tp.size // projection.copies) for projection in projections.values()
        ]
        super().__init__(projections, widths, in_features, layout, bias, dtype)

    def forward(self, x: Tensor, sequence_parallel: bool = False) -> Tensor:
        if self._trains_only_factors():
            return self._run_adapted(x)
        if self._uses_training_matmul(sequence_parallel):
            output = self._run_training_matmul(gather_rows(x, self.tp, partial_gradient=True), self.bias)
        else:
            output = linear(x, self.weight, self.bias, self.tp, sequence_parallel)
        return self._adapt(output, x, self.tp, sequence_parallel) if self.lora_groups else output

    def parts(self, local: Part) -> Iterator[Part]:
        if local.parameter is self.lora_A:
            rank = local.shape[0] // len(self.lora_groups)
            for index, group in enumerate(self.lora_groups):
                rows = range(index * rank, (index + 1) * rank)
                yield replace(local, name=group[0], shape=(rank, local.shape[1]), rows=rows)
            return
        start = 0
        for (name, projection), width in zip(self.projections.items(), self.widths, strict=True):
            shape = (projection.features, *local.shape[1:])
            offset = (self.tp.rank // projection.copies * width, *local.offset[1:])
            if local.parameter is not self.lora_B or any(name in group for group in self.lora_groups):
                yield Part(name, shape, offset, local.parameter, range(start, start + width), projection.copies)
            start += width


class RowParallelLinear(ParallelLinear):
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
        columns = ceil_div(in_features, layout.tp.size)
        super().__init__({"": Projection(out_features)}, [out_features], columns, layout, bias, dtype)
        self.in_features = in_features

    def forward(self, x: Tensor, sequence_parallel: bool = False) -> Tensor:
        if self._trains_only_factors():
            return self._run_adapted(x)
        if self._uses_training_matmul(sequence_parallel):
            is_complete = False
            output = self._run_training_matmul(x, None)
        else:
            # With one rank there is nothing to sum, so the matmul can add the bias.
            is_complete = self.tp.size == 1
            output = linear(x, self.weight, self.bias if is_complete else None, ALONE, False)
        if self.lora_groups:
            output = self._adapt(output, x, ALONE, False)
        return output if is_complete else self.complete(output, sequence_parallel)

    def complete(self, partial: Tensor, sequence_parallel: bool) -> Tensor:
        """Sums the ranks' products, and adds the bias."""
        total = sum_partials(partial, self.tp, sequence_parallel)
        return total if self.bias is None else total + self.bias

    def parts(self, local: Part) -> Iterator[Part]:
        if local.parameter is self.bias or local.parameter is self.lora_B:
            yield local
        else:
            rows, columns = local.shape
            yield replace(local, shape=(rows, self.in_features), offset=(0, self.tp.rank * columns), copies=1)


class VocabParallelEmbedding(nn.Module):
    """Each rank holds a run of the vocabulary's rows. The same table serves as the output head."""

    def __init__(self, vocab_size: int, features: int, layout: Layout, *, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.tp = layout.tp
        self.vocab_size = vocab_size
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
