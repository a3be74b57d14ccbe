"""Launches the delta rule's Triton kernels. The state pass takes one launch per depth of the tree, each way."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mpt_kernels.delta.chunks import Transitions
from mpt_kernels.delta.gates import DeltaGates
from mpt_kernels.delta.kernel import delta_states_backward, delta_states_forward, delta_step
from mpt_kernels.movable import Stored, launch_argument
from mpt_kernels.operands import ceil_div, power_of_two, unit_stride
from mpt_kernels.overlap import early_launch
from mpt_kernels.recurrence import RecurrentPlan

MAX_KEY_DIM = 128
BLOCK_V = 32


def state_pass(transitions: Transitions, plan: RecurrentPlan, initial: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return _StatePass.apply(*transitions, plan, initial)


class _StatePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, keys: Tensor, w: Tensor, u: Tensor, decay: Tensor, plan: RecurrentPlan, initial: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        chunks, heads, _, key_dim = keys.shape
        state_shape = (heads, key_dim, u.shape[3])
        segments = sum(plan.depth_sizes)
        states = u.new_empty(chunks, *state_shape)
        corrections = torch.empty_like(u)
        finals = decay.new_empty(segments + len(plan.read_slots), *state_shape)
        if initial is not None:
            finals[segments:] = initial
        tensors = (keys, w, u, decay, states, corrections, finals)
        _launch_by_depth(delta_states_forward, tensors, plan, states, deepest_first=False)
        ctx.save_for_backward(keys, w, decay, states, corrections)
        ctx.plan = plan
        ctx.mark_non_differentiable(finals)
        ctx.set_materialize_grads(False)
        return states, corrections, finals

    @staticmethod
    def backward(ctx: Any, d_states: Tensor, d_corrections: Tensor, _: None) -> tuple[Tensor | None, ...]:
        keys, w, decay, states, corrections = ctx.saved_tensors
        du = torch.empty_like(corrections)
        d_ends = torch.empty_like(states)
        d_decay_shares = decay.new_empty(*decay.shape, ceil_div(states.shape[3], BLOCK_V))
        d_starts = decay.new_empty(sum(ctx.plan.depth_sizes), *states.shape[1:])
        inputs = (keys, w, decay, states, d_states.contiguous(), d_corrections.contiguous())
        outputs = (du, d_ends, d_decay_shares, d_starts)
        _launch_by_depth(delta_states_backward, inputs + outputs, ctx.plan, states, deepest_first=True)
        return corrections @ d_ends.mT, (du @ states.mT).neg_(), du, d_decay_shares.sum(2), None, None


def _launch_by_depth(
    kernel: Any, tensors: tuple[Tensor, ...], plan: RecurrentPlan, states: Tensor, deepest_first: bool
) -> None:
    _, heads, key_dim, value_dim = states.shape
    options = _tiling(key_dim, value_dim)
    # In fp32, a second stage of tiles would not fit in the shared memory of the smaller cards.
    stages = 1 if states.dtype == torch.float32 else 2
    depths = list(zip(accumulate(plan.depth_sizes, initial=0), plan.depth_sizes, strict=False))
    with torch.cuda.device_of(states):
        for first, count in reversed(depths) if deepest_first else depths:
            grid = (count, heads, ceil_div(value_dim, BLOCK_V))
            kernel[grid](*tensors, plan.device_segments, first, heads, **options, num_warps=4, num_stages=stages)


def _tiling(key_dim: int, value_dim: int) -> dict[str, int]:
    if key_dim > MAX_KEY_DIM:
        raise ValueError(
            f"The delta rule's kernels take keys of up to {MAX_KEY_DIM} features, not {key_dim}: "
            "choose the torch kernels."
        )
    return {"K": key_dim, "V": value_dim, "BLOCK_K": max(16, power_of_two(key_dim)), "BLOCK_V": BLOCK_V}


def step(
    q: Tensor, k: Tensor, v: Tensor, gates: DeltaGates, states: Stored, slots: Tensor, sources: Tensor | None
) -> Tensor:
    q, k, v, decay, beta, a_log, dt_bias, slots = map(unit_stride, (q, k, v, *gates, slots))
    sources = None if sources is None else unit_stride(sources)
    rows, heads, value_dim = v.shape
    _, key_heads, key_dim = k.shape
    out = v.new_empty(v.shape)
    with torch.cuda.device_of(v):
        delta_step[rows, heads, ceil_div(value_dim, BLOCK_V)](
            q, q.stride()[:2], k, k.stride()[:2], v, v.stride()[:2], decay, decay.stride(0), beta, beta.stride(0),
            a_log, dt_bias, launch_argument(states), slots, sources, out, key_dim**-0.5, heads, heads // key_heads,
            **_tiling(key_dim, value_dim), **early_launch(v),
        )  # fmt: skip
    return out
