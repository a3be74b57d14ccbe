"""Flat buffers for weights and gradients, each cut into one run of elements a data-parallel rank."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mpt.parallel.axis import Axis
from mpt.parallel.shards import Part, Shard

BUCKET_ELEMENTS = 1 << 25
# Matmul kernels are fastest on aligned addresses.
ALIGNMENT = 128


def _align(count: int, multiple: int = ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


class Bucket:
    """Takes over its parameters' storage. This rank keeps fp32 state only for the elements in `owned`."""

    def __init__(self, parts: list[Part], dp: Axis, is_tied: bool) -> None:
        self.parts, self.is_tied = parts, is_tied
        self.starts: dict[nn.Parameter, int] = {}
        size = matrix_size = 0
        # Matrices come first, so that weight decay applies to one run.
        for parameter in sorted(dict.fromkeys(part.parameter for part in parts), key=lambda p: -p.ndim):
            self.starts[parameter] = size
            size += _align(parameter.numel())
            matrix_size = size if parameter.ndim > 1 else matrix_size
        share = _align(size, ALIGNMENT * dp.size) // dp.size
        self.owned = slice(dp.rank * share, (dp.rank + 1) * share)
        self.decayed = min(max(matrix_size - self.owned.start, 0), share)

        self.weights = parts[0].parameter.new_zeros(share * dp.size)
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


def make_buckets(parts: list[Part], tied: nn.Parameter | None, dp: Axis) -> list[Bucket]:
    """Buckets in the order in which the backward pass completes them.

    The tied embedding has its own, so that both stages that hold it cut it in the same places.
    """
    runs: list[list[Part]] = []
    size = BUCKET_ELEMENTS
    for part in reversed([part for part in parts if part.parameter is not tied]):
        if size >= BUCKET_ELEMENTS and not (runs and runs[-1][-1].parameter is part.parameter):
            runs.append([])
            size = 0
        runs[-1].append(part)
        size += len(part.rows) * part.row_size
    tied_parts = [part for part in parts if part.parameter is tied]
    return [Bucket(run, dp, run is tied_parts) for run in (*runs, tied_parts) if run]
