"""Context parallelism, in the manner of Ulysses. Each rank of a CP group holds an equal run of a micro-batch's rows.

Only a token mixer needs other rows. An all-to-all before it gives a rank all rows of a share of the heads, and another
takes the results back. The mixer's kernel and its mask stay as they are.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from mpt.parallel.axis import Axis

Array = TypeVar("Array", np.ndarray, Tensor)


def own_run(values: Array, axis: Axis) -> Array:
    """This rank's run of the first dimension."""
    share = axis.share(len(values))
    return values[share.start : share.stop]


def head_copies(heads: int, cp: int) -> int:
    """How many times each of these heads must be repeated, so that every rank gets the same number."""
    return cp // math.gcd(heads, cp)


def to_own_heads(fields: Sequence[Tensor], cp: Axis) -> Tensor:
    """Takes fields `[own rows, features]`. Returns all rows, with this rank's share of each field side by side."""
    by_receiver = torch.cat([field.unflatten(1, (cp.size, -1)).transpose(0, 1) for field in fields], dim=2)
    return _AllToAll.apply(by_receiver, cp).flatten(0, 1)


def to_own_rows(mixed: Tensor, cp: Axis) -> Tensor:
    """From `[all rows, own heads, head size]` to `[own rows, all heads, head size]`."""
    by_sender = _AllToAll.apply(mixed.unflatten(0, (cp.size, -1)), cp)
    return by_sender.transpose(0, 1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """Sends entry r of the first dimension to rank r. The exchange is its own transpose."""

    @staticmethod
    def forward(ctx: Any, by_receiver: Tensor, cp: Axis) -> Tensor:
        ctx.cp = cp
        return _exchange(by_receiver, cp)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _exchange(grad, ctx.cp), None


def _exchange(by_receiver: Tensor, cp: Axis) -> Tensor:
    one_each = [1] * cp.size
    return cp.all_to_all(by_receiver, one_each, one_each)
