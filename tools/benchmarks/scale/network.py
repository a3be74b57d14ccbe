"""A process group and a store with nobody at the other end. They count what gloo would send, and to whom.

Every other rank is taken to hold the same tensors as this one.
"""

import os
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from tools.benchmarks.scale.meter import Meter


class _Done(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class FakeStore:
    def __init__(self, meter: Meter, after_add: Callable[["FakeStore", str], None]) -> None:
        """`after_add` plays the other ranks' part when this one has raised a counter."""
        self.meter = meter
        self.after_add = after_add
        self.keys = dist.HashStore()
        self.prefix = ""

    def prefixed(self, prefix: str) -> "FakeStore":
        other = FakeStore(self.meter, self.after_add)
        other.keys = dist.PrefixStore(prefix, self.keys)  # type: ignore[assignment]
        other.prefix = prefix
        return other

    def clone(self) -> "FakeStore":
        self.meter.add("sockets")
        return self

    def add(self, key: str, amount: int) -> int:
        total = self.keys.add(key, amount)
        if amount:
            with self.meter.paused():
                self.after_add(self, key)
        return total

    def set(self, key: str, value: str) -> None:
        self._count("objects sent", len(value))
        self.keys.set(key, value)

    def get(self, key: str) -> bytes:
        value = self.keys.get(key)
        self._count("objects received", len(value))
        return value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.keys, name)

    def _count(self, name: str, size: int) -> None:
        # The watchdog's messages follow the clock. They are the same on any number of ranks.
        if not self.prefix.startswith("watchdog"):
            self.meter.add(name, size)


class FakeGroup(dist.ProcessGroup):
    """Takes the place of `ProcessGroupGloo`. The bytes and peers of each operation are those of gloo's algorithm."""

    meter: Meter
    store: FakeStore

    def __init__(self, _store: Any, rank: int, size: int, timeout: Any = None) -> None:
        super().__init__(rank, size)  # type: ignore[call-overload]
        self.options = SimpleNamespace()
        self._peers: set[int] = set()
        self.meter.add("groups")
        # One socket listens.
        self.meter.add("sockets")
        if os.environ.get("TORCH_GLOO_LAZY_INIT") != "1":
            self.connect(range(size))

    def connect(self, peers: Iterable[int]) -> None:
        new = set(peers) - self._peers - {self.rank()}
        self._peers |= new
        self.meter.add("sockets", len(new))

    def ring(self, kind: str, size: float) -> dist.Work:
        """Counts `size` bytes from one neighbour, and as many to the other."""
        self.connect((self.rank() + hop) % self.size() for hop in (1, -1))
        self.meter.add(f"{kind} sent", size)
        self.meter.add(f"{kind} received", size)
        return _Done()

    def tree(self, kind: str, size: int, source: int) -> dist.Work:
        """Counts a broadcast down a binomial tree."""
        place = (self.rank() - source) % self.size()
        bits = [1 << bit for bit in range((self.size() - 1).bit_length())]
        children = [place + bit for bit in bits if place < bit < self.size() - place]
        parents = [place - (1 << (place.bit_length() - 1))] if place else []
        self.connect((peer + source) % self.size() for peer in children + parents)
        self.meter.add(f"{kind} sent", size * len(children))
        self.meter.add(f"{kind} received", size * len(parents))
        return _Done()

    def allreduce(self, tensors: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        (tensor,) = tensors
        if options.reduceOp == dist.ReduceOp.SUM:
            tensor.detach().mul_(self.size())
        return self.ring("tensors", 2 * tensor.nbytes * (1 - 1 / self.size()))

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        for output in outputs[0]:
            output.detach().copy_(inputs[0])
        return self.ring("tensors", inputs[0].nbytes * (self.size() - 1))

    def all_gather_single(self, output: Tensor, part: Tensor, options: Any) -> dist.Work:  # type: ignore[override]
        with torch.no_grad():
            output.data.view(self.size(), -1).copy_(part.flatten().clone())
        return self.ring("tensors", part.nbytes * (self.size() - 1))

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, options: Any) -> dist.Work:  # type: ignore[override]
        with torch.no_grad():
            output.data.view(-1).copy_(whole.view(self.size(), -1)[self.rank()] * self.size())
        return self.ring("tensors", output.nbytes * (self.size() - 1))

    # These are the names in torch 2.11.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]

    def broadcast(self, tensors: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        return self.tree("tensors", tensors[0].nbytes, options.rootRank)

    @property
    def group_name(self) -> str:
        return distributed_c10d._get_process_group_name(self)

    def get_group_store(self) -> FakeStore:
        return self.store

    def set_timeout(self, timeout: Any) -> None:
        """Nothing ever waits."""

    def _set_sequence_number_for_group(self) -> None:
        """torch calls this on each new gloo group."""
