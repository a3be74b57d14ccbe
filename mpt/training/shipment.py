"""Sends samples to other ranks, and brings back the per-token fields that they get there."""

from collections.abc import Collection, Sequence
from typing import TypeVar

from mpt.data.flat import ARRAY_FIELDS, JoinedArrays, flatten, unflatten
from mpt.data.sample import Sample
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout

Message = TypeVar("Message")


class Shipment:
    def __init__(
        self,
        outgoing: Sequence[Sequence[Sample]],
        axis: Axis,
        replica: Axis | None = None,
        without: Collection[str] = (),
        receivers: Axis | None = None,
    ) -> None:
        """Sends `outgoing[r]` to rank r of `axis`. All its ranks make the same calls.

        Ranks of a `replica` hold the same samples, so only its first one sends, and it passes on what it receives.
        `receivers` is this rank's replica as a receiver, if that is another. The copies lack the arrays that `without`
        names.
        """
        self._axis, self._replica = axis, replica or Axis()
        self._receivers = receivers or self._replica
        # A rank keeps what it gives itself, unless its other receivers need copies.
        kept = {} if receivers else {axis.rank: list(outgoing[axis.rank])}
        self._sent = {rank: samples for rank, samples in enumerate(outgoing) if samples and rank not in kept}
        messages = {rank: flatten(samples, without) for rank, samples in self._sent.items() if self._replica.is_first}
        received = self._deliver(messages, self._receivers)
        self._copies = {rank: unflatten(flat) for rank, flat in received.items()}
        self._as_received = {copy: vars(copy).copy() for copies in self._copies.values() for copy in copies}
        by_sender = self._copies | kept
        self.arrived = [sample for rank in sorted(by_sender) for sample in by_sender[rank]]
        """In the order of their senders. All are copies, except those that this rank gave itself."""

    @staticmethod
    def between(
        source: Layout, target: Layout, outgoing: Sequence[Sequence[Sample]], without: Collection[str] = ()
    ) -> "Shipment":
        """Sends `outgoing[r]` from each replica of `source` to replica r of `target`, a layout of the same ranks."""
        if target is source:
            return Shipment(outgoing, source.dp, without=without)
        by_rank: list[Sequence[Sample]] = [()] * source.world.size
        # The replicas' first ranks are those that open the TP groups of the first stage.
        by_rank[: len(outgoing) * target.tp.size : target.tp.size] = outgoing
        return Shipment(by_rank, source.world, source.replica, without, target.replica)

    def return_arrays(self, names: Collection[str] = ARRAY_FIELDS) -> None:
        """Gives the originals each of these arrays that has been assigned to their copies."""
        copies = self._copies if self._receivers.is_first else {}
        returned = self._deliver({rank: self._new_arrays(each, names) for rank, each in copies.items()}, self._replica)
        for rank, fields in returned.items():
            for name, joined in fields.items():
                for sample, array in zip(self._sent[rank], joined.split(), strict=True):
                    if array is not None:
                        setattr(sample, name, array)

    def _new_arrays(self, copies: Sequence[Sample], names: Collection[str]) -> dict[str, JoinedArrays]:
        fields = {}
        for name in names:
            pairs = [(getattr(copy, name), self._as_received[copy][name]) for copy in copies]
            if any(array is not before for array, before in pairs):
                fields[name] = JoinedArrays.of([None if array is before else array for array, before in pairs])
        return fields

    def _deliver(self, messages: dict[int, Message], replica: Axis) -> dict[int, Message]:
        """Takes messages by receiver, and returns them by sender on all ranks of the receiver's `replica`."""
        received = self._axis.exchange([messages.get(rank) for rank in range(self._axis.size)])
        return replica.broadcast_object({rank: each for rank, each in enumerate(received) if each is not None})
