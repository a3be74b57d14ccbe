"""The head's matmul, computed so that logits lose little precision with 16-bit weights.

A GPU writes fp32 logits directly. A CPU has to round them to 16 bits, which is coarse for values far from zero, such as
GPT-2's logits. So on a CPU the matmul subtracts an estimate of each row's top logit before it rounds. The logits of the
likely tokens are then near zero, where 16 bits are precise.
"""

import torch
from torch import Tensor

from mpt_kernels.packed import shifted_product

# The estimate is the top logit among this many of the lowest ids. Tokenizers give those ids to frequent tokens, so it
# is seldom far below the top logit of all.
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
