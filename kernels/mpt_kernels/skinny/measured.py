"""The problems on which a GPU has shown the skinny matmul faster than the separate ops, in bf16.

`python kernels/benchmarks/tune_skinny.py` prints the entries for the GPU that it runs on. No GPU has run it yet.
"""

import functools

import torch

from mpt_kernels.skinny.tiling import Problem, Tiling

FASTER: dict[str, dict[Problem, Tiling]] = {}
"""By the GPU's name."""


def measured_tilings(device: torch.device, dtype: torch.dtype) -> dict[Problem, Tiling]:
    """The keys are each problem's `bucket`."""
    return FASTER.get(_device_name(device), {}) if FASTER and dtype == torch.bfloat16 else {}


@functools.cache
def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
