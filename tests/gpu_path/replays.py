"""Stands in for CUDA graphs on a CPU: a replay runs the function again, and fails if a graph would have differed."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import KernelInterface

from tests.gpu_path.host_syncs import tensors_in


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()


class Trace(TorchDispatchMode):
    """Every op and Triton launch with its arguments, and the addresses of the memory that they did not allocate."""

    def __init__(self, function):
        super().__init__()
        self.calls, self.addresses = [], set()
        self._allocated = {}  # Holds the tensors, so that no address is used twice.
        with mock.patch.object(KernelInterface, "__getitem__", lambda *call: self._launcher(*call)), self:
            function()
        self._allocated.clear()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        # This op only announces a tensor made from host data.
        known = () if op is torch.ops.aten.lift_fresh.default else set(map(_storage, tensors_in(args, kwargs)))
        self._allocated |= {_storage(each): each for each in tensors_in(result) if _storage(each) not in known}
        self._note(op, args, kwargs)
        return result

    def _launcher(self, kernel, grid):
        def launch(*args, **kwargs):
            with _disable_current_modes():
                self._note(kernel.fn.__name__, grid, args, kwargs)
                kernel.run(*args, grid=grid, warmup=False, **kwargs)

        return launch

    def _note(self, *call):
        self.calls.append(tree_map_only(torch.Tensor, self._describe, call))

    def _describe(self, tensor):
        is_outside = _storage(tensor) not in self._allocated and tensor.numel() > 0
        if is_outside:
            self.addresses.add(_storage(tensor))
        return is_outside and tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype


class CheckedGraph:
    """The reference implementations plan on the host, so `same_calls` holds only for the Triton kernels.

    They also read the cache without its table of places, so `exempt` lists the tensors that may move for them.
    """

    def __init__(self, function, same_calls, exempt=list):
        self.function, self.same_calls, self.first, self.replays = function, same_calls, None, 0
        self.exempt = exempt

    def __call__(self):
        trace = Trace(self.function)
        trace.addresses -= set(map(_storage, self.exempt()))
        self.first = self.first or trace
        self.replays += 1
        assert trace.addresses == self.first.addresses, "a captured address changed"
        assert not self.same_calls or trace.calls == self.first.calls, "a captured argument changed"
