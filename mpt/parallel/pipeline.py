"""Runs micro-batches through the pipeline stages.

A model is cut into PP x `virtual_stages` chunks, dealt round the ranks. So a micro-batch goes round them in laps.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout

Stage = Callable[[int, int, Tensor | None], Tensor]
"""From a micro-batch's index, the lap and the chunk before's activations, to activations or, at the end, the result."""

# Each micro-batch of a 1F1B call keeps its own receive buffers.
MICROBATCHES_PER_STAGE = 8


def deal_layers(layers: int, head_cost: float, chunks: int) -> list[range]:
    """Each chunk's layers, so that the dearest chunk costs least. The last one also has a head, priced in layers."""
    if chunks == 1:
        return [range(layers)]

    def unevenness(last: int) -> tuple[float, float]:
        others = (layers - last) / (chunks - 1)
        return max(last + head_cost, -(-others // 1)), abs(last + head_cost - others)

    rest = layers - min(range(layers + 1), key=unevenness)
    return [*(Axis(chunks - 1, index).share(rest) for index in range(chunks - 1)), range(rest, layers)]


def run_ring(
    pp: Axis, turns: int, inbox: Callable[[int], Tensor | None], work: Callable[[int, Tensor | None], Tensor | None]
) -> None:
    """What `work` returns lands in the next rank's `inbox` of that turn, or the first rank's of a round later."""
    outgoing = None
    for turn in range(turns):
        pp.shift(outgoing, incoming := inbox(turn))
        outgoing = work(turn, incoming)
    pp.shift(outgoing, None)


@torch.no_grad()
def run_forward(stage: Stage, shapes: Sequence[tuple[int, int]], dtype: torch.dtype, layout: Layout) -> list[Tensor]:
    """The last stage's results; other stages get none. `shapes` are those of the activations between stages."""
    pp, count, results = layout.pp, len(shapes), []
    # As many micro-batches as there are ranks go round together, so that none has to wait anywhere.
    turns = [
        (index, lap)
        for start in range(0, count, pp.size)
        for lap in range(layout.virtual_stages)
        for index in range(start, start + pp.size)
    ]

    def inbox(turn: int) -> Tensor | None:
        index, lap = turns[turn]
        is_fed = index < count and not layout.starts_model(lap)
        return torch.empty(shapes[index], dtype=dtype, device=layout.device) if is_fed else None

    def work(turn: int, incoming: Tensor | None) -> Tensor | None:
        index, lap = turns[turn]
        if index < count:
            output = stage(index, lap, incoming)
            if not layout.ends_model(lap):
                return output
            results.append(output)
        return None

    run_ring(pp, len(turns), inbox, work)
    return results


def schedule_calls(count: int, layout: Layout) -> list[range]:
    """The micro-batches of each call of torch's schedule. The interleaved one is given whole rounds."""
    unit = layout.pp.size if layout.virtual_stages > 1 else 1
    assert count >= layout.pp.size and count % unit == 0
    calls = -(-count // (MICROBATCHES_PER_STAGE * layout.pp.size))
    return [range(*ends) for ends in pairwise(count // unit * call // calls * unit for call in range(calls + 1))]


def run_backward(stage: Stage, count: int, shape: tuple[int, int], dtype: torch.dtype, layout: Layout) -> None:
    """Accumulates the gradients of `count` losses: at least one a rank and, with virtual stages, as many for each."""
    if layout.pp.size == 1:
        for index in range(count):
            stage(index, 0, None).backward()
        return
    for call in schedule_calls(count, layout):
        _run_1f1b(stage, torch.arange(call.start, call.stop), torch.empty(shape, dtype=dtype, device="meta"), layout)


class _StageModule(nn.Module):
    def __init__(self, stage: Stage, lap: int, is_first: bool) -> None:
        super().__init__()
        self.stage, self.lap, self.is_first = stage, lap, is_first

    def forward(self, incoming: Tensor, index: Tensor) -> Tensor:
        return self.stage(int(index), self.lap, None if self.is_first else incoming)


def _run_1f1b(stage: Stage, indices: Tensor, activation: Tensor, layout: Layout) -> None:
    # Imported here because it takes a second, which a job with one stage need not spend.
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

    pp, laps = layout.pp, layout.virtual_stages
    activation.requires_grad_()
    # Given shapes, a stage does not probe for them with a pass that would add to the gradients.
    chunks = [
        PipelineStage(
            _StageModule(stage, lap, layout.starts_model(lap)),
            lap * pp.size + pp.rank,
            laps * pp.size,
            layout.device,
            input_args=indices[:1] if layout.starts_model(lap) else activation,
            output_args=torch.empty((), device="meta", requires_grad=True) if layout.ends_model(lap) else activation,
            group=pp.group,
        )
        for lap in range(laps)
    ]
    kind: Any = ScheduleInterleaved1F1B if laps > 1 else Schedule1F1B
    schedule = kind(chunks if laps > 1 else chunks[0], len(indices), loss_fn=lambda loss, _: loss, scale_grads=False)
    schedule.step(*([indices] if pp.is_first else []), index=indices, target=indices, return_outputs=False)
