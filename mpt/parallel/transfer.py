"""Copies weights from one layout to another over torch.distributed, in pieces of a bounded size."""

import math
import os
import socket
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mpt import heartbeat
from mpt.parallel.axis import Axis
from mpt.parallel.shards import Bounds, Shard, overlap, relative
from mpt_kernels.operands import ceil_div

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
        outgoing, incoming = defaultdict(list), defaultdict(list)
        for copy in _plan(sources, targets, ranks):
            if copy.sender == copy.receiver:
                self._local.append((_view(targets[copy.target], copy), _view(sources[copy.source], copy)))
            elif copy.sender == ranks.rank:
                outgoing[copy.receiver].append(_view(sources[copy.source], copy))
            else:
                incoming[copy.sender].append(_view(targets[copy.target], copy))
        (most_peers,) = ranks.largest([len(outgoing) + len(incoming)])
        limit = buffer_bytes // max(1, most_peers)
        self.outgoing = {peer: _cut_into_messages(views, limit) for peer, views in outgoing.items()}
        """For each peer, the views that each message to it is packed from."""
        self.incoming = {peer: _cut_into_messages(views, limit) for peer, views in incoming.items()}
        if most_peers:
            # NCCL needs every rank of a group in its first operation, which a batch of sends would not be.
            ranks.sum_(torch.zeros(1, device=device))

    @torch.no_grad()
    def run(self) -> None:
        """Round n is one batch, with the n-th message to and from each peer. So no rank waits for a later round."""
        for target, source in self._local:
            target.copy_(source)
        rounds = max(map(len, [*self.outgoing.values(), *self.incoming.values()]), default=0)
        for number in range(rounds):
            self._run_round(number)
            heartbeat.beat()

    def _run_round(self, number: int) -> None:
        operations = []
        arrivals: list[tuple[Tensor, Tensor]] = []
        for peer, views in _messages_of_round(self.outgoing, number):
            buffer, slots = _new_buffer(views, self.device)
            for slot, view in zip(slots, views, strict=True):
                slot.copy_(view)
            operations.append(dist.P2POp(dist.isend, buffer, group=self.ranks.group, group_peer=peer))
        for peer, views in _messages_of_round(self.incoming, number):
            buffer, slots = _new_buffer(views, self.device)
            arrivals += zip(views, slots, strict=True)
            operations.append(dist.P2POp(dist.irecv, buffer, group=self.ranks.group, group_peer=peer))
        # gloo may connect two ranks at their first transfer, which blocks. In rising order, none wait in a circle.
        operations.sort(key=lambda operation: operation.group_peer)
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for view, slot in arrivals:
            view.copy_(slot)


def transfer(sources: Iterable[Shard], targets: Iterable[Shard], ranks: Axis, device: torch.device) -> None:
    """Plans a `Transfer` and runs it once."""
    Transfer(sources, targets, ranks, device).run()


def _plan(sources: list[Shard], targets: list[Shard], ranks: Axis) -> list[_Copy]:
    """The copies that this rank takes part in. Each whole tensor is planned by one rank, so none sees all shards."""
    node = os.environ.get("GROUP_RANK") or socket.gethostname()
    by_planner: list[tuple[list[_Rectangle], list[_Rectangle]]] = [([], []) for _ in range(ranks.size)]
    for side, shards in enumerate((sources, targets)):
        for number, shard in enumerate(shards):
            rectangle = _Rectangle(shard.name, shard.bounds, shard.data.dtype, ranks.rank, node, number)
            by_planner[zlib.crc32(shard.name.encode()) % ranks.size][side].append(rectangle)

    held: dict[str, list[_Rectangle]] = defaultdict(list)
    wanted: dict[str, list[_Rectangle]] = defaultdict(list)
    for sides in ranks.exchange(by_planner):
        for by_name, rectangles in zip((held, wanted), sides, strict=True):
            for rectangle in rectangles:
                by_name[rectangle.name].append(rectangle)

    by_rank: list[list[_Copy]] = [[] for _ in range(ranks.size)]
    for name in wanted:
        for copy in _copies_of_tensor(held[name], wanted[name]):
            for rank in {copy.sender, copy.receiver}:
                by_rank[rank].append(copy)
    return sorted(copy for copies in ranks.exchange(by_rank) for copy in copies)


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


def _cut_into_messages(views: list[Tensor], limit: int) -> list[list[Tensor]]:
    """A message has at most `limit` bytes, unless a single row is longer."""
    messages: list[list[Tensor]] = []
    room = 0
    for view in views:
        row_bytes = view.nbytes // len(view)
        for piece in view.split(max(1, (limit - _ALIGNMENT) // row_bytes)):
            if _packed_bytes(piece) > room:
                messages.append([])
                room = limit
            messages[-1].append(piece)
            room -= _packed_bytes(piece)
    return messages


def _messages_of_round(messages: dict[int, list[list[Tensor]]], number: int) -> list[tuple[int, list[Tensor]]]:
    return [(peer, each[number]) for peer, each in messages.items() if number < len(each)]


def _new_buffer(views: list[Tensor], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """A message's bytes, and the place of each view in them, with that view's type and shape."""
    sizes = list(map(_packed_bytes, views))
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    runs = zip(buffer.split(sizes), views, strict=True)
    return buffer, [run[: view.nbytes].view(view.dtype).view(view.shape) for run, view in runs]
