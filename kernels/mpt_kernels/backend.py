"""The choice between an op's Triton kernel and its reference implementation in torch."""

import functools
import importlib.util
from typing import Literal

import torch

Backend = Literal["auto", "triton", "torch"]


def resolve_backend(backend: str, device: torch.device) -> Literal["triton", "torch"]:
    """`auto` is Triton on CUDA and torch elsewhere. A choice that cannot run is an error, never a fallback."""
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return "torch"
    if backend not in ("auto", "triton"):
        raise ValueError(f"Unknown kernels {backend!r}: choose auto, triton or torch.")
    _require_triton(device.type)
    return "triton"


@functools.cache
def _require_triton(device_type: str) -> None:
    if importlib.util.find_spec("triton") is None:
        raise ValueError("The Triton kernels need the triton package: install it, or choose the torch kernels.")
    import triton

    if device_type == "cpu" and not triton.knobs.runtime.interpret:
        raise ValueError(
            "The Triton kernels run on a CPU only under Triton's slow interpreter: "
            "set TRITON_INTERPRET=1, or choose the torch kernels."
        )


@functools.cache
def cuda_capability(device: torch.device) -> int:
    """The compute capability to pick tile sizes for: 80 on an A100, 90 on an H100.

    Call it as `backend.cuda_capability`, so that the compile check can replace it when there is no GPU.
    """
    if device.type != "cuda":
        return 80
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
