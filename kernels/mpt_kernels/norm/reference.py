"""The reference implementation of residual + norm."""

import torch
import torch.nn.functional as F
from torch import Tensor


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    if zero_centered:
        weight = weight.float() + 1
    if not rms and weight.dtype == x.dtype:
        return F.layer_norm(total, weight.shape, weight, bias, eps), total
    wide = total.float()
    if not rms:
        wide = wide - wide.mean(-1, keepdim=True)
    scale = _inverse_rms(wide, eps)
    # `total` is returned too, so only a copy of it may be scaled in place.
    normed = wide * scale if wide is total else wide.mul_(scale)
    normed.mul_(weight)
    if bias is not None:
        normed.add_(bias)
    return normed.to(x.dtype), total


def backward(
    d_normed: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    weight: Tensor,
    eps: float,
    rms: bool,
    zero_centered: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    # Everything is cast to fp32. Given 16-bit tensors, torch's CPU kernel sums the parameters' gradients in 16 bits.
    wide = total.float().contiguous()
    d_normed = d_normed.float().contiguous()
    weight = weight.float() + 1 if zero_centered else weight.float()
    mean = wide.new_zeros(*wide.shape[:-1], 1) if rms else wide.mean(-1, keepdim=True)
    scale = _inverse_rms(wide if rms else wide - mean, eps)
    dx, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward.default(
        d_normed, wide, weight.shape, mean, scale, weight, weight, (True, for_weight, for_bias)
    )
    if rms:
        # Only LayerNorm has a fused backward on a CPU. With a mean of 0, it differs from RMSNorm's by one term per row.
        dx.add_((d_normed @ weight).unsqueeze_(-1).mul_(scale), alpha=1 / len(weight))
    dx = dx.to(total.dtype)
    if d_total is not None:
        dx.add_(d_total)
    return dx, d_weight, d_bias


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()
