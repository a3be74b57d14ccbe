"""What the ops over a sharded vocabulary have in common."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# Exponentials are taken in base 2: a GPU has an instruction for it, and on a CPU it is several times faster.
LOG2_E = math.log2(math.e)
# This stands for the maximum of an empty set of logits. It is finite, so that subtracting it never gives NaN.
NO_LOGIT = -1e30

_CPU_PIECE_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class VocabShard:
    """One rank's part of the vocabulary: `width` columns that start at token id `first`.

    The first `real` columns are tokens, and the rest are padding. `group` is None if the vocabulary is not split.
    """

    group: dist.ProcessGroup | None
    vocab_size: int
    width: int
    first: int
    real: int

    @classmethod
    def of(cls, width: int, vocab_size: int | None, group: dist.ProcessGroup | None) -> "VocabShard":
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        size = width * ranks if vocab_size is None else vocab_size
        if not 0 < size <= width * ranks:
            raise ValueError(f"vocab_size must be from 1 to {width * ranks} ({ranks} x {width} columns), not {size}.")
        first = rank * width
        real = min(max(size - first, 0), width)
        return cls(group if ranks > 1 else None, size, width, first, real)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked in rank order."""
        if self.group is None:
            return tensor[None]
        gathered = tensor.new_empty(self.group.size(), *tensor.shape)
        dist.all_gather(list(gathered), tensor.contiguous(), group=self.group)
        return gathered

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sums a contiguous tensor over the ranks, in place."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor


def row_pieces(rows: int, width: int, device: torch.device, buffers: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields slices of the rows, each with fp32 scratch space of shape `[buffers, rows in the slice, width]`.

    All slices reuse the same scratch space. On a CPU, a slice is small enough to stay in the cache.
    """
    step = max(1, _CPU_PIECE_ELEMENTS // max(width, 1) if device.type == "cpu" else rows)
    scratch = torch.empty(buffers, min(step, rows), width, dtype=torch.float32, device=device)
    for start in range(0, rows, step):
        yield slice(start, start + step), scratch[:, : rows - start]
