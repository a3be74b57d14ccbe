"""Rotary embedding and cache write in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from mpt_kernels.norm import twin as norm


class HeadNorms(NamedTuple):
    """RMSNorm's weights `[head_dim]` for each query head and each key head."""

    query: Tensor
    key: Tensor
    eps: float


def rotate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    positions: Tensor,
    sign: int,
    cache: tuple[Tensor, Tensor] | None,
    slots: Tensor | None,
    norms: HeadNorms | None = None,
) -> Tensor:
    """Join q, k and v along the heads, with q and k turned by `sign` times their angles."""
    if norms:
        q, k = (
            norm.forward(x, None, weight, None, norms.eps, True)[0] for x, weight in ((q, norms.query), (k, norms.key))
        )
    qkv = torch.cat((q, k, v), 1)
    query_heads, kv_heads = q.shape[1], k.shape[1]
    if table is not None:
        cos, sin = table.index_select(0, positions).unsqueeze(1).chunk(2, -1)
        qk = qkv[:, : query_heads + kv_heads]
        wide = qk.float()
        first, second = wide.chunk(2, -1)
        first_sin = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-sign)
        second.mul_(cos).add_(first_sin, alpha=sign)
        if wide is not qk:
            qk.copy_(wide)
        k = qk[:, query_heads:]
    if cache is not None and slots is not None:
        for pages, new in zip(cache, (k, v), strict=True):
            pages.flatten(0, 1).index_put_((slots,), new)
    return qkv
