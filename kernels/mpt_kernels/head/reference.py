"""The reference implementation of the two passes over rows of logits. Below, `z = (logit - top) * scale`."""

import torch
from torch import Tensor

from mpt_kernels.vocabulary import LOG2_E, NO_LOGIT, row_pieces


def row_sums(logits: Tensor, real: int, scale: float, entropy: bool) -> Tensor:
    """Returns `[rows, 3]`: the top logit, the sum of `exp(z)` and the sum of `z exp(z)`, over the first `real` columns.

    Without `entropy`, the last sum is 0.
    """
    sums = logits.new_zeros(len(logits), 3, dtype=torch.float32)
    top, mass, moment = sums.unbind(1)
    if real == 0:
        top.fill_(NO_LOGIT)
        return sums
    # The entropy needs both z and exp(z). Without it, exp(z) overwrites z.
    for rows, scratch in row_pieces(len(logits), real, logits.device, buffers=2 if entropy else 1):
        z = scratch[0].copy_(logits[rows, :real])
        top[rows] = z.amax(1).clamp_min_(NO_LOGIT)
        z.sub_(top[rows, None]).mul_(scale * LOG2_E)
        exp = torch.exp2(z, out=scratch[-1])
        mass[rows] = exp.sum(1)
        if entropy:
            moment[rows] = z.mul_(exp).sum(1)
    moment /= LOG2_E
    return sums


def row_gradients(
    logits: Tensor, columns: Tensor, terms: Tensor, real: int, scale: float, entropy: bool, out: Tensor
) -> None:
    """Writes `exp(z) (base + slope z)` to `out`, and adds `spike` at each row's entry of `columns` unless that is -1.

    `terms` is `[rows, 4]`: top, base, slope, spike. Without `entropy` the slope is taken to be 0. Padding gets 0.
    """
    out[:, real:] = 0
    if real == 0:
        return
    top, base, slope, spike = terms.split(1, dim=1)
    slope = slope / LOG2_E
    spike = spike * (columns >= 0)[:, None]
    columns = columns.clamp_min(0)[:, None]
    for rows, scratch in row_pieces(len(logits), real, logits.device, buffers=2 if entropy else 1):
        z = scratch[0].copy_(logits[rows, :real]).sub_(top[rows]).mul_(scale * LOG2_E)
        gradient = torch.exp2(z, out=scratch[-1])
        if entropy:
            gradient *= z.mul_(slope[rows]).add_(base[rows])
        else:
            gradient *= base[rows]
        targets = columns[rows]
        gradient.scatter_(1, targets, gradient.gather(1, targets) + spike[rows])
        out[rows, :real] = gradient
