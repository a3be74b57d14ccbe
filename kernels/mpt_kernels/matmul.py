"""Products of 16-bit matrices, summed in fp32."""

import torch
from torch import Tensor

# This bounds the size of the temporaries. Smaller pieces cost more, since each one lays out the second operand again.
_CPU_PIECE_ELEMENTS = 1 << 22
_CPU_MIN_PIECE_ROWS = 256


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b` for an fp32 `total`, outside autograd. A CPU rounds the product to the inputs' type first."""
    if total.dtype != torch.float32 or total.shape != (a.shape[0], b.shape[1]):
        raise ValueError(
            f"The total must be float32 of shape {(a.shape[0], b.shape[1])}, not {total.dtype} of {tuple(total.shape)}."
        )
    if a.numel() == 0 or b.numel() == 0:
        return
    with torch.no_grad():
        if a.dtype == torch.float32:
            total.addmm_(a, b)
        elif total.is_cuda:
            torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
        elif total.is_cpu:
            _add_in_pieces(total, a, b)
        else:  # The meta device of torch 2.11 has `out_dtype` for mm, but not for addmm.
            total += torch.mm(a, b, out_dtype=torch.float32)


def _add_in_pieces(total: Tensor, a: Tensor, b: Tensor) -> None:
    step = min(len(a), max(_CPU_MIN_PIECE_ROWS, _CPU_PIECE_ELEMENTS // b.shape[1] // 64 * 64))
    product = a.new_empty(step, b.shape[1])
    widened = total.new_empty(step, b.shape[1])
    for total_rows, a_rows in zip(total.split(step), a.split(step), strict=True):
        count = len(a_rows)
        piece = widened[:count]
        piece.copy_(torch.mm(a_rows, b, out=product[:count]))
        total_rows += piece
