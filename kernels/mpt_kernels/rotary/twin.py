"""Head norms, rotary embedding and cache write in torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpt_kernels.norm import twin as norm


class HeadNorms(NamedTuple):
    """RMSNorm's weights `[head_dim]` for each query head and each key head."""

    query: Tensor
    key: Tensor
    eps: float


def forward(
    qkv: Tensor,
    heads: tuple[int, ...],
    table: Tensor | None,
    positions: Tensor,
    norms: HeadNorms | None,
    cache: tuple[Tensor, Tensor] | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """A new `qkv`, with q and k normed and then turned by their angles."""
    q, k, v = qkv.split_with_sizes(heads, 1)
    if norms:
        q, k = (norm.forward(x, None, w, None, norms.eps, True)[0] for x, w in ((q, norms.query), (k, norms.key)))
    out = _join_turned((q, k, v), 1, table, positions)
    if cache is not None and slots is not None:
        for pages, new in zip(cache, out.split_with_sizes(heads, 1)[1:], strict=True):
            pages.flatten(0, 1).index_put_((slots,), new)
    return out


def backward(
    grads: Sequence[Tensor], table: Tensor | None, positions: Tensor, norms: HeadNorms | None, qkv: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients of `qkv` and of the norms' two weights, from those of q, k and v. Only norms need `qkv`."""
    d_qkv, heads = _join_turned(grads, -1, table, positions), [grad.shape[1] for grad in grads]
    if not norms or qkv is None:
        return d_qkv, None, None
    d_weights = []
    for grad, x, weight in zip(d_qkv.split(heads, 1), qkv.split(heads, 1), norms[:2], strict=False):
        dx, d_weight, _ = norm.backward(grad, None, x, weight, norms.eps, True, True, False)
        grad.copy_(dx)
        d_weights.append(d_weight)
    return d_qkv, *d_weights


def _join_turned(parts: Sequence[Tensor], sign: int, table: Tensor | None, positions: Tensor) -> Tensor:
    qkv = torch.cat(tuple(parts), 1)
    if table is not None:
        cos, sin = table.index_select(0, positions).unsqueeze(1).chunk(2, -1)
        qk = qkv[:, : -parts[2].shape[1]]
        wide = qk.float()
        first, second = wide.chunk(2, -1)
        first_sin = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-sign)
        second.mul_(cos).add_(first_sin, alpha=sign)
        if wide is not qk:
            qk.copy_(wide)
    return qkv
