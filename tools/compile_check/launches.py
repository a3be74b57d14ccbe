"""Record Triton launches instead of running them, so that GPU code paths can be followed on the meta device."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from triton.runtime.jit import KernelInterface

from mpt_kernels import backend


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # Includes launch options such as num_warps.

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def arguments(self) -> dict[str, Any]:
        """Everything that was passed, by name."""
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs


@contextlib.contextmanager
def record_launches(capability: int = 90) -> Iterator[list[Launch]]:
    """Inside, `kernel[grid](...)` only appends to the list, and launchers see a GPU of this compute capability.

    Works with and without Triton's interpreter.
    """
    launches: list[Launch] = []

    def recorder(kernel: Any, grid: Any) -> Any:
        return lambda *args, **kwargs: launches.append(Launch(kernel, grid, args, kwargs))

    with (
        mock.patch.object(KernelInterface, "__getitem__", recorder),
        mock.patch.object(backend, "cuda_capability", lambda device: capability),
    ):
        yield launches
