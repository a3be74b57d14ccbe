"""Runs micro-batches through the pipeline stages.

A model is cut into PP x `virtual_stages` chunks, assigned to the ranks in turn.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout

Stage = Callable[[int, int, Tensor | None], Tensor]
"""Takes a micro-batch's index, the virtual stage and the incoming activations. Returns activations, or the result."""

# Each micro-batch of a 1F1B call keeps its own receive buffers.
MICROBATCHES_PER_STAGE = 8


def run_ring(
    pp: Axis, turns: int, inbox: Callable[[int], Tensor | None], work: Callable[[int, Tensor | None], Tensor | None]
) -> None:
    """Calls `work` once per turn, and passes its result round the ring of stages.

    The result lands in the next rank's `inbox` of the same turn. The last rank's reaches the first a round later.
    """
    outgoing = None
    for turn in range(turns):
        incoming = inbox(turn)
        pp.shift(outgoing, incoming)
        outgoing = work(turn, incoming)
    pp.shift(outgoing, None)


@torch.no_grad()
def run_forward(stage: Stage, shapes: Sequence[tuple[int, int]], dtype: torch.dtype, layout: Layout) -> list[Tensor]:
    """The last stage's results; other stages get none. `shapes` are those of the activations between stages."""
    pp = layout.pp
    count = len(shapes)
    results = []
    # As many micro-batches as there are ranks go round together, so that none has to wait anywhere.
    turns = [
        (index, virtual_stage)
        for start in range(0, count, pp.size)
        for virtual_stage in range(layout.virtual_stages)
        for index in range(start, start + pp.size)
    ]

    def inbox(turn: int) -> Tensor | None:
        index, virtual_stage = turns[turn]
        is_fed = index < count and not layout.starts_model(virtual_stage)
        return torch.empty(shapes[index], dtype=dtype, device=layout.device) if is_fed else None

    def work(turn: int, incoming: Tensor | None) -> Tensor | None:
        index, virtual_stage = turns[turn]
        if index < count:
            output = stage(index, virtual_stage, incoming)
            if not layout.ends_model(virtual_stage):
                return output
            results.append(output)
        return None

    run_ring(pp, len(turns), inbox, work)
    return results


def schedule_calls(count: int, layout: Layout) -> list[range]:
    """The micro-batches of each call of torch's schedule. The interleaved one is given whole rounds."""
    unit = layout.pp.size if layout.virtual_stages > 1 else 1
    assert count >= layout.pp.size and count % unit == 0
    calls = math.ceil(count / (MICROBATCHES_PER_STAGE * layout.pp.size))
    edges = [count // unit * call // calls * unit for call in range(calls + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def run_backward(stage: Stage, shapes: Sequence[tuple[int, int]], dtype: torch.dtype, layout: Layout) -> None:
    """Accumulates the gradients of each micro-batch's loss. `shapes` are those of the activations between stages."""
    if layout.pp.size == 1:
        for index in range(len(shapes)):
            stage(index, 0, None).backward()
        return
    # Importing torch's pipelines takes a second, which a job with one stage need not spend.
    from mpt.parallel.one_f_one_b import run_1f1b

    for call in schedule_calls(len(shapes), layout):
        run_1f1b(stage, {index: shapes[index] for index in call}, dtype, layout)
