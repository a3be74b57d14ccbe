"""Routing in Triton. One kernel chooses experts or reads them, weighs them, and has the backward pass too."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpt_kernels.operands import ceil_div, needs_grad, power_of_two
from mpt_kernels.overlap import await_previous, early_launch
from mpt_kernels.routing.rule import SIGMOID_EPSILON, RoutingRule

# A program has one warp for each of its tokens.
BLOCK_TOKENS = 4
EPSILON = tl.constexpr(SIGMOID_EPSILON)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
NO_LABEL = tl.constexpr(1 << 30)


@triton.jit
def _best(scores, is_open, labels, AXIS: tl.constexpr):
    """The highest open score along an axis, and the lowest label that has it."""
    peak = tl.max(tl.where(is_open, scores, float("-inf")), AXIS, keep_dims=True)
    return peak, tl.min(tl.where(is_open & (scores == peak), labels, NO_LABEL), AXIS, keep_dims=True)


@triton.jit
def _without_nan(scores):
    """NaN equals no peak, so it would never be chosen. It ranks first, as in torch's sort."""
    return tl.where(scores == scores, scores, float("inf"))


@triton.jit
def _in_best_groups(scores, is_open, expert, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Which experts stay open. The operands are `[tokens, groups, members]`."""
    first, first_expert = _best(scores, is_open, expert, 2)
    second, _ = _best(scores, is_open & (expert != first_expert), expert, 2)
    group_scores = _without_nan(first + second)
    group = tl.arange(0, scores.shape[1])[None, :, None]
    is_left = (group < GROUPS).broadcast_to(group_scores.shape)
    for _step in tl.static_range(TOP_GROUPS):
        is_left &= group != _best(group_scores, is_left, group, 1)[1]
    return is_open & ~is_left


# fmt: off
@triton.jit
def _choose(
    Logits, Bias, token, slot, SIGMOID: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_MEMBERS: tl.constexpr,
):
    group = tl.arange(0, BLOCK_GROUPS)[None, :, None]
    member = tl.arange(0, BLOCK_MEMBERS)[None, None, :]
    expert = group * (EXPERTS // GROUPS) + member
    exists = (group < GROUPS) & (member < EXPERTS // GROUPS)
    scores = tl.load(Logits + token[:, :, None] * EXPERTS + expert, exists, 0.0)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    if Bias is not None:
        scores += tl.load(Bias + expert, exists, 0.0)
    scores = _without_nan(scores)
    is_open = exists.broadcast_to(scores.shape)
    if TOP_GROUPS < GROUPS:
        is_open = _in_best_groups(scores, is_open, expert, GROUPS, TOP_GROUPS)

    scores = scores.reshape(token.shape[0], BLOCK_GROUPS * BLOCK_MEMBERS)
    is_open = is_open.reshape(token.shape[0], BLOCK_GROUPS * BLOCK_MEMBERS)
    expert = expert.reshape(1, BLOCK_GROUPS * BLOCK_MEMBERS)
    indices = tl.full((token.shape[0], slot.shape[1]), -1, tl.int32)
    for step in tl.static_range(TOP_K):
        _, chosen = _best(scores, is_open, expert, 1)
        indices = tl.where(slot == step, chosen, indices)
        is_open &= expert != chosen
    return indices


@triton.jit(do_not_specialize=["Indices", "tokens"])
def route_tokens(
    Logits, Bias, Indices, Grad, Out, tokens, scale,
    CHOOSE: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_MEMBERS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_SLOTS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, EARLY: tl.constexpr,
):
    """Writes the weights to `Out`. Given their gradient `Grad`, it writes the logits' gradient instead."""
    await_previous(EARLY)
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    is_token = token < tokens
    token = tl.minimum(token, tokens - 1)
    slot = tl.arange(0, BLOCK_SLOTS)[None, :]
    is_pair = is_token & (slot < TOP_K)
    expert = tl.arange(0, BLOCK_EXPERTS)[None, :]
    if CHOOSE:
        indices = _choose(
            Logits, Bias, token, slot, SIGMOID, EXPERTS, TOP_K, GROUPS, TOP_GROUPS, BLOCK_GROUPS, BLOCK_MEMBERS
        )
        tl.store(Indices + token * TOP_K + slot, indices, is_pair)
    else:
        indices = tl.load(Indices + token * TOP_K + slot, is_pair, 0).to(tl.int32)
    is_used = is_pair & (indices >= 0)

    # The host cannot check indices without a sync. One past the last expert gives NaN, not a stray read.
    chosen = tl.load(Logits + token * EXPERTS + indices, is_used & (indices < EXPERTS), float("nan"))
    chosen = tl.where(is_used, chosen, LOWEST)
    if SIGMOID:
        scores = tl.sigmoid(chosen)
        weights = scores
        if NORMALIZE:
            weights /= tl.sum(scores, 1, keep_dims=True) + EPSILON
    else:
        rivals = chosen if NORMALIZE else tl.load(Logits + token * EXPERTS + expert, expert < EXPERTS, LOWEST)
        peak = tl.max(rivals, 1, keep_dims=True)
        mass = tl.sum(tl.exp(rivals - peak), 1, keep_dims=True)
        weights = tl.exp(chosen - peak) / mass
    weights = tl.where(is_used, weights, 0.0)

    if Grad is None:
        tl.store(Out + token * TOP_K + slot, weights * scale, is_pair)
    else:
        # These are the gradients of the chosen scores' logarithms.
        d_chosen = tl.load(Grad + token * TOP_K + slot, is_used, 0.0) * scale * weights
        d_total = tl.sum(d_chosen, 1, keep_dims=True)
        d_logits = tl.zeros((BLOCK_TOKENS, BLOCK_EXPERTS), tl.float32)
        if NORMALIZE:
            d_chosen -= weights * d_total
        elif not SIGMOID:
            d_logits -= tl.exp(rivals - peak) / mass * d_total
        if SIGMOID:
            d_chosen *= 1 - scores
        d_logits += tl.sum(tl.where(indices[:, :, None] == expert[:, None, :], d_chosen[:, :, None], 0.0), 1)
        tl.store(Out + token * EXPERTS + expert, d_logits, is_token & (expert < EXPERTS))
# fmt: on


def route(logits: Tensor, rule: RoutingRule, bias: Tensor | None, indices: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights. The experts are chosen unless `indices` gives them."""
    logits = logits.contiguous()
    choose = indices is None
    indices = logits.new_empty(len(logits), rule.top_k, dtype=torch.int32) if indices is None else indices.contiguous()
    weights = _launch(logits, rule, bias, indices, choose, None)
    if needs_grad(logits):
        weights = _WithGradient.apply(logits, weights, indices, rule)
    return indices, weights


class _WithGradient(torch.autograd.Function):
    """Tells autograd how weights that are already computed depend on the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, weights: Tensor, indices: Tensor, rule: RoutingRule) -> Tensor:
        ctx.save_for_backward(logits, indices)
        ctx.rule = rule
        return weights.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, indices = ctx.saved_tensors
        return _launch(logits, ctx.rule, None, indices, False, grad.contiguous()), None, None, None


def _launch(
    logits: Tensor, rule: RoutingRule, bias: Tensor | None, indices: Tensor, choose: bool, grad: Tensor | None
) -> Tensor:
    tokens, experts = logits.shape
    groups, top_groups = (rule.groups, rule.top_groups) if choose and rule.limits_groups else (1, 1)
    out = logits.new_empty(indices.shape if grad is None else logits.shape)
    with torch.cuda.device_of(out):
        route_tokens[(ceil_div(tokens, BLOCK_TOKENS),)](
            logits, None if bias is None else bias.contiguous(), indices, grad, out, tokens, float(rule.scale),
            choose, rule.scoring == "sigmoid", rule.normalize, experts, rule.top_k,
            groups, top_groups, power_of_two(groups), power_of_two(experts // groups),
            power_of_two(experts), power_of_two(rule.top_k), BLOCK_TOKENS, num_warps=BLOCK_TOKENS, **early_launch(out),
        )  # fmt: skip
    return out
