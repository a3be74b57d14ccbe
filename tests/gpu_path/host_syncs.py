"""Catches what would make the host wait for a GPU, or put a tensor on the wrong device, with or without a GPU."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tools.compile_check.launches import record_launches

aten = torch.ops.aten


class DeviceFault(AssertionError):
    pass


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class StrictDevice(TorchDispatchMode):
    """Holds meta tensors to CUDA's rules. Alone, they accept CPU operands and blocking copies."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = tensors_in(args, kwargs)
        on_device = any(tensor.is_meta for tensor in tensors)
        if op is aten.copy_.default:
            self._check_copy(args[1].device, args[0].device, any(args[2:]))
        elif op is aten._to_copy.default:
            self._check_copy(args[0].device, kwargs.get("device") or args[0].device, kwargs.get("non_blocking"))
        elif on_device and _reads_values(op, args, kwargs):
            raise DeviceFault(f"sync: {op} needs values on the host")
        elif on_device and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise DeviceFault(f"wrong device: {op} has an operand on the CPU")
        return op(*args, **kwargs)

    @staticmethod
    def _check_copy(source, target, non_blocking):
        if source != target and (target.type == "cpu" or not non_blocking):
            raise DeviceFault(f"sync: a copy from {source} to {target}")


def _reads_values(op, args, kwargs):
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    sized_by_values = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return sized_by_values or torch.Tag.data_dependent_output in op.tags


@contextlib.contextmanager
def no_syncs(device):
    """On the meta device, yields the list of Triton launches."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield None
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    with record_launches() as launches, StrictDevice(), _copying_tensor_factory():
        yield launches
    for launch in launches:
        if not all(tensor.is_meta for tensor in tensors_in(launch.args, launch.kwargs)):
            raise DeviceFault(f"wrong device: {launch.name} has an operand on the CPU")


def _copying_tensor_factory():
    """`torch.tensor` skips the dispatcher on the meta device. This makes it copy, as it does to a GPU."""
    make = torch.tensor
    return mock.patch.object(torch, "tensor", lambda data, device=None, **rest: make(data, **rest).to(device))
