"""Sends samples to other ranks, and brings back the per-token fields that they get there."""

from collections.abc import Collection, Sequence
from typing import TypeVar

from mpt.data.flat import ARRAY_FIELDS, JoinedArrays, flatten, unflatten
from mpt.data.sample import Sample
from mpt.parallel.axis import Axis

Message = TypeVar("Message")


class Shipment:
    def __init__(
        self,
        outgoing: Sequence[Sequence[Sample]],
        axis: Axis,
        replica: Axis | None = None,
        without: Collection[str] = (),
    ) -> None:
        """Sends `outgoing[r]` to rank r of `axis`. All its ranks make the same calls.

        Ranks of a `replica` hold the same samples, so only its first one sends, and it passes on what it receives.
        The copies lack the arrays that `without` names.
        """
        self._axis, self._replica = axis, replica or Axis()
        self._sent = {rank: samples for rank, samples in enumerate(outgoing) if samples and rank != axis.rank}
        received = self._deliver({rank: flatten(samples, without) for rank, samples in self._sent.items()})
        self._copies = {rank: unflatten(flat) for rank, flat in received.items()}
        self._as_received = {copy: vars(copy).copy() for copies in self._copies.values() for copy in copies}
        by_sender = self._copies | {axis.rank: list(outgoing[axis.rank])}
        self.arrived = [sample for rank in sorted(by_sender) for sample in by_sender[rank]]
        """In the order of their senders. All are copies, except those that this rank gave itself."""

    def return_arrays(self) -> None:
        """Gives the originals each array that has been assigned to their copies."""
        returned = self._deliver({rank: self._new_arrays(copies) for rank, copies in self._copies.items()})
        for rank, fields in returned.items():
            for name, joined in fields.items():
                for sample, array in zip(self._sent[rank], joined.split(), strict=True):
                    if array is not None:
                        setattr(sample, name, array)

    def _new_arrays(self, copies: Sequence[Sample]) -> dict[str, JoinedArrays]:
        fields = {}
        for name in ARRAY_FIELDS:
            pairs = [(getattr(copy, name), self._as_received[copy][name]) for copy in copies]
            if any(array is not before for array, before in pairs):
                fields[name] = JoinedArrays.of([None if array is before else array for array, before in pairs])
        return fields

    def _deliver(self, messages: dict[int, Message]) -> dict[int, Message]:
        """Takes messages by receiver, and returns them by sender."""
        sends = self._replica.is_first
        received = self._axis.exchange([messages.get(rank) if sends else None for rank in range(self._axis.size)])
        return self._replica.broadcast_object({rank: each for rank, each in enumerate(received) if each is not None})
