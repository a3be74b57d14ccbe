"""The reference implementation of the head norms, the rotary embedding and the cache write."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpt_kernels.movable import Stored, tensor_of
from mpt_kernels.norm import reference as norm


class HeadNorms(NamedTuple):
    """RMSNorm's weights `[head_dim]` for each query head and each key head."""

    query: Tensor
    key: Tensor
    eps: float
    zero_centered: bool = False
    """The gains are one plus the weights."""


def forward(
    qkv: Tensor,
    heads: tuple[int, ...],
    table: Tensor | None,
    positions: Tensor,
    norms: HeadNorms | None,
    cache: tuple[Stored, Stored] | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """A new `qkv`, with q and k normed and then rotated."""
    q, k, v = qkv.split_with_sizes(heads, 1)
    if norms:
        q, _ = norm.forward(q, None, norms.query, None, norms.eps, rms=True, zero_centered=norms.zero_centered)
        k, _ = norm.forward(k, None, norms.key, None, norms.eps, rms=True, zero_centered=norms.zero_centered)
    out = _join_and_rotate((q, k, v), 1, table, positions)
    if cache is not None and slots is not None:
        for pages, new in zip(cache, out.split_with_sizes(heads, 1)[1:], strict=True):
            tensor_of(pages).flatten(0, 1).index_put_((slots,), new)
    return out


def backward(
    grads: Sequence[Tensor], table: Tensor | None, positions: Tensor, norms: HeadNorms | None, qkv: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients of `qkv` and of the norms' two weights, from those of q, k and v. Only norms need `qkv`."""
    d_qkv = _join_and_rotate(grads, -1, table, positions)
    if not norms or qkv is None:
        return d_qkv, None, None
    heads = [grad.shape[1] for grad in grads]
    d_weights = []
    # v has no norm, so the loop stops after q and k.
    for grad, x, weight in zip(d_qkv.split(heads, 1), qkv.split(heads, 1), (norms.query, norms.key), strict=False):
        dx, d_weight, _ = norm.backward(
            grad,
            None,
            x,
            weight,
            norms.eps,
            rms=True,
            zero_centered=norms.zero_centered,
            for_weight=True,
            for_bias=False,
        )
        grad.copy_(dx)
        d_weights.append(d_weight)
    return d_qkv, *d_weights


def _join_and_rotate(parts: Sequence[Tensor], sign: int, table: Tensor | None, positions: Tensor) -> Tensor:
    """Concatenates q, k and v, and rotates q and k. A `sign` of -1 rotates backwards, which gives the gradient."""
    qkv = torch.cat(tuple(parts), 1)
    if table is not None:
        cos, sin = table.index_select(0, positions).unsqueeze(1).chunk(2, -1)
        qk = qkv[:, : -parts[2].shape[1], : table.shape[1]]
        wide = qk.float()
        first, second = wide.chunk(2, -1)
        first_sin = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-sign)
        second.mul_(cos).add_(first_sin, alpha=sign)
        if wide is not qk:
            qk.copy_(wide)
    return qkv
