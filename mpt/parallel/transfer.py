"""Copies weights from one layout to another over torch.distributed, in pieces of a bounded size."""

import itertools
import math
import os
import socket
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mpt import heartbeat
from mpt.parallel.axis import Axis
from mpt.parallel.shards import Bounds, Shard, overlap, relative
from mpt_kernels.operands import ceil_div

T = TypeVar("T")

BUFFER_BYTES = 1 << 28
"""The most that a rank has under way at a time, to and from all its peers together."""
# A view of another type must start at a multiple of that type's size.
_ALIGNMENT = 16


class _Rectangle(NamedTuple):
    """A shard without its values. `number` is its place among its rank's sources or targets."""

    name: str
    bounds: Bounds
    dtype: torch.dtype
    rank: int
    node: str
    number: int


class _Copy(NamedTuple):
    """Moves the rectangle `bounds` of a whole tensor. Both ranks sort their copies alike, and so pack them alike."""

    name: str
    bounds: Bounds
    sender: int
    source: int
    receiver: int
    target: int


class Message(NamedTuple):
    """What goes to a peer, or comes from one, in a round."""

    peer: int
    is_outgoing: bool
    views: list[Tensor]

    @property
    def nbytes(self) -> int:
        return sum(map(_packed_bytes, self.views))

    def slots_in(self, packed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each view, and its place in the message's bytes with the same type and shape."""
        runs = packed.split(list(map(_packed_bytes, self.views)))
        for view, run in zip(self.views, runs, strict=True):
            yield view, run[: view.nbytes].view(view.dtype).view(view.shape)


class Transfer:
    """Fills every rank's `targets` from whichever ranks have those values among their `sources`.

    It is planned once and can run any number of times. It keeps views of the shards, and writes into them in place.
    Every rank of `ranks` makes the same calls, also one with no shards.
    """

    def __init__(
        self,
        sources: Iterable[Shard],
        targets: Iterable[Shard],
        ranks: Axis,
        device: torch.device,
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        """Two sources of a whole tensor are the same rectangle with the same values, or else do not overlap."""
        self.ranks = ranks
        self.device = device
        sources, targets = list(sources), list(targets)
        self._local: list[tuple[Tensor, Tensor]] = []
        links: dict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        for copy in _plan(sources, targets, ranks):
            if copy.sender == copy.receiver:
                self._local.append((_view(targets[copy.target], copy), _view(sources[copy.source], copy)))
            elif copy.sender == ranks.rank:
                links[copy.receiver, True].append(_view(sources[copy.source], copy))
            else:
                links[copy.sender, False].append(_view(targets[copy.target], copy))
        (most_links,) = ranks.largest([len(links)])
        limit = buffer_bytes // max(1, most_links)
        # gloo may connect two ranks at their first transfer, which blocks. In rising order, none wait in a circle.
        by_link = [_cut_into_messages(*link, links[link], limit) for link in sorted(links)]
        self.rounds = [list(filter(None, messages)) for messages in itertools.zip_longest(*by_link)]
        """Round n is one batch, with the n-th message to and from each peer. So no rank waits for a later round."""
        if most_links:
            # NCCL needs every rank of a group in its first operation, which a batch of sends would not be.
            ranks.sum_(torch.zeros(1, device=device))

    @torch.no_grad()
    def run(self) -> None:
        for target, source in self._local:
            target.copy_(source)
        # NCCL keeps a freed buffer from being reused until the device is done with it, so all rounds share one.
        size = max((sum(message.nbytes for message in messages) for messages in self.rounds), default=0)
        buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        for messages in self.rounds:
            self._run_round(messages, buffer)
            heartbeat.beat()

    def _run_round(self, messages: list[Message], buffer: Tensor) -> None:
        sizes = [message.nbytes for message in messages]
        operations = []
        arrivals = []
        for message, packed in zip(messages, buffer[: sum(sizes)].split(sizes), strict=True):
            for view, slot in message.slots_in(packed):
                if message.is_outgoing:
                    slot.copy_(view)
                else:
                    arrivals.append((view, slot))
            kind = dist.isend if message.is_outgoing else dist.irecv
            operations.append(dist.P2POp(kind, packed, group=self.ranks.group, group_peer=message.peer))
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for view, slot in arrivals:
            view.copy_(slot)


def transfer(sources: Iterable[Shard], targets: Iterable[Shard], ranks: Axis, device: torch.device) -> None:
    """Plans a `Transfer` and runs it once."""
    Transfer(sources, targets, ranks, device).run()


def _plan(sources: list[Shard], targets: list[Shard], ranks: Axis) -> list[_Copy]:
    """The copies that this rank takes part in. Each whole tensor is planned by one rank, so none sees all shards."""
    held = _tell_planners(sources, ranks)
    wanted = _tell_planners(targets, ranks)
    by_rank: dict[int, list[_Copy]] = defaultdict(list)
    for name in wanted:
        for copy in _copies_of_tensor(held[name], wanted[name]):
            for rank in {copy.sender, copy.receiver}:
                by_rank[rank].append(copy)
    return sorted(_deliver(by_rank, ranks))


def _tell_planners(shards: list[Shard], ranks: Axis) -> dict[str, list[_Rectangle]]:
    """Returns all ranks' rectangles of the tensors that this rank plans, by name."""
    node = os.environ.get("GROUP_RANK") or socket.gethostname()
    by_planner = defaultdict(list)
    for number, shard in enumerate(shards):
        rectangle = _Rectangle(shard.name, shard.bounds, shard.data.dtype, ranks.rank, node, number)
        by_planner[zlib.crc32(shard.name.encode()) % ranks.size].append(rectangle)
    by_name = defaultdict(list)
    for rectangle in _deliver(by_planner, ranks):
        by_name[rectangle.name].append(rectangle)
    return by_name


def _deliver(by_rank: dict[int, list[T]], ranks: Axis) -> list[T]:
    received = ranks.exchange([by_rank.get(rank) for rank in range(ranks.size)])
    return [item for items in received for item in items or ()]


def _copies_of_tensor(held: list[_Rectangle], wanted: list[_Rectangle]) -> list[_Copy]:
    """Both lists are in the order of their ranks."""
    holders: dict[Bounds, list[_Rectangle]] = defaultdict(list)
    for source in held:
        holders[source.bounds].append(source)
    copies = []
    filled: Counter[_Rectangle] = Counter()
    for bounds, sources in holders.items():
        shared = {target: common for target in wanted if (common := overlap(bounds, target.bounds))}
        for source, target in _pair_up(sources, list(shared)):
            assert source.dtype == target.dtype, f"{target.name} is {source.dtype} here and {target.dtype} there."
            copies.append(_Copy(target.name, shared[target], source.rank, source.number, target.rank, target.number))
            filled[target] += _size(shared[target])
    for target in wanted:
        assert filled[target] == _size(target.bounds), f"The sources do not hold each element of {target.name} once."
    return copies


def _pair_up(sources: list[_Rectangle], targets: list[_Rectangle]) -> Iterator[tuple[_Rectangle, _Rectangle]]:
    """Gives each target the nearest of these equal sources: its rank's, or else its node's, or else any, in turn.

    The choice depends only on the ranks, so all tensors that are split alike travel between the same few peers.
    """
    by_rank = {source.rank: source for source in sources}
    by_node: dict[str | None, list[_Rectangle]] = defaultdict(list)
    for source in sources:
        by_node[source.node].append(source)
    turns: dict[str | None, int] = {}
    for target in targets:
        if target.rank in by_rank:
            yield by_rank[target.rank], target
            continue
        node = target.node if target.node in by_node else None
        candidates = by_node.get(node, sources)
        # The turns start at the first receiver's rank, so that different stages ask different replicas.
        turn = turns.get(node, target.rank)
        turns[node] = turn + 1
        yield candidates[turn % len(candidates)], target


def _size(bounds: Bounds) -> int:
    return math.prod(stop - start for start, stop in bounds)


def _view(shard: Shard, copy: _Copy) -> Tensor:
    return shard.data[relative(copy.bounds, shard.offset)]


def _packed_bytes(view: Tensor) -> int:
    return ceil_div(view.nbytes, _ALIGNMENT) * _ALIGNMENT


def _cut_into_messages(peer: int, is_outgoing: bool, views: list[Tensor], limit: int) -> list[Message]:
    """A message has at most `limit` bytes, unless a single row is longer."""
    messages: list[Message] = []
    room = 0
    for view in views:
        row_bytes = view.nbytes // len(view)
        for piece in view.split(max(1, (limit - _ALIGNMENT) // row_bytes)):
            if _packed_bytes(piece) > room:
                messages.append(Message(peer, is_outgoing, []))
                room = limit
            messages[-1].views.append(piece)
            room -= _packed_bytes(piece)
    return messages
