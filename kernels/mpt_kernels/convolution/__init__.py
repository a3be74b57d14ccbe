"""The causal depthwise convolution and its SiLU, over packed rows and as a decode step.

`weight` is `[channels, width]`, and its last column multiplies the row itself. `windows` is a pool
`[slots, width - 1, channels]` of each sequence's last inputs, oldest first, in the inputs' type.
"""

from types import ModuleType

import torch
from torch import Tensor

from mpt_kernels.backend import resolve_backend
from mpt_kernels.convolution import reference
from mpt_kernels.movable import Stored, tensor_of
from mpt_kernels.operands import needs_grad
from mpt_kernels.recurrence import RecurrentPlan
from mpt_kernels.slots import check_pool, check_slots, select_rows

__all__ = ["causal_conv", "causal_conv_step"]


def causal_conv(
    x: Tensor, weight: Tensor, plan: RecurrentPlan, *, windows: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """`silu` of the convolution of `x [rows, channels]` along each row's own path. Zeros come before a root.

    A plan with slots reads and writes them in `windows`.
    """
    _check(x, weight, windows)
    if weight.shape[1] != plan.width:
        raise ValueError(f"The plan is for a convolution of width {plan.width}, not {weight.shape[1]}.")
    plan.check(x, windows, needs_grad(x, weight))
    if windows is not None and len(plan.read_slots):
        x = torch.cat((x, windows[plan.read_slots].flatten(0, 1)))
    if windows is not None and len(plan.write_slots):
        taps = plan.written_taps
        windows.index_copy_(0, plan.write_slots, select_rows(taps >= 0, x[taps], 0.0))
    return _ops(backend, x).convolve(x, weight, plan)


def causal_conv_step(
    x: Tensor, weight: Tensor, windows: Stored, slots: Tensor, *, sources: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """One token per row of `x [rows, channels]`, which is shifted into the row's window in place. It has no gradient.

    No two rows may name one slot. A row with a negative slot changes nothing, and its result is zero. With `sources`,
    a row starts from the window in that slot, which no other row may write.
    """
    _check(x, weight, tensor_of(windows))
    check_slots(slots, sources, x)
    if needs_grad(x, weight):
        raise ValueError("A decode step has no gradient: call it under torch.no_grad().")
    return _ops(backend, x).step(x, weight, windows, slots, sources)


def _check(x: Tensor, weight: Tensor, windows: Tensor | None) -> None:
    if x.dim() != 2 or weight.dim() != 2 or len(weight) != x.shape[1] or weight.shape[1] < 2:
        raise ValueError(
            "x must be [rows, channels] and weight [channels, width of 2 or more], "
            f"not {list(x.shape)} and {list(weight.shape)}."
        )
    if windows is not None:
        check_pool(windows, "windows", (weight.shape[1] - 1, len(weight)), x.dtype, x.device)


def _ops(backend: str, x: Tensor) -> ModuleType:
    if resolve_backend(backend, x.device) == "torch":
        return reference
    from mpt_kernels.convolution import kernel

    return kernel
