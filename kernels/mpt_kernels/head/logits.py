"""The head's matmul, without the damage of rounding logits to 16 bits.

A GPU writes fp32 directly. A CPU cannot, and 16 bits are coarse far from zero, where GPT-2's logits lie. There the
matmul subtracts an estimate of each row's top logit before its one rounding, which leaves the likely tokens near zero.
"""

import torch
from torch import Tensor

from mpt_kernels.packed import shifted_product

# Tokenizers give the low ids to frequent tokens, so the best of these is seldom far below the best of all.
_PROBE_ROWS = 512
# A head this small is multiplied in fp32, which also keeps padding rows out of the probe.
_SMALL_HEAD_ROWS = 4 * _PROBE_ROWS


def logits_buffer(rows: int, weight: Tensor) -> Tensor:
    stays_narrow = weight.is_cpu and len(weight) > _SMALL_HEAD_ROWS
    return weight.new_empty(rows, len(weight), dtype=weight.dtype if stays_narrow else torch.float32)


def write_logits(hidden: Tensor, weight: Tensor, out: Tensor) -> Tensor | None:
    """Fills `out`, a `logits_buffer`. Returns the fp32 shift `[rows]` to add back, if one was subtracted."""
    if out.dtype != torch.float32:
        probe = torch.mm(hidden, weight[:_PROBE_ROWS].T, out=hidden.new_empty(len(hidden), _PROBE_ROWS))
        shift = probe.amax(1)
        shifted_product(hidden, weight, -shift[:, None], out)
        return shift.float()
    if weight.is_cpu or weight.dtype == torch.float32:
        torch.mm(hidden.float(), weight.float().T, out=out)
    else:
        torch.mm(hidden, weight.T, out_dtype=torch.float32, out=out)
    return None
