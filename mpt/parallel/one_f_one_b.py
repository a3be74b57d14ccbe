"""Runs torch's 1F1B pipeline schedules on micro-batches of different lengths.

A call of those schedules has one shape for all activations. That shape is only a buffer here, as long as the longest
micro-batch. Each micro-batch computes and transfers its own rows alone, in torch's order of sends and receives.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import P2POp
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from mpt.parallel.layout import Layout
from mpt.parallel.pipeline import Stage


def run_1f1b(stage: Stage, shapes: Mapping[int, tuple[int, int]], dtype: torch.dtype, layout: Layout) -> None:
    """Makes one call of the schedule. `shapes` has the activations' shape for each micro-batch index in the call."""
    indices = torch.tensor(list(shapes))
    rows = {index: shape[0] for index, shape in shapes.items()}
    buffer = torch.empty(max(shapes.values()), dtype=dtype, device="meta", requires_grad=True)
    loss = torch.empty((), device="meta", requires_grad=True)
    pp = layout.pp
    # Given shapes, a stage does not probe for them with a pass that would add to the gradients.
    chunks = [
        _TrimmedStage(
            list(rows.values()),
            _ModelChunk(stage, virtual_stage, rows, layout),
            virtual_stage * pp.size + pp.rank,
            layout.virtual_stages * pp.size,
            layout.device,
            input_args=indices[:1] if layout.starts_model(virtual_stage) else buffer,
            output_args=loss if layout.ends_model(virtual_stage) else buffer,
            group=pp.group,
        )
        for virtual_stage in range(layout.virtual_stages)
    ]
    options: dict[str, Any] = {"loss_fn": lambda result, _: result, "scale_grads": False}
    schedule: Schedule1F1B | ScheduleInterleaved1F1B
    if layout.virtual_stages > 1:
        schedule = ScheduleInterleaved1F1B([*chunks], len(indices), **options)
    else:
        schedule = Schedule1F1B(chunks[0], len(indices), **options)
    inputs = [indices] if pp.is_first else []
    schedule.step(*inputs, index=indices, target=indices, return_outputs=False)


class _ModelChunk(nn.Module):
    """Takes a micro-batch's rows out of the buffer that it receives, and returns them in one of the same shape."""

    def __init__(self, stage: Stage, virtual_stage: int, rows: Mapping[int, int], layout: Layout) -> None:
        super().__init__()
        self.stage = stage
        self.virtual_stage = virtual_stage
        self.rows = rows
        self.layout = layout

    def forward(self, incoming: Tensor, index: Tensor) -> Tensor:
        rows = self.rows[int(index)]
        spare = max(self.rows.values()) - rows
        if self.layout.starts_model(self.virtual_stage):
            output = self.stage(int(index), self.virtual_stage, None)
        else:
            output = self.stage(int(index), self.virtual_stage, incoming[:rows] if spare else incoming)
        if spare and not self.layout.ends_model(self.virtual_stage):
            return F.pad(output, (0, 0, 0, spare))
        return output


class _TrimmedStage(PipelineStage):
    """Sends and receives only the rows that a micro-batch has. Nothing reads the rest of a buffer."""

    def __init__(self, rows: list[int], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rows = rows

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        return self._trimmed(super().get_fwd_recv_ops(fwd_chunk_id), fwd_chunk_id)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        return self._trimmed(super().get_fwd_send_ops(fwd_chunk_id), fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        return self._trimmed(super().get_bwd_recv_ops(bwd_chunk_id), bwd_chunk_id)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        return self._trimmed(super().get_bwd_send_ops(bwd_chunk_id), bwd_chunk_id)

    def _trimmed(self, transfers: list[P2POp], place_in_call: int) -> list[P2POp]:
        for transfer in transfers:
            transfer.tensor = transfer.tensor.detach()[: self.rows[place_in_call]]
        return transfers
