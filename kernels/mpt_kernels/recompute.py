"""Autograd for an op written in plain torch, which keeps only the op's inputs between the two passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpt_kernels.operands import needs_grad


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which the backward pass runs again. Unlike torch's `checkpoint`, it imports no compiler."""
    return _Recomputed.apply(function, *inputs) if needs_grad(*inputs) else function(*inputs)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        inputs = [saved.detach().requires_grad_(need) for saved, need in zip(ctx.saved_tensors, needs, strict=True)]
        with torch.enable_grad():
            output = ctx.function(*inputs)
        grads = iter(torch.autograd.grad(output, [each for each in inputs if each.requires_grad], grad))
        return None, *(next(grads) if need else None for need in needs)
