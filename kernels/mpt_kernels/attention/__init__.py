"""Causal attention over packed sequences that may share prefixes.

Shapes: Tq queries, Tk keys, Hq query heads, Hkv key and value heads, D head size.
"""

import math

import torch

from mpt_kernels.attention.plan import AttentionPlan
from mpt_kernels.attention.reference import ReferenceAttention
from mpt_kernels.backend import resolve_backend
from mpt_kernels.operands import check_sinks

__all__ = ["AttentionPlan", "attention"]


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: AttentionPlan,
    *,
    scale: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Attend from q [Tq, Hq, D] to the rows of k and v [Tk, Hkv, D] that `plan` allows; returns [Tq, Hq, D].

    Query head h reads KV head `h // (Hq // Hkv)`. `scale` defaults to `D ** -0.5`.

    The distance from query i to key j is `positions[i] - positions[j]`. With `alibi_slopes` (fp32 [Hq], no gradient),
    slope x distance is subtracted from the scaled scores. `window` hides the keys whose distance is `window` or more.

    `sinks` [Hq] are logits that join each head's softmax unscaled, like a key whose value is zero. They get a gradient.
    """
    _check_tensors(q, k, v, plan)
    check_sinks(sinks, q)
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, got {scale}.")
    if window is not None:
        if window < 1:
            raise ValueError(f"window must be at least 1, or None for no window, got {window}.")
        window = min(int(window), torch.iinfo(torch.int32).max)
    if alibi_slopes is not None:
        if (alibi_slopes.shape, alibi_slopes.dtype, alibi_slopes.device) != (q.shape[1:2], torch.float32, q.device):
            raise ValueError(
                f"alibi_slopes must be float32 of shape [{q.shape[1]}] on {q.device}, "
                f"got {alibi_slopes.dtype} of shape {list(alibi_slopes.shape)} on {alibi_slopes.device}."
            )
        alibi_slopes = alibi_slopes.contiguous()
    if resolve_backend(backend, q.device) == "torch":
        return ReferenceAttention.apply(q, k, v, sinks, plan, scale, alibi_slopes, window)
    from mpt_kernels.attention.launch import TritonAttention

    return TritonAttention.apply(q, k, v, sinks, plan, scale, alibi_slopes, window)


def _check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: AttentionPlan) -> None:
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[2] != k.shape[2] or 0 in q.shape[1:] + k.shape[1:]:
        raise ValueError(
            f"Expected q [Tq, Hq, D] and k, v [Tk, Hkv, D], got {list(q.shape)}, {list(k.shape)}, {list(v.shape)}."
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"The {q.shape[1]} query heads must be a multiple of the {k.shape[1]} KV heads.")
    if (len(q), len(k)) != (plan.num_queries, plan.num_keys):
        raise ValueError(
            f"The plan is for {plan.num_queries} queries and {plan.num_keys} keys, got {len(q)} and {len(k)}."
        )
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point():
        raise ValueError(f"q, k and v must share one floating-point dtype, got {q.dtype}, {k.dtype}, {v.dtype}.")
    if not q.device == k.device == v.device == plan.device:
        raise ValueError(
            f"q, k, v and the plan must share one device, got {q.device}, {k.device}, {v.device}, {plan.device}."
        )
