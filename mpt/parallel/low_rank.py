"""A frozen linear with LoRA's factors, as one step of autograd.

A small model's LoRA update has little arithmetic for its many launches. This takes fewer of them than autograd
does for the same three matmuls.
"""

from typing import Any

import torch
from torch import Tensor

from mpt.parallel.functions import add_low_rank
from mpt_kernels.matmul import add_product
from mpt_kernels.packed import inference_linear


def block_diagonal(up: Tensor, mask: Tensor | None) -> Tensor:
    """Spreads `up` over the columns of each group of projections, so that one matmul serves all the groups."""
    return up if mask is None else (up[:, None] * mask).flatten(1)


def adapted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """The factors' gradients are added to their `main_grad`. The weight and the bias get none."""
    return _AdaptedLinear.apply(x, weight, bias, down, up, mask, scale)


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        mask: Tensor | None,
        scale: float,
    ) -> Tensor:
        low = inference_linear(x, down, None)
        spread_up = block_diagonal(up, mask)
        ctx.save_for_backward(x, low, spread_up)
        ctx.parameters = weight, down, up
        ctx.mask = mask
        ctx.scale = scale
        return add_low_rank(inference_linear(x, weight, bias), low, spread_up, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, spread_up = ctx.saved_tensors
        weight, down, up = ctx.parameters
        grad_up = grad.T @ low
        if ctx.mask is not None:
            grad_up = (grad_up.unflatten(1, (-1, up.shape[1])) * ctx.mask).sum(1)
        up.main_grad.add_(grad_up, alpha=ctx.scale)
        # With a `beta` of 0, the first argument only gives the shape.
        grad_low = torch.addmm(low, grad, spread_up, beta=0, alpha=ctx.scale)
        add_product(down.main_grad, grad_low.T, x)
        grad_x = (grad @ weight).addmm_(grad_low, down) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, None, None, None, None
