"""Runs micro-batches through the pipeline stages.

A model is cut into PP x `virtual_stages` chunks, assigned to the ranks in turn.
"""

from collections import deque
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.parallel.one_f_one_b import ChunkPass, Transfer, rank_program

Stage = Callable[[int, int, Tensor | None], Tensor]
"""Takes a micro-batch's index, the virtual stage and the incoming activations. Returns activations, or the result."""

# A rank computes on while its last sends are under way, and each of them holds its tensor.
SENDS_IN_FLIGHT = 2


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


def run_backward(stage: Stage, shapes: Sequence[tuple[int, int]], dtype: torch.dtype, layout: Layout) -> None:
    """Accumulates the gradients of each micro-batch's loss. `shapes` are those of the activations between stages."""
    pp = layout.pp
    if pp.size == 1:
        for index in range(len(shapes)):
            stage(index, 0, None).backward()
        return
    rank = _PipelineRank(stage, layout)
    for action in rank_program(pp.size, pp.rank, layout.virtual_stages, len(shapes)):
        if isinstance(action, ChunkPass):
            rank.run(action)
        elif action.source.chunk % pp.size == pp.rank:
            rank.send(action)
        else:
            rank.receive(action, torch.empty(shapes[action.target.microbatch], dtype=dtype, device=layout.device))
    rank.finish_sends()


class _PipelineRank:
    """Holds each tensor only from its transfer to its last use, so memory does not grow with the micro-batches."""

    def __init__(self, stage: Stage, layout: Layout) -> None:
        self.stage = stage
        self.layout = layout
        self._arriving: dict[ChunkPass, tuple[Tensor, dist.Work]] = {}
        self._unsent: dict[ChunkPass, Tensor] = {}
        self._sends: deque[tuple[Tensor, dist.Work]] = deque()
        self._graphs: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        """The input and the output of each micro-batch and chunk whose backward pass is still to come."""

    def run(self, current: ChunkPass) -> None:
        received = None
        if current in self._arriving:
            received, arrival = self._arriving.pop(current)
            arrival.wait()
        if current.is_backward:
            self._backward(current, received)
        else:
            self._forward(current, received)

    def send(self, transfer: Transfer) -> None:
        self.finish_sends(leave=SENDS_IN_FLIGHT - 1)
        pp = self.layout.pp
        tensor = self._unsent.pop(transfer.source).contiguous()
        work = dist.isend(tensor, group=pp.group, group_dst=transfer.target.chunk % pp.size)
        assert work
        self._sends.append((tensor, work))

    def receive(self, transfer: Transfer, buffer: Tensor) -> None:
        pp = self.layout.pp
        work = dist.irecv(buffer, group=pp.group, group_src=transfer.source.chunk % pp.size)
        assert work
        self._arriving[transfer.target] = buffer, work

    def finish_sends(self, leave: int = 0) -> None:
        while len(self._sends) > leave:
            self._sends[0][1].wait()
            self._sends.popleft()

    def _forward(self, current: ChunkPass, incoming: Tensor | None) -> None:
        virtual_stage = current.chunk // self.layout.pp.size
        if incoming is not None:
            incoming.requires_grad_()
        output = self.stage(current.microbatch, virtual_stage, incoming)
        self._graphs[current.microbatch, current.chunk] = incoming, output
        if not self.layout.ends_model(virtual_stage):
            self._unsent[current] = output.detach()

    def _backward(self, current: ChunkPass, gradient: Tensor | None) -> None:
        incoming, output = self._graphs.pop((current.microbatch, current.chunk))
        output.backward(gradient)
        if incoming is not None:
            self._unsent[current] = torch.zeros_like(incoming) if incoming.grad is None else incoming.grad
