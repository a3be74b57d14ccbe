"""Buffers on the device that share one allocation, so that one upload fills them all."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mpt_kernels.operands import ceil_div

# Triton and cuBLAS choose their code by an address's alignment. This is as much as they look for.
ALIGNMENT = 256
NUMPY_TYPES = {torch.bool: np.bool_, torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}

HostArrays = Mapping[Tensor, np.ndarray]
"""For each buffer, the array on the host that will be copied into it."""


class JointBuffers:
    def __init__(self, buffers: Sequence[Tensor]) -> None:
        """Moves the buffers into the shared allocation, without their contents."""
        self._starts: dict[Tensor, int] = {}
        self.nbytes = 0
        for buffer in buffers:
            self._starts[buffer] = self.nbytes
            self.nbytes += ceil_div(buffer.nbytes, ALIGNMENT) * ALIGNMENT
        self._bytes = torch.zeros(self.nbytes, dtype=torch.uint8, device=buffers[0].device)
        for buffer, start in self._starts.items():
            buffer.set_(self._bytes.untyped_storage(), start // buffer.itemsize, buffer.shape, buffer.stride())

    @contextlib.contextmanager
    def filling(self) -> Iterator[HostArrays]:
        """Yields arrays of zeros, and then uploads them without waiting for the device."""
        # An earlier upload may still be queued. torch reuses its pinned memory only when that has been read.
        staging = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu", pin_memory=self._bytes.is_cuda)
        memory = staging.numpy()
        memory[:] = 0
        yield {
            buffer: np.ndarray(buffer.shape, NUMPY_TYPES[buffer.dtype], memory, start)
            for buffer, start in self._starts.items()
        }
        self._bytes.copy_(staging, non_blocking=True)
