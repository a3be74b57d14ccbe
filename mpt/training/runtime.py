"""Choices that depend on the machine."""

import ctypes
import platform
import resource
import sys

import torch

from mpt.errors import UsageError
from mpt_kernels.backend import resolve_backend
from mpt_kernels.packed import has_native_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_precision(precision: str, device: torch.device) -> str:
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if has_native_bf16() else "fp32"


def choose_kernels(kernels: str, device: torch.device) -> str:
    try:
        return resolve_backend(kernels, device)
    except ValueError as error:
        raise UsageError(f"kernels={kernels}: {error}") from None


def keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the kernel, and the next one then pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
