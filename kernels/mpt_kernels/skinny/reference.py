"""The reference implementation of the skinny matmul."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt_kernels.activation import swiglu
from mpt_kernels.norm import add_norm
from mpt_kernels.skinny.operands import NO_GROUP, InputNorm, LowRank


def skinny_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: InputNorm | None, lora: LowRank | None, gated: bool
) -> tuple[Tensor, Tensor]:
    total = x
    if norm is not None:
        x, total = apply_norm(x, norm, "torch")
    output = F.linear(x, weight, bias)
    if lora is not None:
        output = output + lora.scale * _low_rank_product(x, lora)
    return swiglu(output, backend="torch") if gated else output, total


def apply_norm(x: Tensor, norm: InputNorm, backend: str) -> tuple[Tensor, Tensor]:
    residual, weight, eps, zero_centered = norm
    return add_norm(x, residual, weight, None, eps=eps, rms=True, zero_centered=zero_centered, backend=backend)


def _low_rank_product(x: Tensor, lora: LowRank) -> Tensor:
    lows = F.linear(x, lora.lora_A).split(lora.rank, 1)
    products = [
        x.new_zeros(len(x), len(up)) if group == NO_GROUP else F.linear(lows[group], up)
        for group, up in zip(lora.groups, lora.lora_B.split(list(lora.widths)), strict=True)
    ]
    return torch.cat(products, 1)
