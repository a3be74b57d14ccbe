"""The reference implementation of the causal convolution."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt_kernels.movable import Stored, tensor_of
from mpt_kernels.recompute import recomputed
from mpt_kernels.recurrence import RecurrentPlan
from mpt_kernels.slots import read_slots, select_rows, write_slots


def convolve(x: Tensor, weight: Tensor, plan: RecurrentPlan) -> Tensor:
    return recomputed(functools.partial(_convolve, taps=plan.taps), x, weight)


def _convolve(x: Tensor, weight: Tensor, taps: Tensor) -> Tensor:
    # A missing input is -1, and reads the row of zeros that is put first.
    padded = F.pad(x.float(), (0, 0, 1, 0))
    total = padded.new_zeros(())
    for rows, factors in zip(taps.T + 1, weight.float().T.contiguous(), strict=True):
        # Of torch's gathers, only this one sums its gradient in a fixed order on every device.
        total = torch.addcmul(total, F.embedding(rows, padded), factors)
    return F.silu(total).to(x.dtype)


def step(x: Tensor, weight: Tensor, windows: Stored, slots: Tensor, sources: Tensor | None) -> Tensor:
    windows = tensor_of(windows)
    inputs = torch.cat((read_slots(windows, slots if sources is None else sources), x[:, None]), 1)
    write_slots(windows, slots, inputs[:, 1:])
    total = (inputs.float() * weight.T.contiguous()).sum(1)
    return select_rows(slots >= 0, F.silu(total), 0.0).to(x.dtype)
