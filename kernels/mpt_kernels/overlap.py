"""Lets a kernel be launched while the one before it still runs, on Hopper and later (programmatic dependent launch).

A decode step is hundreds of kernels of a few microseconds each, so the gaps between them are much of its time.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from mpt_kernels import backend


@triton.jit
def await_previous(EARLY: tl.constexpr) -> None:
    """Every program must call this before it touches memory or returns."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


def early_launch(operand: Tensor) -> dict[str, bool]:
    """The launch options of a kernel that calls `await_previous`."""
    return {"EARLY": True, "launch_pdl": True} if backend.cuda_capability(operand.device) >= 90 else {"EARLY": False}
