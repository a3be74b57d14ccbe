"""Python objects among many ranks, passed on in a few hops so that no rank talks to all the others.

A rank has at most 14 peers in a hop, and a hop covers a factor of eight in the number of ranks.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

RADIX = 8
"""Up to this many ranks talk directly."""
# It keeps these messages apart from a group's other transfers.
_TAG = 1


def exchange(group: dist.ProcessGroup, outgoing: Sequence[T | None]) -> list[T | None]:
    """Sends `outgoing[r]` to rank r. Returns what each rank sent here.

    A message is known by its distance round the ring of ranks. Each hop covers one digit of that distance.
    """
    size, rank = group.size(), group.rank()
    held = {(target - rank) % size: pickle.dumps(item) for target, item in enumerate(outgoing) if item is not None}
    for stride in _strides(size):
        parcels: dict[int, dict[int, bytes]] = {hop: {} for hop in _hops(stride, size)}
        for distance in list(held):
            if hop := distance // stride % RADIX * stride:
                parcels[hop][distance] = held.pop(distance)
        by_receiver = {(rank + hop) % size: parcel for hop, parcel in parcels.items()}
        for parcel in trade(group, by_receiver, [(rank - hop) % size for hop in parcels]):
            held |= parcel
    received: list[T | None] = [None] * size
    for distance, message in held.items():
        received[(rank - distance) % size] = pickle.loads(message)
    return received


def reduce_to_first(group: dist.ProcessGroup, item: T, combine: Callable[[list[T]], T]) -> T | None:
    """Combines the ranks' items up a tree, in rank order. Only the first rank gets the result."""
    size, rank = group.size(), group.rank()
    for stride in _strides(size):
        if hop := rank % (stride * RADIX):
            trade(group, {rank - hop: item}, [])
            return None
        children = [rank + hop for hop in _hops(stride, size - rank)]
        item = combine([item, *trade(group, {}, children)])
    return item


def trade(group: dist.ProcessGroup, outgoing: Mapping[int, Any], senders: Sequence[int]) -> list[Any]:
    """Sends each item to its rank, and returns an item from each of `senders`."""
    messages = {
        receiver: torch.frombuffer(bytearray(pickle.dumps(item)), dtype=torch.uint8)
        for receiver, item in outgoing.items()
    }
    lengths = {sender: torch.zeros(1, dtype=torch.int64) for sender in senders}
    _transfer(group, {receiver: torch.tensor([len(message)]) for receiver, message in messages.items()}, lengths)
    arrived = {sender: torch.empty(int(length), dtype=torch.uint8) for sender, length in lengths.items()}
    _transfer(group, messages, arrived)
    return [pickle.loads(message.numpy().data) for message in arrived.values()]


def _transfer(group: dist.ProcessGroup, sent: dict[int, Tensor], received: dict[int, Tensor]) -> None:
    # A lazy connection blocks until both ends have asked for it. Rising order keeps ranks from waiting in a circle.
    works = []
    for peer in sorted(sent.keys() | received.keys()):
        if peer in sent:
            works.append(group.send([sent[peer]], peer, _TAG))
        if peer in received:
            works.append(group.recv([received[peer]], peer, _TAG))
    # `set_timeout` reaches only gloo's collectives. Its sends and receives keep the limit that the group began with.
    limit = group._get_backend(torch.device("cpu")).options._timeout
    for work in works:
        work.wait(limit)


def _strides(size: int) -> Iterator[int]:
    stride = 1
    while stride < size:
        yield stride
        stride *= RADIX


def _hops(stride: int, limit: int) -> range:
    return range(stride, min(stride * RADIX, limit), stride)
