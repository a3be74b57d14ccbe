"""The gated delta rule, over packed rows and as a decode step.

Each value head has a state `S [key_dim, value_dim]`. With `q` and `k` normalised, a token does this:

    S = decay * S
    S = S + beta * outer(k, v - k @ S)
    out = q @ S

`q` and `k` are `[rows, key_heads, key_dim]`, and `v` and the result `[rows, value_heads, value_dim]`. A key head serves
adjacent value heads. `states` is an fp32 pool `[slots, value_heads, key_dim, value_dim]`.
"""

from types import ModuleType

import torch
from torch import Tensor

from mpt_kernels.backend import resolve_backend
from mpt_kernels.delta import reference
from mpt_kernels.delta.chunks import chunked_rule
from mpt_kernels.delta.gates import DeltaGates
from mpt_kernels.movable import Stored, tensor_of
from mpt_kernels.operands import needs_grad
from mpt_kernels.recompute import recomputed
from mpt_kernels.recurrence import RecurrentPlan
from mpt_kernels.slots import check_pool, check_slots

__all__ = ["DeltaGates", "delta_rule", "delta_rule_step"]


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: DeltaGates,
    plan: RecurrentPlan,
    *,
    states: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """The rule along each row's own path. A root starts from zeros, and a branch from its parent's final state.

    A plan with slots reads and writes them in `states`. The backward pass keeps only the inputs.
    """
    _check(q, k, v, gates, states)
    plan.check(q, states, needs_grad(q, k, v, *gates))
    ops = _ops(backend, q)
    if not plan.num_rows:
        return v.clone()
    dtype = torch.float32 if ops is reference else v.dtype

    def rule(q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> Tensor:
        return chunked_rule(q, k, v, DeltaGates(*gates), plan, states, ops.state_pass, dtype)

    return recomputed(rule, q, k, v, *gates)


def delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: DeltaGates,
    states: Stored,
    slots: Tensor,
    *,
    sources: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """One token per row, which updates the state in the row's slot in place. It has no gradient.

    No two rows may name one slot. A row with a negative slot changes nothing, and its result is zero. With `sources`,
    a row starts from the state in that slot, which no other row may write.
    """
    _check(q, k, v, gates, tensor_of(states))
    check_slots(slots, sources, q)
    if needs_grad(q, k, v, *gates):
        raise ValueError("A decode step has no gradient: call it under torch.no_grad().")
    return _ops(backend, q).step(q, k, v, gates, states, slots, sources)


def _check(q: Tensor, k: Tensor, v: Tensor, gates: DeltaGates, states: Tensor | None) -> None:
    if q.dim() != 3 or v.dim() != 3 or k.shape != q.shape or len(v) != len(q) or v.shape[1] % q.shape[1]:
        raise ValueError(
            "q and k must be [rows, key_heads, key_dim], and v [rows, a multiple of key_heads, value_dim], "
            f"not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    rows, heads, value_dim = v.shape
    shapes = [list(gate.shape) for gate in gates]
    if shapes != [[rows, heads], [rows, heads], [heads], [heads]]:
        raise ValueError(f"The gates must be two of [{rows}, {heads}] and two of [{heads}], not {shapes}.")
    if states is not None:
        check_pool(states, "states", (heads, q.shape[2], value_dim), torch.float32, q.device)


def _ops(backend: str, q: Tensor) -> ModuleType:
    if resolve_backend(backend, q.device) == "torch":
        return reference
    from mpt_kernels.delta import launch

    return launch
