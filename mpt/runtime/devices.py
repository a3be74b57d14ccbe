"""Choices that depend on the machine."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Sequence

import torch

from mpt.config.run import TrainConfig
from mpt.errors import UsageError
from mpt.generation.cache import free_gpu_bytes
from mpt.models.footprint import saved_bytes
from mpt.models.gpt import GPTModel
from mpt.parallel.layout import Layout
from mpt_kernels.backend import resolve_backend
from mpt_kernels.packed import has_native_bf16

CPU_MICROBATCH_TOKENS, MOST_MICROBATCH_TOKENS = 2048, 16384
ACTIVATION_SHARE = 0.5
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


def choose_microbatch_tokens(train: TrainConfig, models: Sequence[GPTModel], layout: Layout) -> int:
    """A GPU runs a small model's kernels faster than Python issues them, unless each has many rows."""
    if layout.device.type != "cuda":
        return train.microbatch_tokens or CPU_MICROBATCH_TOKENS
    tokens = train.least_microbatch_tokens
    # If recomputation or offloading is on, assume that memory is tight.
    saves_memory = train.recompute or getattr(train, "offload", False)
    is_fused = all(model.kernels == "triton" for model in models)
    # A pipeline idles longer on larger micro-batches.
    if train.microbatch_tokens or layout.pp.size > 1 or saves_memory or not is_fused:
        return tokens
    token_bytes = max(sum(saved_bytes(model, block) for block in model.blocks) for model in models)
    room = ACTIVATION_SHARE * free_gpu_bytes(layout.device)
    while tokens < MOST_MICROBATCH_TOKENS and 2 * tokens * token_bytes <= room:
        tokens *= 2
    return min(layout.world.gather_objects(tokens))


def keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the kernel, and the next one then pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    # torch and oneDNN each keep code for 1,024 matmul shapes. With ragged batches, those split up the kept memory.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
