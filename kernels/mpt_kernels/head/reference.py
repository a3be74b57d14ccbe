"""The reference implementation of the passes over rows of logits. Below, `z = (logit - top) * scale`."""

import math
from collections.abc import Iterator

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


def divergence_sums(logits: Tensor, teacher: Tensor, terms: Tensor, real: int, scale: float, beta: float) -> Tensor:
    """Returns `[rows, 3]`: the terms of KL(p || q), KL(p || m) and KL(q || m) in the first `real` columns.

    p is the distribution of `logits`, q that of `teacher`, and m is `(1 - beta) p + beta q`. `terms` is `[rows, 4]`:
    the top logit and the log of the softmax's denominator, for p and then for q.
    """
    sums = logits.new_zeros(len(logits), 3, dtype=torch.float32)
    reverse, student_to_mixture, teacher_to_mixture = sums.unbind(1)
    for rows, log_p, log_q in _log2_probabilities(logits, teacher, terms, real, scale):
        if beta < 1:
            log_m = _log2_mixture(log_p, log_q, beta)
            student_to_mixture[rows] = (log_p.exp2() * (log_p - log_m)).sum(1)
            teacher_to_mixture[rows] = (log_q.exp2() * (log_q - log_m)).sum(1)
        log_ratio = torch.sub(log_p, log_q, out=log_q)
        reverse[rows] = log_ratio.mul_(log_p.exp2_()).sum(1)
    if beta == 1:
        student_to_mixture.copy_(reverse)
    return sums / LOG2_E


def divergence_gradients(
    logits: Tensor,
    teacher: Tensor,
    terms: Tensor,
    to_mixture: Tensor,
    real: int,
    scale: float,
    beta: float,
    out: Tensor,
) -> None:
    """Writes the divergence's gradient for `logits` to `out`. `to_mixture` is each row's whole KL(p || m).

    Before `scale`, it is `p - q` at beta 0, and otherwise `p (log p - log m - to_mixture)`, times `1 - beta` below 1.
    """
    out[:, real:] = 0
    factor = scale * (1 if beta == 1 else 1 - beta)
    for rows, log_p, log_q in _log2_probabilities(logits, teacher, terms, real, scale):
        if beta == 0:
            out[rows, :real] = log_p.exp2_().sub_(log_q.exp2_()).mul_(factor)
            continue
        log_ratio = torch.sub(log_p, _log2_mixture(log_p, log_q, beta), out=log_q)
        centred = torch.add(-factor * to_mixture[rows, None], log_ratio, alpha=factor / LOG2_E, out=log_ratio)
        out[rows, :real] = centred.mul_(log_p.exp2_())


def _log2_probabilities(
    logits: Tensor, teacher: Tensor, terms: Tensor, real: int, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields slices of the rows, with log2 p and log2 q in scratch space."""
    for rows, scratch in row_pieces(len(logits), real, logits.device, buffers=2):
        for source, pair, z in zip((logits, teacher), terms[rows].split(2, dim=1), scratch, strict=True):
            top, log_mass = pair.split(1, dim=1)
            z.copy_(source[rows, :real]).sub_(top)
            torch.add(-LOG2_E * log_mass, z, alpha=scale * LOG2_E, out=z)
        yield rows, scratch[0], scratch[1]


def _log2_mixture(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return log_q if beta else log_p
    return torch.logaddexp2(log_p + math.log2(1 - beta), log_q + math.log2(beta))
