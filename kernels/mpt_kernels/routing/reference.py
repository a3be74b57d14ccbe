"""The reference implementation of routing. Autograd gives its gradient."""

import torch
from torch import Tensor

from mpt_kernels.routing.rule import SIGMOID_EPSILON, RoutingRule


def choose(logits: Tensor, rule: RoutingRule, bias: Tensor | None) -> Tensor:
    # A softmax keeps the logits' order, and could only add ties by rounding.
    scores = logits if rule.scoring == "softmax" else logits.sigmoid()
    if bias is not None:
        scores = scores + bias.detach()
    if rule.limits_groups:
        by_group = scores.unflatten(1, (rule.groups, -1))
        best_groups = _highest(by_group.topk(2).values.sum(2), rule.top_groups)
        is_closed = scores.new_ones(by_group.shape[:2], dtype=torch.bool).scatter_(1, best_groups, False)
        scores = by_group.masked_fill(is_closed[:, :, None], -torch.inf).flatten(1)
    return _highest(scores, rule.top_k).int()


def weigh(logits: Tensor, indices: Tensor, rule: RoutingRule) -> Tensor:
    is_padding = indices < 0
    columns = indices.long().clamp(min=0)
    if rule.scoring == "softmax" and not rule.normalize:
        weights = logits.softmax(1).gather(1, columns)
    else:
        # The lowest finite number stands for minus infinity, so that a row of padding makes no NaN.
        chosen = logits.gather(1, columns).masked_fill(is_padding, torch.finfo(logits.dtype).min)
        weights = chosen.softmax(1) if rule.scoring == "softmax" else chosen.sigmoid()
    if rule.scoring == "sigmoid" and rule.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + SIGMOID_EPSILON)
    return weights.masked_fill(is_padding, 0) * rule.scale


def _highest(scores: Tensor, count: int) -> Tensor:
    """Unlike `topk`, a stable sort breaks ties in the same way on every device."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
