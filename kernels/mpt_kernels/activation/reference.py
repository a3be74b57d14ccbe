"""The reference implementations of SwiGLU and bias + GELU."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

# The tanh form of GELU equals x * sigmoid(LINEAR * x + CUBIC * x**3), and a CPU's sigmoid is far faster than its tanh.
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR
# Chunks of this size per thread keep the fp32 temporaries in the CPU's cache.
CHUNK_ELEMENTS = 1 << 18


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate).mul_(up)


def swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    d_gate_up = gate_up.new_empty(gate_up.shape)
    gate, up = gate_up.chunk(2, 1)
    d_gate, d_up = d_gate_up.chunk(2, 1)
    torch.mul(F.silu(gate), grad, out=d_up)
    torch.mul(grad, up, out=d_gate)
    torch.ops.aten.silu_backward.grad_input(d_gate, gate, grad_input=d_gate)
    return d_gate_up


def bias_gelu(x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    if not tanh:
        return F.gelu(x if bias is None else (x + bias).to(x.dtype))
    out = x.new_empty(x.shape)
    for x_rows, out_rows in _chunks(x, out):
        z = _biased(x_rows, bias)
        out_rows.copy_(_gate(z).mul_(z))
    return out


def bias_gelu_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, tanh: bool, for_bias: bool
) -> tuple[Tensor, Tensor | None]:
    if tanh:
        dx = x.new_empty(x.shape)
        for x_rows, dx_rows in _chunks(x, dx):
            z = _biased(x_rows, bias)
            gate = _gate(z)
            slope = _odd_cubic(z, 3 * CUBIC)
            # lerp gives gate + gate * (1 - gate) * slope in one pass.
            dx_rows.copy_(gate.lerp_(z.new_ones(()), slope.mul_(gate)))
        dx.mul_(grad)
    else:
        dx = torch.ops.aten.gelu_backward.default(grad, x if bias is None else (x + bias).to(x.dtype))
    return dx, dx.sum(0) if for_bias else None


def _chunks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    x = tensors[0]
    if x.numel() <= CHUNK_ELEMENTS or not x.is_cpu:
        return (tensors,)
    rows = max(1, CHUNK_ELEMENTS * torch.get_num_threads() // x.shape[1])
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.float() if bias is None else x.to(torch.float32, copy=True).add_(bias)


def _odd_cubic(z: Tensor, cubic: float) -> Tensor:
    """`LINEAR * z + cubic * z**3`."""
    return torch.addcmul(z.new_full((), LINEAR), z, z, value=cubic).mul_(z)


def _gate(z: Tensor) -> Tensor:
    return _odd_cubic(z, CUBIC).sigmoid_()
