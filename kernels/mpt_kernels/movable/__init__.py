"""Caches that may be freed and made again while a CUDA graph still uses them.

A graph keeps the address of every argument. So the decode kernels can be given a cache's place, a small tensor that
never moves, and read the cache's address from it on the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16
"""The kernels' vector loads need addresses that are multiples of this."""


class Movable(NamedTuple):
    tensor: Tensor
    place: Tensor
    """The tensor's row of `places_of`, on its device. Whoever replaces the tensor must rewrite it."""


Stored = Tensor | Movable


def places_of(tensors: Sequence[Tensor]) -> Tensor:
    """int64 `[tensors, 2]` on the host: each tensor's address and its number of elements."""
    places = [(tensor.data_ptr(), tensor.numel()) for tensor in tensors]
    if any(address % ALIGNMENT for address, _ in places):
        raise ValueError(f"A movable cache must start at a multiple of {ALIGNMENT} bytes.")
    return torch.tensor(places, dtype=torch.int64, device="cpu").view(-1, 2)


def tensor_of(stored: Stored) -> Tensor:
    return stored.tensor if isinstance(stored, Movable) else stored


def launch_argument(stored: Stored) -> Tensor:
    """What to pass to a kernel that calls `locate` on it."""
    if not isinstance(stored, Movable):
        return stored
    tensor, place = stored
    if (place.shape, place.stride(), place.dtype, place.device) != ((2,), (1,), torch.int64, tensor.device):
        raise ValueError(
            f"A cache's place must be contiguous int64 [2] on {tensor.device}, "
            f"not {place.dtype} {list(place.shape)} on {place.device}."
        )
    return place
