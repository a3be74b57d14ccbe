"""Residual + norm in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    if not rms and weight.dtype == x.dtype:
        return F.layer_norm(total, weight.shape, weight, bias, eps), total
    wide = total.float()
    if not rms:
        wide = wide - wide.mean(-1, keepdim=True)
    scale = _inverse_rms(wide, eps)
    normed = (wide * scale if wide is total else wide.mul_(scale)).mul_(weight)
    return (normed if bias is None else normed.add_(bias)).to(x.dtype), total


def backward(
    d_normed: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    weight: Tensor,
    eps: float,
    rms: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    # In fp32 throughout: given 16-bit tensors, torch's CPU kernel sums the parameters' gradients in 16 bits too.
    wide, d_normed, weight = total.float().contiguous(), d_normed.float().contiguous(), weight.float()
    mean = wide.new_zeros(*wide.shape[:-1], 1) if rms else wide.mean(-1, keepdim=True)
    scale = _inverse_rms(wide if rms else wide - mean, eps)
    dx, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward.default(
        d_normed, wide, weight.shape, mean, scale, weight, weight, (True, for_weight, for_bias)
    )
    if rms:
        # Only LayerNorm has a fused backward on CPU. At mean 0 it differs from RMSNorm's by one number a row.
        dx.add_((d_normed @ weight).unsqueeze_(-1).mul_(scale), alpha=1 / len(weight))
    dx = dx.to(total.dtype)
    return dx if d_total is None else dx.add_(d_total), d_weight, d_bias


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()
