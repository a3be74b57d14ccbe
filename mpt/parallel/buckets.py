"""Flat buffers for weights and gradients, each cut into one run of elements per rank of its reduction axis."""

from collections.abc import Iterator

import torch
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


class Bucket:
    """Takes over its parameters' storage. This rank keeps fp32 state only for the elements in `owned`."""

    def __init__(self, parts: list[Part], axis: Axis, is_tied: bool) -> None:
        self.parts = parts
        self.axis = axis
        """The ranks that hold these same weights, sum their gradients and split their state."""
        self.is_tied = is_tied
        self.starts: dict[nn.Parameter, int] = {}
        size = matrix_size = 0
        # Matrices come first, so that weight decay applies to one run.
        for parameter in sorted(dict.fromkeys(part.parameter for part in parts), key=lambda p: -p.ndim):
            self.starts[parameter] = size
            size += _align(parameter.numel())
            if parameter.ndim > 1:
                matrix_size = size
        share = _align(size, ALIGNMENT * axis.size) // axis.size
        self.owned = slice(axis.rank * share, (axis.rank + 1) * share)
        self.decayed = min(max(matrix_size - self.owned.start, 0), share)
        """The number of first owned elements to which weight decay applies."""

        self.weights = parts[0].parameter.new_zeros(share * axis.size)
        self.gradients = torch.zeros_like(self.weights, dtype=torch.float32)
        for parameter, start in self.starts.items():
            span = slice(start, start + parameter.numel())
            parameter.data = self.weights[span].view_as(parameter).copy_(parameter.data)
            parameter.grad_dtype = torch.float32
            parameter.grad = parameter.main_grad = self.gradients[span].view_as(parameter)  # type: ignore[attr-defined]
        # In fp32 the masters are the weights themselves.
        master = self.weights[self.owned].float()
        self.state = {
            "weight": master,
            "gradient": self.gradients[self.owned],
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }

    def owned_gradient(self, part: Part) -> Tensor:
        start = self.owned.start - self.starts[part.parameter]
        return self.state["gradient"][part.span(start, start + len(self.state["gradient"]))]

    def owned_shards(self, part: Part, kind: str) -> Iterator[Shard]:
        return part.shards(self.state[kind], self.owned.start - self.starts[part.parameter])


def make_buckets(parts: list[Part], tied: nn.Parameter | None, layout: Layout) -> list[Bucket]:
    """Buckets of one reduction axis and one type each, in the order in which the backward pass completes them.

    The tied embedding has its own, so that both stages that hold it cut it in the same places.
    """
    by_parameter: dict[nn.Parameter, list[Part]] = {}
    for part in reversed(parts):
        by_parameter.setdefault(part.parameter, []).append(part)
    tied_parts = by_parameter.pop(tied, []) if tied is not None else []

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

    buckets = [Bucket(run, run[0].reduction_axis(layout), is_tied=False) for run in runs]
    if tied_parts:
        buckets.append(Bucket(tied_parts, tied_parts[0].reduction_axis(layout), is_tied=True))
    return buckets
