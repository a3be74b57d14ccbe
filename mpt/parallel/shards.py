"""How a rank's parameters map onto whole tensors, which are named, unfused, unpadded and the same on any layout."""

import functools
import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout

Bounds = tuple[tuple[int, int], ...]
"""A rectangle of a whole tensor, as its start and stop in each dimension."""


def bounds_at(offset: Iterable[int], size: Iterable[int]) -> Bounds:
    return tuple((start, start + length) for start, length in zip(offset, size, strict=True))


def overlap(first: Bounds, second: Bounds) -> Bounds | None:
    """The rectangle that both hold, or None."""
    common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))
    return common if all(start < stop for start, stop in common) else None


def relative(bounds: Bounds, origin: Iterable[int]) -> tuple[slice, ...]:
    """The index of `bounds` in a rectangle that starts at `origin`."""
    return tuple(slice(start - at, stop - at) for (start, stop), at in zip(bounds, origin, strict=True))


@dataclass(frozen=True)
class Shard:
    """`data` is the rectangle at `offset` of the whole tensor `name`, whose size is `shape`."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor

    @property
    def bounds(self) -> Bounds:
        return bounds_at(self.offset, self.data.shape)

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, stop) for start, stop in self.bounds)


@dataclass(frozen=True)
class Part:
    """A run of a parameter's rows that belongs to one whole tensor. What lies past that tensor's end is padding."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    parameter: nn.Parameter
    rows: range
    copies: int = 1
    """The number of adjacent TP ranks that hold these same values. Each of them sees only a share of the gradient."""
    reduction: Axis | None = None
    """The ranks over which the gradient is summed and the optimizer's state is split. None is the DP axis.

    Any other axis is a subset of the DP ranks, and all of it holds the same values. The other DP ranks hold other
    rectangles of the whole tensor. All parts of one parameter must name the same axis.
    """

    def renamed(self, name: str) -> "Part":
        # `dataclasses.replace` is slower, and a large mixture has tens of thousands of parts.
        return Part(name, self.shape, self.offset, self.parameter, self.rows, self.copies, self.reduction)

    def reduction_axis(self, layout: Layout) -> Axis:
        return layout.dp if self.reduction is None else self.reduction

    @property
    def row_size(self) -> int:
        return math.prod(self.parameter.shape[1:])

    def is_original(self, layout: Layout, tied: nn.Parameter | None) -> bool:
        """True on exactly one of a replica's ranks that hold these values."""
        is_tied_copy = self.parameter is tied and not layout.tied.is_first
        return layout.tp.rank % self.copies == 0 and not is_tied_copy

    def span(self, start: int = 0, stop: int | None = None) -> slice:
        """This part's elements among those from `start` to `stop` of the flattened parameter, counted from `start`."""
        first = max(start, self.rows.start * self.row_size)
        end = self.rows.stop * self.row_size
        if stop is not None:
            end = min(end, stop)
        return slice(first - start, max(first, end) - start)

    def shards(self, flat: Tensor, start: int = 0) -> Iterator[Shard]:
        """Views into `flat`, which holds a value for each element of the flattened parameter from `start` on."""
        span = self.span(start, start + len(flat))
        flat = flat[span]
        position = start + span.start - self.rows.start * self.row_size
        # A run of elements is at most three rectangles: a row's end, whole rows, a row's start.
        while len(flat):
            row, column = divmod(position, self.row_size)
            width = min(self.row_size - column, len(flat))
            height = len(flat) // width if width == self.row_size else 1
            data = flat[: height * width].view((height, width)[: len(self.shape)])
            offset = tuple(base + extra for base, extra in zip(self.offset, (row, column), strict=False))
            # Cut off the padding that lies past the end of the whole tensor.
            data = data[tuple(slice(max(0, size - at)) for size, at in zip(self.shape, offset, strict=True))]
            if data.numel():
                yield Shard(self.name, self.shape, offset, data)
            flat = flat[height * width :]
            position += height * width


def model_parts(model: nn.Module, tp: Axis) -> list[Part]:
    """A module's `parts` method says how its parameters are split. Without one, every TP and DP rank has them whole."""
    found = []
    for path, module in model.named_modules():
        parent, _, own_name = path.rpartition(".")
        for name, parameter in module.named_parameters(recurse=False):
            whole = Part("", tuple(parameter.shape), (0,) * parameter.ndim, parameter, range(len(parameter)), tp.size)
            for part in module.parts(whole) if hasattr(module, "parts") else [whole]:
                full_name = ".".join(filter(None, (parent, part.name or own_name, name)))
                found.append(part.renamed(full_name))
    return found


def sum_copies(gradients: list[tuple[Tensor, int]], tp: Axis) -> None:
    """Sums each flat gradient over the given number of adjacent TP ranks, in place, with one collective per number."""
    for copies in sorted({copies for _, copies in gradients} - {1}):
        views = [gradient for gradient, count in gradients if count == copies]
        sizes = [len(view) for view in views]
        # Each group of copies fills its own row, so one all-reduce over TP serves all groups.
        by_group = views[0].new_zeros(tp.size // copies, sum(sizes))
        own_row = torch.cat(views, out=by_group[tp.rank // copies])
        tp.sum_(by_group)
        for view, total in zip(views, own_row.split(sizes), strict=True):
            view.copy_(total)


def complete_copied_gradients(model: nn.Module, tp: Axis) -> None:
    """Makes each backward pass sum the gradients of copied weights, unless `ShardedAdam` does it once per update."""
    if tp.size == 1:
        return
    for part in model_parts(model, tp):
        if part.copies > 1 and part.parameter.requires_grad:
            hook = functools.partial(_complete_gradient, weakref.ref(part.parameter), part.span(), part.copies, tp)
            part.parameter.register_hook(hook)


def _complete_gradient(parameter: weakref.ref, span: slice, copies: int, tp: Axis, gradient: Tensor) -> Tensor:
    if not hasattr(parameter(), "main_grad"):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        sum_copies([(gradient.view(-1)[span], copies)], tp)
    return gradient
