"""Flat buffers for weights and gradients, each cut into one run of elements per rank of its reduction axis."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Part, Shard

BUCKET_ELEMENTS = 1 << 25
# Matmul kernels are fastest on aligned addresses.
ALIGNMENT = 128

_Kind = tuple[Axis | None, torch.dtype]


def _align(count: int, multiple: int = ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


class FlatWeights:
    """Takes over its parameters' storage. Each rank of `axis` owns one run of the elements."""

    def __init__(self, parts: list[Part], axis: Axis) -> None:
        self.parts = parts
        self.axis = axis
        """The ranks that hold these same weights."""
        self.starts: dict[nn.Parameter, int] = {}
        size = 0
        # Matrices come first, so that weight decay applies to one run.
        for parameter in sorted(dict.fromkeys(part.parameter for part in parts), key=lambda p: -p.ndim):
            self.starts[parameter] = size
            size += _align(parameter.numel())
        length = _align(size, ALIGNMENT * axis.size) // axis.size
        self.owned = slice(axis.rank * length, (axis.rank + 1) * length)

        weights = parts[0].parameter.new_zeros(length * axis.size)
        for parameter, view in self._views(weights).items():
            view.copy_(parameter.data)
        self._use(weights)
        self.share = weights[self.owned]
        """The owned weights, from which the other ranks get their copies."""
        self.is_whole = True

    def separate_share(self) -> None:
        """Gives the share storage of its own, so that it outlasts `release`."""
        self.share = self.share.clone()

    def release(self) -> None:
        # The planner counts storages on the meta device, where they cost nothing.
        if not self.weights.is_meta:
            # Parameters keep their shapes, and a stray read finds NaN instead of freed memory.
            self._use(self.weights.new_full((), math.nan).expand_as(self.weights))
            self.is_whole = False

    def start_gather(self) -> dist.Work:
        """Only weights that were released move to a new address."""
        if not self.is_whole:
            self._use(self.weights.new_empty(len(self.weights)))
            self.is_whole = True
        return self.axis.start_gather(self.share, self.weights)[1]

    def _use(self, weights: Tensor) -> None:
        self.weights = weights
        for parameter, view in self._views(weights).items():
            parameter.data = view

    def _views(self, flat: Tensor) -> dict[nn.Parameter, Tensor]:
        return {each: flat[start : start + each.numel()].view_as(each) for each, start in self.starts.items()}


class Bucket(FlatWeights):
    """Weights that train. This rank keeps fp32 state only for the elements in `owned`. Gradients start released."""

    def __init__(self, parts: list[Part], axis: Axis, is_tied: bool) -> None:
        super().__init__(parts, axis)
        self.is_tied = is_tied
        matrix_size = sum(_align(parameter.numel()) for parameter in self.starts if parameter.ndim > 1)
        self.decayed = min(max(matrix_size - self.owned.start, 0), len(self.share))
        """The number of first owned elements to which weight decay applies."""

        # In fp32 the masters are the weights themselves.
        master = self.share.float()
        self.state = {"weight": master, "exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
        self.gradients = torch.empty_like(self.weights, dtype=torch.float32)
        self.state["gradient"] = self.gradients[self.owned]
        self._gradient_views = self._views(self.gradients)
        for parameter in self.starts:
            parameter.grad_dtype = torch.float32
        self.release_gradients()

    def separate_share(self) -> None:
        super().separate_share()
        if self.share.dtype == torch.float32:
            self.state["weight"] = self.share

    def hold_gradients(self) -> None:
        """Gives each parameter a gradient of zeros."""
        storage = self.gradients.untyped_storage()
        if not storage.nbytes():
            storage.resize_(self.gradients.nbytes)
        self.gradients.zero_()
        for parameter, view in self._gradient_views.items():
            parameter.grad = parameter.main_grad = view  # type: ignore[attr-defined]

    def release_gradients(self) -> None:
        """The buffer's views may not be used until `hold_gradients`, so the parameters lose theirs."""
        for parameter in self.starts:
            parameter.grad = None
            vars(parameter).pop("main_grad", None)
        if not self.gradients.is_meta:
            self.gradients.untyped_storage().resize_(0)

    def owned_gradient(self, part: Part) -> Tensor:
        start = self.owned.start - self.starts[part.parameter]
        return self.state["gradient"][part.span(start, start + len(self.state["gradient"]))]

    def owned_shards(self, part: Part, kind: str) -> Iterator[Shard]:
        return part.shards(self.state[kind], self.owned.start - self.starts[part.parameter])


def make_buckets(parts: list[Part], tied: nn.Parameter | None, layout: Layout) -> list[Bucket]:
    """Buckets of one reduction axis and one type each, in the order in which the backward pass completes them.

    The tied embedding has its own, so that both stages that hold it cut it in the same places.
    """
    tied_parts = [part for part in reversed(parts) if part.parameter is tied]
    runs = _cut_into_runs([part for part in reversed(parts) if part.parameter is not tied])
    buckets = [Bucket(run, run[0].reduction_axis(layout), is_tied=False) for run in runs]
    if tied_parts:
        buckets.append(Bucket(tied_parts, tied_parts[0].reduction_axis(layout), is_tied=True))
    return buckets


def flatten_frozen(parts: list[Part], layout: Layout) -> Iterator[FlatWeights]:
    """Makes one buffer at a time, so that the caller can release each before the next."""
    for run in _cut_into_runs(parts):
        yield FlatWeights(run, run[0].reduction_axis(layout))


def _cut_into_runs(parts: list[Part]) -> list[list[Part]]:
    by_parameter: dict[nn.Parameter, list[Part]] = {}
    for part in parts:
        by_parameter.setdefault(part.parameter, []).append(part)
    runs: list[list[Part]] = []
    open_runs: dict[_Kind, list[Part]] = {}
    room: dict[_Kind, int] = {}
    for parameter, own_parts in by_parameter.items():
        (reduction,) = {part.reduction for part in own_parts}
        kind = (reduction, parameter.dtype)
        if room.get(kind, 0) <= 0:
            room[kind] = BUCKET_ELEMENTS
            open_runs[kind] = []
            runs.append(open_runs[kind])
        open_runs[kind].extend(own_parts)
        room[kind] -= sum(len(part.rows) * part.row_size for part in own_parts)
    # Runs of different kinds overlap, and each is complete when its last parameter is.
    order = {parameter: index for index, parameter in enumerate(by_parameter)}
    runs.sort(key=lambda run: order[run[-1].parameter])
    return runs
