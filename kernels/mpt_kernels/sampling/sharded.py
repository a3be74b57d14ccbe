"""Penalties, filters and the likeliest tokens of rows that are split over ranks, without gathering the rows.

A filter keeps the logits from some floor upwards. The ranks find that floor together, eight bits at a time: each
measures its own logits against 255 candidates, and the measures are summed. They are integers, so the floor is exactly
that of whole rows. The number of rounds and all shapes are fixed, and the host never waits.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt_kernels.sampling.filters import above_min_p, sort_descending
from mpt_kernels.sampling.penalties import Penalties, penalized
from mpt_kernels.vocabulary import NO_LOGIT, VocabShard

_DIGIT_BITS = 8
_MAGNITUDE = 2**31 - 1

Weigh = Callable[[Tensor, Tensor, Tensor], Tensor]
"""`filters.weights` or its kernel. Whole rows must be weighed by the same one, since the two can round differently."""


def kept_logits(
    logits: Tensor,
    positions: Tensor,
    scale: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    penalties: Penalties | None,
    shard: VocabShard,
    weigh: Weigh,
) -> Tensor:
    """This rank's logits after the penalties, with -inf for padding and for what the filters drop."""
    if penalties is not None:
        logits = _penalized(logits, positions, penalties, shard)
    kept = _without_padding(logits, shard)
    if min_p is not None or top_p is not None:
        top = shard.gather(kept.amax(1)).amax(0)
    if min_p is not None:
        kept = above_min_p(kept, top, scale, min_p)
    if top_k is None and top_p is None:
        return kept

    ordered = torch.empty_like(kept)
    sort_descending(torch.where(kept > NO_LOGIT, kept, NO_LOGIT), ordered)
    keys = _keys(ordered)
    floors = kept.new_full((len(kept), 1), -math.inf)
    if top_k is not None:
        k = top_k[:, None].long().clamp_max(shard.vocab_size)
        floors = torch.where(k > 0, _floors(keys, None, k, shard), floors)
    if top_p is not None:
        weights = weigh(ordered, top, scale).masked_fill_(ordered < floors, 0)
        running = F.pad(weights.cumsum_(1), (1, 0))
        p = top_p[:, None]
        total = shard.sum_(running[:, -1:].clone(memory_format=torch.contiguous_format))
        needed = (total.double() * p).ceil().long().clamp_min(1)
        floors = torch.where(p < 1, _floors(keys, running, needed, shard), floors)
    return kept.masked_fill_(kept < floors, -math.inf)


@torch.no_grad()
def top_logprobs(logits: Tensor, targets: Tensor, count: int, shard: VocabShard) -> tuple[Tensor, Tensor, Tensor]:
    """From fp32 `logits [B, V_local]`: the log-probs of `targets [B]`, and the log-probs and ids of the `count`
    likeliest tokens. Of equal logits, the lower id comes first.
    """
    logits = _without_padding(logits, shard)
    log_mass = shard.gather(logits.logsumexp(1)).logsumexp(0)
    columns = targets - shard.first
    is_own = (columns >= 0) & (columns < shard.width)
    own = logits.gather(1, columns.clamp(0, shard.width - 1)[:, None])[:, 0]
    target_logits = shard.sum_(torch.where(is_own, own, 0))

    # One integer holds a logit's key and its id, so no two are equal.
    ids = shard.first + torch.arange(shard.width, device=logits.device)
    entries = (_keys(logits).long() << 32) + ids
    candidates = entries.topk(min(count, shard.width), largest=False).values
    best = shard.gather(candidates).transpose(0, 1).flatten(1).topk(min(count, shard.vocab_size), largest=False).values
    return target_logits - log_mass, _logits_of(best >> 32) - log_mass[:, None], best & _MAGNITUDE


def _floors(keys: Tensor, running: Tensor | None, needed: Tensor, shard: VocabShard) -> Tensor:
    """`[B, 1]`: the highest logit from which the weights of all ranks add up to `needed`.

    `running[:, n]` is the weight of this rank's n highest logits. With None, each logit weighs 1.
    """
    digits = torch.arange(1, 1 << _DIGIT_BITS, device=keys.device)
    key = torch.full_like(needed, -(2**31))
    for shift in range(32 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = torch.searchsorted(keys, (key + (digits << shift)).int())
        totals = shard.sum_(counts if running is None else running.gather(1, counts))
        key += (totals < needed).sum(1, keepdim=True) << shift
    return _logits_of(key)


def _keys(logits: Tensor) -> Tensor:
    """An int32 for each logit, which rises as the logit falls. Adding zero turns -0 into 0."""
    bits = (logits + 0.0).view(torch.int32)
    return ~torch.where(bits < 0, bits ^ _MAGNITUDE, bits)


def _logits_of(keys: Tensor) -> Tensor:
    bits = ~keys.int()
    return torch.where(bits < 0, bits ^ _MAGNITUDE, bits).view(torch.float32)


def _without_padding(logits: Tensor, shard: VocabShard) -> Tensor:
    """A contiguous copy."""
    copy = logits.clone(memory_format=torch.contiguous_format)
    copy[:, shard.real :].fill_(-math.inf)
    return copy


def _penalized(logits: Tensor, positions: Tensor, penalties: Penalties, shard: VocabShard) -> Tensor:
    """The tokens of other ranks are sent to a spare column."""
    columns = penalties.tokens - shard.first
    columns = torch.where((columns >= 0) & (columns < shard.width), columns, shard.width)
    return penalized(F.pad(logits, (0, 1)), positions, penalties._replace(tokens=columns))[:, :-1]
