"""Choices that depend on the machine."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Sequence

import torch

from mpt.config.run import RunConfig, TrainConfig
from mpt.errors import UsageError
from mpt.generation.cache import free_gpu_bytes
from mpt.models.footprint import saved_bytes
from mpt.models.gpt import GPTModel
from mpt.parallel.layout import Layout
from mpt_kernels.backend import resolve_backend
from mpt_kernels.packed import has_native_bf16

CPU_MICROBATCH_TOKENS = 2048
MOST_MICROBATCH_TOKENS = 16384
ACTIVATION_SHARE = 0.5
# These are glibc's numbers for two parameters of `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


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


def choose_microbatch_tokens(
    train: TrainConfig, models: Sequence[GPTModel], layout: Layout, lent_bytes: int = 0
) -> int:
    """Takes large micro-batches on a GPU with room, which runs small kernels faster than Python can launch them.

    An update needs `lent_bytes` of the memory that is free now, besides its activations.
    """
    if layout.device.type != "cuda":
        return train.microbatch_tokens or CPU_MICROBATCH_TOKENS
    if not (models and all(model.kernels == "triton" for model in models)):
        return train.least_microbatch_tokens
    tokens = largest_microbatch_tokens(train, models, layout, free_gpu_bytes(layout.device) - lent_bytes)
    return layout.world.reduce_objects(tokens, min)


def largest_microbatch_tokens(train: TrainConfig, models: Sequence[GPTModel], layout: Layout, free_bytes: float) -> int:
    """What one GPU with the Triton kernels would choose."""
    tokens = train.least_microbatch_tokens
    # If recomputation or offloading is on, assume that memory is tight.
    saves_memory = train.recompute or getattr(train, "offload", False)
    # A pipeline idles longer on larger micro-batches.
    if train.microbatch_tokens or layout.pp.size > 1 or saves_memory:
        return tokens
    token_bytes = max(sum(saved_bytes(model, block) for block in model.blocks) for model in models)
    room = ACTIVATION_SHARE * free_bytes * layout.cp.size
    while tokens < MOST_MICROBATCH_TOKENS and 2 * tokens * token_bytes <= room:
        tokens *= 2
    return tokens


def untested_warnings(config: RunConfig) -> list[str]:
    """A warning for each option in use that has never run on a GPU."""
    options = {"optim.implementation=apex": config.optim.implementation == "apex", "train.fp8=true": config.train.fp8}
    return [
        f"Warning: {option} has never run on a GPU. Test it here with: python tools/gpu_check.py --only library"
        for option, is_on in options.items()
        if is_on
    ]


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
    # macOS counts this in bytes, and Linux in KiB.
    units_per_gib = 2**30 if sys.platform == "darwin" else 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_gib
