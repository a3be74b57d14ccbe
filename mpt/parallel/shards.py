"""How a rank's parameters map onto whole tensors, which are named, unfused, unpadded and the same on any layout."""

import functools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout


@dataclass(frozen=True)
class Shard:
    """`data` is the rectangle at `offset` of the whole tensor `name`, whose size is `shape`."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.data.shape, strict=True))


@dataclass(frozen=True)
class Part:
    """A run of a parameter's rows that belongs to one whole tensor. What lies past that tensor's end is padding."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    parameter: nn.Parameter
    rows: range
    copies: int = 1
    """Adjacent TP ranks that hold these same values. Each of them sees only a share of the gradient."""

    @property
    def row_size(self) -> int:
        return math.prod(self.parameter.shape[1:])

    def is_original(self, layout: Layout, tied: nn.Parameter | None) -> bool:
        """True on exactly one of a replica's ranks that hold these values."""
        return layout.tp.rank % self.copies == 0 and (layout.tied.is_first or self.parameter is not tied)

    def span(self, start: int = 0, stop: int | None = None) -> slice:
        """This part's elements among those from `start` to `stop` of the flattened parameter, counted from `start`."""
        first, last = max(start, self.rows.start * self.row_size), self.rows.stop * self.row_size
        return slice(first - start, max(first, last if stop is None else min(last, stop)) - start)

    def shards(self, flat: Tensor, start: int = 0) -> Iterator[Shard]:
        """Views into `flat`, which holds a value for each element of the flattened parameter from `start` on."""
        span = self.span(start, start + len(flat))
        flat, position = flat[span], start + span.start - self.rows.start * self.row_size
        # A run of elements is at most three rectangles: a row's end, whole rows, a row's start.
        while len(flat):
            row, column = divmod(position, self.row_size)
            width = min(self.row_size - column, len(flat))
            height = len(flat) // width if width == self.row_size else 1
            data = flat[: height * width].view((height, width)[: len(self.shape)])
            offset = tuple(base + extra for base, extra in zip(self.offset, (row, column), strict=False))
            data = data[tuple(slice(max(0, size - at)) for size, at in zip(self.shape, offset, strict=True))]
            if data.numel():
                yield Shard(self.name, self.shape, offset, data)
            flat, position = flat[height * width :], position + height * width


def model_parts(model: nn.Module, tp: Axis) -> list[Part]:
    """A layer with a `parts` method carries its own slicing rule; any other is the same on every TP rank."""
    found = []
    for path, module in model.named_modules():
        parent, _, own_name = path.rpartition(".")
        for name, parameter in module.named_parameters(recurse=False):
            whole = Part("", tuple(parameter.shape), (0,) * parameter.ndim, parameter, range(len(parameter)), tp.size)
            for part in module.parts(whole) if hasattr(module, "parts") else [whole]:
                found.append(replace(part, name=".".join(filter(None, (parent, part.name or own_name, name)))))
    return found


def sum_copies(gradients: list[tuple[Tensor, int]], tp: Axis) -> None:
    """Sums each flat gradient over the given number of adjacent TP ranks, in place, with one collective a count."""
    for copies in sorted({copies for _, copies in gradients} - {1}):
        views = [gradient for gradient, count in gradients if count == copies]
        sizes = [len(view) for view in views]
        table = views[0].new_zeros(tp.size // copies, sum(sizes))
        own_row = torch.cat(views, out=table[tp.rank // copies])
        tp.sum_(table)
        for view, total in zip(views, own_row.split(sizes), strict=True):
            view.copy_(total)


def complete_copied_gradients(model: nn.Module, tp: Axis) -> None:
    """Makes each backward pass sum the gradients of copied weights, unless `ShardedAdam` does it once an update."""
    for part in model_parts(model, tp):
        if part.copies > 1 and part.parameter.requires_grad:
            hook = functools.partial(_complete_gradient, weakref.ref(part.parameter), part.span(), part.copies, tp)
            part.parameter.register_hook(hook)


def _complete_gradient(parameter: weakref.ref, span: slice, copies: int, tp: Axis, gradient: Tensor) -> Tensor:
    if not hasattr(parameter(), "main_grad"):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        sum_copies([(gradient.view(-1)[span], copies)], tp)
    return gradient
