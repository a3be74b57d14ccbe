"""Runs micro-batches through the pipeline stages."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from mpt.parallel.layout import Layout

Stage = Callable[[int, Tensor | None], Tensor]
"""Takes a micro-batch's index and the stage before's activations. Returns activations or, at the end, the result."""

# Each micro-batch of a 1F1B call keeps its own receive buffers.
MICROBATCHES_PER_STAGE = 8


@torch.no_grad()
def run_forward(stage: Stage, shapes: Sequence[tuple[int, int]], dtype: torch.dtype, layout: Layout) -> list[Tensor]:
    """The last stage's results; other stages get none. `shapes` are those of the activations between stages."""
    pp, results, outgoing = layout.pp, [], None
    for index, shape in enumerate(shapes):
        incoming = None if pp.is_first else torch.empty(shape, dtype=dtype, device=layout.device)
        pp.shift(outgoing, incoming)
        if pp.is_last:
            results.append(stage(index, incoming))
        else:
            outgoing = stage(index, incoming)
    pp.shift(outgoing, None)
    return results


def run_backward(stage: Stage, count: int, shape: tuple[int, int], dtype: torch.dtype, layout: Layout) -> None:
    """Accumulates the gradients of `count` losses. With several stages, `count` is at least their number."""
    if layout.pp.size == 1:
        for index in range(count):
            stage(index, None).backward()
        return
    calls = -(-count // (MICROBATCHES_PER_STAGE * layout.pp.size))
    for start, stop in pairwise(count * call // calls for call in range(calls + 1)):
        _run_1f1b(stage, torch.arange(start, stop), torch.empty(shape, dtype=dtype, device="meta"), layout)


class _StageModule(nn.Module):
    def __init__(self, stage: Stage, is_first: bool) -> None:
        super().__init__()
        self.stage, self.is_first = stage, is_first

    def forward(self, incoming: Tensor, index: Tensor) -> Tensor:
        return self.stage(int(index), None if self.is_first else incoming)


def _run_1f1b(stage: Stage, indices: Tensor, activation: Tensor, layout: Layout) -> None:
    # Imported here because it takes a second, which a job with one stage need not spend.
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    pp = layout.pp
    activation.requires_grad_()
    # Given shapes, the stage does not probe for them with a pass that would add to the gradients.
    torch_stage = PipelineStage(
        _StageModule(stage, pp.is_first),
        pp.rank,
        pp.size,
        layout.device,
        input_args=indices[:1] if pp.is_first else activation,
        output_args=torch.empty((), device="meta", requires_grad=True) if pp.is_last else activation,
        group=pp.group,
    )
    schedule = Schedule1F1B(torch_stage, len(indices), loss_fn=lambda loss, _: loss, scale_grads=False)
    schedule.step(*([indices] if pp.is_first else []), index=indices, target=indices, return_outputs=False)
