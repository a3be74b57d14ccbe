"""One dimension of the rank grid, and everything that is sent along it."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from mpt.parallel import relay

T = TypeVar("T")

# Newer torch releases rename these two and warn about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Axis:
    """A group of ranks. With one rank there is no process group, and the blocking methods cost nothing.

    Tensors are split and joined along their first dimension. Python objects travel over gloo.
    """

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Axis":
        return self

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def share(self, count: int) -> range:
        """This rank's run of `count` items. Earlier ranks take the remainder."""
        each, extra = divmod(count, self.size)
        start = self.rank * each + min(self.rank, extra)
        length = each + 1 if self.rank < extra else each
        return range(start, start + length)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each number over the ranks. They travel over gloo, so no device is waited for."""
        if self.size == 1:
            return list(numbers)
        largest = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.group)
        return largest.tolist()

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)
        return tensor

    def start_sum_(self, tensor: Tensor) -> dist.Work:
        return dist.all_reduce(tensor, group=self.group, async_op=True)

    def start_gather(self, part: Tensor, out: Tensor | None = None) -> tuple[Tensor, dist.Work]:
        out = part.new_empty(len(part) * self.size, *part.shape[1:]) if out is None else out
        return out, _all_gather(out, part.contiguous(), group=self.group, async_op=True)

    def start_sum_scatter(self, whole: Tensor, out: Tensor | None = None) -> tuple[Tensor, dist.Work]:
        out = whole.new_empty(len(whole) // self.size, *whole.shape[1:]) if out is None else out
        return out, _reduce_scatter(out, whole.contiguous(), group=self.group, async_op=True)

    def start_all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> tuple[Tensor, dist.Work]:
        out = rows.new_empty(sum(received), *rows.shape[1:])
        return out, dist.all_to_all_single(out, rows.contiguous(), received, sent, group=self.group, async_op=True)

    def gather(self, part: Tensor) -> Tensor:
        return part if self.size == 1 else _finish(*self.start_gather(part))

    def sum_scatter(self, whole: Tensor) -> Tensor:
        return whole if self.size == 1 else _finish(*self.start_sum_scatter(whole))

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends each rank in turn its number of `sent` rows. Returns the `received` rows of each rank in turn."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self.group)
        return arrived

    def shift(self, outgoing: Tensor | None, incoming: Tensor | None) -> None:
        """Sends to the next rank of the ring and receives from the one before, as one operation."""
        transfers = [
            dist.P2POp(op, tensor, group=self.group, group_peer=(self.rank + hop) % self.size)
            for op, tensor, hop in ((dist.isend, outgoing, 1), (dist.irecv, incoming, -1))
            if tensor is not None
        ]
        if transfers:
            for work in dist.batch_isend_irecv(transfers):
                work.wait()

    def barrier(self) -> None:
        self.sum_(torch.zeros(1))

    def gather_objects(self, item: T) -> list[T]:
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, group=self.group)
        return items

    def reduce_objects(self, item: T, combine: Callable[[list[T]], T]) -> T:
        """Gives every rank `combine` of all ranks' items, without any rank receiving them all.

        `combine` gets runs of items in rank order, and on many ranks also its own results for such runs.
        """
        if self.size <= relay.RADIX:
            return combine(self.gather_objects(item))
        assert self.group
        return cast(T, self.broadcast_object(relay.reduce_to_first(self.group, item, combine)))

    def broadcast_object(self, item: T, source: int = 0) -> T:
        box = [item]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=source)
        return box[0]

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        """Sends `outgoing[r]` to rank r. Returns what each rank sent here."""
        if self.size == 1:
            return list(outgoing)
        if self.size > relay.RADIX:
            assert self.group
            return cast(list[T], relay.exchange(self.group, outgoing))
        messages = [pickle.dumps(item) for item in outgoing]
        sent_sizes = [len(message) for message in messages]
        one_each = [1] * self.size
        sizes = self.all_to_all(torch.tensor(sent_sizes), one_each, one_each).tolist()
        sent = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
        received = self.all_to_all(sent, sent_sizes, sizes)
        return [pickle.loads(message.numpy().data) for message in received.split(sizes)]


def wait_for(work: dist.Work) -> None:
    """The watchdog knows that a rank is waiting for others, and not stuck, if it stands in this package."""
    work.wait()


def _finish(tensor: Tensor, work: dist.Work) -> Tensor:
    work.wait()
    return tensor
