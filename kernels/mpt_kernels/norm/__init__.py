"""The residual addition and the LayerNorm or RMSNorm that follows it, as one op."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mpt_kernels.backend import resolve_backend
from mpt_kernels.norm import reference
from mpt_kernels.operands import needs_grad

__all__ = ["add_norm"]


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *,
    eps: float,
    rms: bool,
    zero_centered: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return `norm(total)` and `total = x + residual`, for `x` of shape `[tokens, size]` or `[tokens, heads, size]`.

    The statistics are computed in fp32 from the rounded total. Without a residual, the total is `x` itself.
    With `zero_centered` the gain is `1 + weight`, added in fp32, since 16 bits would lose the weight's last digits.
    """
    if x.dim() not in (2, 3) or weight.shape != x.shape[-1:] or (bias is not None and bias.shape != weight.shape):
        raise ValueError(f"x must be 2-D or 3-D, with weight and bias as long as its rows; x is {list(x.shape)}.")
    if residual is not None and (residual.shape != x.shape or residual.dtype != x.dtype):
        raise ValueError(
            f"The residual must be {x.dtype} {list(x.shape)}, not {residual.dtype} {list(residual.shape)}."
        )
    ops: ModuleType = reference
    if resolve_backend(backend, x.device) == "triton":
        from mpt_kernels.norm import kernel as ops
    if needs_grad(x, residual, weight, bias):
        normed, total = _AddNorm.apply(ops, x, residual, weight, bias, eps, rms, zero_centered)
    else:
        normed, total = ops.forward(x, residual, weight, bias, eps, rms, zero_centered)
    return normed, x if residual is None else total


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ops: ModuleType,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        rms: bool,
        zero_centered: bool,
    ) -> tuple[Tensor, Tensor | None]:
        normed, total = ops.forward(x, residual, weight, bias, eps, rms, zero_centered)
        ctx.save_for_backward(total, weight)
        ctx.ops = ops
        ctx.settings = (eps, rms, zero_centered)
        ctx.set_materialize_grads(False)
        return normed, None if residual is None else total

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor | None, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        for_residual, for_weight, for_bias = ctx.needs_input_grad[2:5]
        if d_normed is None:
            dx, d_weight, d_bias = d_total, None, None
        else:
            total, weight = ctx.saved_tensors
            dx, d_weight, d_bias = ctx.ops.backward(
                d_normed, d_total, total, weight, *ctx.settings, for_weight, for_bias
            )
        d_residual = dx if for_residual else None
        return None, dx, d_residual, d_weight, d_bias, None, None, None
