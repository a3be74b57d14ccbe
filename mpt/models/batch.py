"""What a forward pass needs to know about its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from mpt.models.dropout import Dropout
from mpt.parallel.axis import Axis
from mpt.parallel.context import own_run
from mpt_kernels.attention import AttentionPlan
from mpt_kernels.decode import PageTables
from mpt_kernels.movable import Stored
from mpt_kernels.recurrence import RecurrentPlan

if TYPE_CHECKING:
    from mpt.models.layers.router import Router

LayerCache = tuple[Stored, Stored]
"""What a layer keeps when generating. In a CUDA graph the tensors are `Movable`."""


class Routing(Protocol):
    """Stands between a pass's routers and their experts, to record, replay or count the routes."""

    def route(self, router: "Router", logits: Tensor, depth: int, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns what `router.route` does. With `rows`, the logits are those of only these rows of the batch."""


@dataclass(frozen=True)
class TokenBatch:
    """T packed tokens. Every pipeline stage and TP rank holds all of them."""

    ids: Tensor
    positions: Tensor
    visibility: AttentionPlan | PageTables
    sequence_parallel: bool = False
    """Splits the rows over TP between the matmuls, so TP must divide T. Any pass that trains does this."""
    is_decoding: bool = False
    """A decode step, in which the host may not wait for the device. All replicas of an EP group have T rows."""
    cache: Sequence[LayerCache] = ()
    """For each of this stage's layers, when generating: key and value pages, or convolution inputs and states."""
    slots: Tensor | None = None
    """Where each token's key and value are written in the cache."""
    earlier_slots: Tensor | None = None
    """Cached tokens that come before the first row, when a long prompt is read in chunks."""
    dropout: Dropout | None = None
    read_rows: Tensor | None = None
    """The only rows of the model's result that will be read, each named once. The others may come out as zeros."""
    routing: Routing | None = None
    views: Mapping[int, "TokenBatch"] = field(default_factory=dict)
    """What the layers at these indices get in place of this batch. Windowed layers have pages of their own."""
    state_slots: Tensor | None = None
    """`[rounds, T]` in a decode step: the slot of each row's recurrent state, in the one round in which it is live.

    A negative slot changes nothing. Drafted tokens need further rounds, since each continues from the row before it.
    """
    state_sources: Tensor | None = None
    """The slot from which each row reads its state, if that can differ from the one that it writes."""
    recurrent_plans: Mapping[int, RecurrentPlan] = field(default_factory=dict)
    """In prefill, the plan that reads and writes the slots, for each width of a convolution."""
    cp: Axis = field(default_factory=Axis)
    """The ranks that each hold T rows of a longer batch, in order. Only `visibility` covers the rows of them all."""

    @staticmethod
    def packed(
        ids: np.ndarray, positions: np.ndarray, end: np.ndarray, device: torch.device, cp: Axis | None = None
    ) -> "TokenBatch":
        cp = cp or Axis()
        plan = AttentionPlan(end, positions, device)
        own_ids, own_positions = (upload(own_run(each, cp), device) for each in (ids, positions))
        return TokenBatch(own_ids, own_positions, plan, sequence_parallel=True, cp=cp)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
