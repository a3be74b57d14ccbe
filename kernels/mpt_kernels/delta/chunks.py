"""The delta rule in chunks of 64 rows. All work within a chunk is batched matmuls, which both backends share.

A chunk that starts from the state `S` adds `outer(k, correction)` for each of its rows. The corrections are linear in
`S`: they are `u - w @ S`, where `u` and `w` come from one triangular solve. So only the state pass is sequential.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mpt_kernels.delta.gates import DeltaGates, normalise
from mpt_kernels.recurrence import CHUNK, RecurrentPlan

# A log decay below this counts as total. That keeps denormal numbers, which are slow on a CPU, out of the matmuls.
FORGOTTEN = -40.0


class Transitions(NamedTuple):
    """A chunk takes `S` to `decay * S + keys.T @ (u - w @ S)`. Each tensor is contiguous `[chunks, heads, ...]`."""

    keys: Tensor
    w: Tensor
    u: Tensor
    decay: Tensor


StatePass = Callable[[Transitions, RecurrentPlan, Tensor | None], tuple[Tensor, Tensor, Tensor]]
"""Takes the states that the plan reads. Returns each chunk's first state and corrections, and each segment's last."""


def chunked_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: DeltaGates,
    plan: RecurrentPlan,
    pool: Tensor | None,
    state_pass: StatePass,
    dtype: torch.dtype,
) -> Tensor:
    """The matmuls take `dtype`. The decays, the solve and the running state are fp32."""
    log_decay, beta = gates.activate()
    if plan.restarts is not None:
        log_decay = log_decay.masked_fill(plan.restarts[:, None], 2 * FORGOTTEN)
    key_heads = k.shape[1]
    # An empty place has zeros, so it neither decays the state nor adds to it.
    queries, keys, values = (_to_chunks(x.to(dtype), plan, key_heads) for x in (*normalise(q, k), v))
    log_decay, beta = (_to_chunks(x[..., None], plan, key_heads) for x in (log_decay, beta))

    between = _decay_between_rows(log_decay)
    from_start = _decay(log_decay.cumsum(-2))
    to_end = between[..., -1, :, None]
    # The decays factor out of the triangular system, so it is solved without them.
    wide_keys = keys.float()
    system = beta * (wide_keys @ wide_keys.mT)
    mixing = torch.linalg.solve_triangular(system, beta.squeeze(-1).diag_embed(), upper=False, unitriangular=True)
    transitions = (
        (keys * to_end).to(dtype),
        (mixing * from_start).to(dtype) @ keys,
        (mixing * between).to(dtype) @ values,
        from_start[..., -1, 0],
    )

    initial = pool[plan.read_slots] if pool is not None and len(plan.read_slots) else None
    by_head = Transitions(*(x.flatten(1, 2).contiguous() for x in transitions))
    states, corrections, finals = state_pass(by_head, plan, initial)
    if pool is not None and len(plan.write_slots):
        pool.index_copy_(0, plan.write_slots, finals[plan.written_segments])

    scores = ((queries @ keys.mT) * between).to(dtype)
    from_state = (queries * from_start).to(dtype).flatten(0, 2) @ states.flatten(0, 1)
    out = torch.baddbmm(from_state, scores.flatten(0, 2), corrections.flatten(0, 1))
    return _to_rows(out.view_as(corrections).to(v.dtype), plan)


def _to_chunks(x: Tensor, plan: RecurrentPlan, key_heads: int) -> Tensor:
    """From `[rows, heads, size]` to `[chunks, key_heads, heads per key head, CHUNK, size]`."""
    placed = x.new_zeros(plan.num_chunks * CHUNK, *x.shape[1:]).index_copy_(0, plan.places, x)
    return placed.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous().unflatten(1, (key_heads, -1))


def _to_rows(x: Tensor, plan: RecurrentPlan) -> Tensor:
    """From `[chunks, heads, CHUNK, size]` to rows. It scatters, because the gradient of a gather would use atomics."""
    placed = x.transpose(1, 2).flatten(0, 1)
    # The empty places all go to one spare row.
    return x.new_empty(plan.num_rows + 1, *placed.shape[1:]).index_copy_(0, plan.occupants, placed)[:-1]


def _decay_between_rows(log_decay: Tensor) -> Tensor:
    """`[..., i, j]` is the decay from row j to row i, and zero if j comes later.

    Each sum is taken by itself. Differences of one running sum would lose the small terms after a large one.
    """
    terms = log_decay.expand(*log_decay.shape[:-1], CHUNK).tril(-1)
    return _decay(terms.cumsum(-2)).tril()


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=FORGOTTEN).exp().masked_fill(log_decay < FORGOTTEN, 0.0)
