"""Frees tensors' device memory while they are not in use. Views of them stay valid, though their address changes."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class Offload:
    """`kept` wait in host memory, and `zeroed` come back as zeros. Storage that any of `spared` uses is left alone."""

    def __init__(
        self, kept: Iterable[Tensor] = (), zeroed: Iterable[Tensor] = (), spared: Iterable[Tensor] = ()
    ) -> None:
        in_use = {tensor.untyped_storage().data_ptr() for tensor in spared}
        self._entries: list[tuple[Tensor, Tensor | None]] = []
        for tensors, keep in ((kept, True), (zeroed, False)):
            for storage in (tensor.untyped_storage() for tensor in tensors):
                if storage.data_ptr() not in in_use:
                    in_use.add(storage.data_ptr())
                    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                    host = torch.empty(len(whole), dtype=torch.uint8, pin_memory=whole.is_cuda) if keep else None
                    self._entries.append((whole, host))

    def park(self) -> None:
        for whole, host in self._entries:
            if host is not None:
                host.copy_(whole, non_blocking=True)
            whole.untyped_storage().resize_(0)

    def fetch(self) -> None:
        for whole, host in self._entries:
            whole.untyped_storage().resize_(len(whole))
            whole.zero_() if host is None else whole.copy_(host, non_blocking=True)

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        self.park()
        try:
            yield
        finally:
            self.fetch()

    @contextlib.contextmanager
    def fetched(self) -> Iterator[None]:
        self.fetch()
        try:
            yield
        finally:
            self.park()
