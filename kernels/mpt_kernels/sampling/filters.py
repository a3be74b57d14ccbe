"""The reference implementation of top-k and top-p over whole rows of logits, and min-p for every backend."""

import math

import torch
from torch import Tensor

from mpt_kernels.vocabulary import LOG2_E, row_pieces

# Weights are summed as integers, in units of 2^-40 of the largest, so that the order of addition cannot matter.
WEIGHT_BITS = 40


def above_min_p(logits: Tensor, top: Tensor, scale: Tensor, min_p: Tensor) -> Tensor:
    """Sets to -inf the logits whose probability is below `min_p` times that of the row's highest, which is `top`."""
    floors = top + min_p.log() / scale
    return logits.masked_fill(logits < floors[:, None], -math.inf)


def weights(logits: Tensor, top: Tensor, scale: Tensor) -> Tensor:
    """Each logit's probability relative to that of its row's `top`, as an int64."""
    return (logits - top[:, None]).mul_(scale[:, None] * LOG2_E).exp2_().mul_(2.0**WEIGHT_BITS).long()


def filtered(logits: Tensor, scale: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Applies top-k and then top-p, and sets the dropped logits to -inf. Ties with the last kept token are kept."""
    count, width = logits.shape
    # A row's floor is the smallest logit that it keeps.
    floors = logits.new_full((count, 1), -math.inf)
    for rows, (ordered,) in row_pieces(count, width, logits.device, buffers=1):
        sort_descending(logits[rows], ordered)
        if top_k is not None:
            k = top_k[rows, None].long()
            floors[rows] = ordered.gather(1, torch.where(k > 0, k.clamp_max(width), width) - 1)
        if top_p is not None:
            running = weights(ordered, ordered[:, 0], scale[rows]).masked_fill_(ordered < floors[rows], 0).cumsum_(1)
            p = top_p[rows, None]
            needed = (running[:, -1:].double() * p).ceil().long()
            last = torch.searchsorted(running, needed).clamp_max(width - 1)
            floors[rows] = torch.where(p < 1, ordered.gather(1, last), floors[rows])
    return logits.masked_fill(logits < floors, -math.inf)


def sort_descending(logits: Tensor, out: Tensor) -> None:
    if logits.is_cpu:  # numpy's vectorised sort keeps no indices, and is many times faster than torch's.
        torch.neg(logits, out=out).numpy().sort()
        out.neg_()
    else:
        out.copy_(logits.sort(descending=True).values)
