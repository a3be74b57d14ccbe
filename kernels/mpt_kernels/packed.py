"""Packs weights ahead of time into the layout that oneDNN's bf16 matmul reads on a CPU.

Without this, every matmul packs its weight again, which takes half of a decode step.

The ops are those that torch's own compiler uses for frozen weights. Where they are missing, nothing is packed.
"""

import contextlib
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

_OPS = torch.ops.mkldnn
_TYPICAL_ROWS = 16
# With this many rows or more, even a single matmul saves more time than packing its weight takes.
_ROWS_WORTH_PACKING = 768


def can_pack(weight: Tensor) -> bool:
    has_ops = all(hasattr(_OPS, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    return weight.is_cpu and weight.dtype == torch.bfloat16 and has_ops and has_native_bf16()


def has_native_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def pack(weight: Tensor) -> Tensor:
    return _OPS._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


@contextlib.contextmanager
def reading(copies: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Within this context, `inference_linear` and `shifted_product` read each weight's packed copy.

    Nothing reads the copies outside it, so the weights can change there.
    """
    for weight, packed in copies.items():
        vars(weight)["packed"] = packed
    try:
        yield
    finally:
        for weight in copies:
            vars(weight).pop("packed", None)


def inference_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, with no gradient."""
    if (packed := getattr(weight, "packed", None)) is None:
        is_tall = x.is_cpu and x.numel() >= _ROWS_WORTH_PACKING * x.shape[-1]
        if not (is_tall and x.dtype == weight.dtype and can_pack(weight)):
            return F.linear(x, weight, bias)
        packed = pack(weight)
    if bias is not None:
        bias = bias.contiguous()
    return _OPS._linear_pointwise.default(x, packed, bias, "none", [], "")


def shifted_product(x: Tensor, weight: Tensor, shift: Tensor, out: Tensor) -> None:
    """Writes `x @ weight.T + shift` to `out`, and rounds only once. `shift` is `[rows, 1]`."""
    if (packed := getattr(weight, "packed", None)) is None:
        torch.addmm(shift, x, weight.T, out=out)
    else:
        out.copy_(shift)
        out.copy_(_OPS._linear_pointwise.binary(x, out, packed, None, "add"))
