"""The activations between an MLP's matmuls. They save only their inputs for the backward pass."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mpt_kernels.activation import reference
from mpt_kernels.backend import resolve_backend
from mpt_kernels.operands import needs_grad

__all__ = ["bias_gelu", "swiglu"]


def swiglu(gate_up: Tensor, *, backend: str = "auto") -> Tensor:
    """`silu(gate) * up`, where each row of `gate_up [tokens, 2 * width]` holds the gate first."""
    if gate_up.dim() != 2 or gate_up.shape[1] % 2:
        raise ValueError(f"gate_up must be [tokens, 2 * width], not {list(gate_up.shape)}.")
    ops = _ops(backend, gate_up)
    return _SwiGLU.apply(ops, gate_up) if needs_grad(gate_up) else ops.swiglu(gate_up)


def bias_gelu(x: Tensor, bias: Tensor | None, *, approximate: str, backend: str = "auto") -> Tensor:
    """`gelu(x + bias)` for `x [tokens, width]`. `approximate` is "tanh" or "none", as in torch."""
    if x.dim() != 2 or (bias is not None and bias.shape != x.shape[1:]):
        raise ValueError(f"x must be [tokens, width], with a bias of that width; x is {list(x.shape)}.")
    if approximate not in ("tanh", "none"):
        raise ValueError(f"Unknown GELU approximation {approximate!r}: choose tanh or none.")
    ops = _ops(backend, x)
    tanh = approximate == "tanh"
    return _BiasGELU.apply(ops, x, bias, tanh) if needs_grad(x, bias) else ops.bias_gelu(x, bias, tanh)


def _ops(backend: str, x: Tensor) -> ModuleType:
    """The module that implements the ops. Triton is imported only if it is chosen."""
    if resolve_backend(backend, x.device) == "torch":
        return reference
    from mpt_kernels.activation import kernel

    return kernel


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: ModuleType, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.ops = ops
        return ops.swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.ops.swiglu_backward(grad, *ctx.saved_tensors)


class _BiasGELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: ModuleType, x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
        ctx.save_for_backward(x, bias)
        ctx.ops, ctx.tanh = ops, tanh
        return ops.bias_gelu(x, bias, tanh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, bias = ctx.saved_tensors
        dx, d_bias = ctx.ops.bias_gelu_backward(grad, x, bias, ctx.tanh, for_bias=ctx.needs_input_grad[2])
        return None, dx, d_bias, None
