"""Frees tensors' device memory while they are not in use. Views of them stay valid, though their address changes."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

# torch rounds each pinned allocation up to a power of two.
PIECE_BYTES = 1 << 24


class Offload:
    """`kept` wait in host memory, and `zeroed` come back as zeros. Storage that any of `spared` uses is left alone."""

    def __init__(
        self, kept: Iterable[Tensor] = (), zeroed: Iterable[Tensor] = (), spared: Iterable[Tensor] = ()
    ) -> None:
        # After a failure, another thread saves the tensors, and must not find them freed.
        self._lock = threading.RLock()
        self._is_parked = False
        self._addresses = {tensor.untyped_storage().data_ptr() for tensor in spared}
        """The storages that are spared, or have an entry already."""
        self._entries: list[tuple[Tensor, list[tuple[Tensor, Tensor]]]] = []
        """Each storage as bytes, and its pieces with their host buffers. One that comes back as zeros has no pieces."""
        for tensor in kept:
            self._add(tensor.untyped_storage(), keep=True)
        for tensor in zeroed:
            self._add(tensor.untyped_storage(), keep=False)

    def _add(self, storage: torch.UntypedStorage, keep: bool) -> None:
        if storage.data_ptr() in self._addresses:
            return
        self._addresses.add(storage.data_ptr())
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        pieces = whole.split(PIECE_BYTES) if keep else ()
        pairs = [(piece, torch.empty(len(piece), dtype=torch.uint8, pin_memory=whole.is_cuda)) for piece in pieces]
        self._entries.append((whole, pairs))

    @property
    def nbytes(self) -> int:
        return sum(len(whole) for whole, _ in self._entries)

    def park(self) -> None:
        with self._lock:
            if self._is_parked:
                return
            for whole, pairs in self._entries:
                for piece, host in pairs:
                    host.copy_(piece, non_blocking=True)
                whole.untyped_storage().resize_(0)
            self._is_parked = True

    def fetch(self) -> None:
        with self._lock:
            if not self._is_parked:
                return
            for whole, pairs in self._entries:
                whole.untyped_storage().resize_(len(whole))
                for piece, host in pairs:
                    piece.copy_(host, non_blocking=True)
                if not pairs:
                    whole.zero_()
            self._is_parked = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the tensors on the device for another thread, while calls to `park` wait."""
        with self._lock:
            self.fetch()
            yield

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        self.park()
        try:
            yield
        finally:
            self.fetch()

    @contextlib.contextmanager
    def fetched(self) -> Iterator[None]:
        """Inside another such block it does nothing, since the outer one still reads the tensors."""
        was_parked = self._is_parked
        self.fetch()
        try:
            yield
        finally:
            if was_parked:
                self.park()
