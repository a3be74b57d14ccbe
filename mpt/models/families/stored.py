"""How a tensor in a checkpoint holds mpt's whole tensors, so that it can be written whole and read by rectangles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]
Index = tuple[slice, ...]


@dataclass(frozen=True)
class Stored:
    """A Hugging Face tensor: mpt's whole tensors `members`, stacked by rows."""

    name: str
    members: tuple[str, ...]
    transposed: bool = False
    run: int | None = None
    """If the members are interleaved, the number of consecutive rows that belong to one member."""

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        size = (sum(shapes[member][0] for member in self.members), *shapes[self.members[0]][1:])
        return size[::-1] if self.transposed else size

    def join(self, members: Sequence[Tensor]) -> Tensor:
        if self.run:
            stacked = torch.stack([member.unflatten(0, (-1, self.run)) for member in members], 1).flatten(0, 2)
        else:
            stacked = members[0] if len(members) == 1 else torch.cat(list(members))
        return stacked.T.contiguous() if self.transposed else stacked

    def read(self, lazy: Any, member: str, index: Index, shapes: Shapes) -> Tensor:
        """A rectangle of `member`, out of a lazy slice of this tensor."""
        rows, *columns = index
        place = self.members.index(member)
        if self.run:
            # Read the whole runs that cover the rows, with the other members' runs between them.
            first_run = rows.start // self.run
            end_run = -(-rows.stop // self.run)
            stride = self.run * len(self.members)
            covering = self._read_stacked(lazy, (slice(first_run * stride, end_run * stride), *columns))
            own = covering.unflatten(0, (end_run - first_run, -1, self.run))[:, place].flatten(0, 1)
            skipped = rows.start % self.run
            return own[skipped : skipped + rows.stop - rows.start]
        before = sum(shapes[earlier][0] for earlier in self.members[:place])
        return self._read_stacked(lazy, (slice(before + rows.start, before + rows.stop), *columns))

    def _read_stacked(self, lazy: Any, index: Index) -> Tensor:
        return lazy[index[::-1]].T if self.transposed else lazy[index]


@dataclass(frozen=True)
class StoredConvolution(Stored):
    """The weight of a depthwise convolution, `[channels, 1, width]`. Its members are `[channels, width]`."""

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        channels, width = super().shape(shapes)
        return channels, 1, width

    def join(self, members: Sequence[Tensor]) -> Tensor:
        return super().join(members).unsqueeze(1)

    def _read_stacked(self, lazy: Any, index: Index) -> Tensor:
        channels, taps = index
        return lazy[channels, :, taps].squeeze(1)


@dataclass(frozen=True, kw_only=True)
class StoredExperts(Stored):
    """A tensor `[experts, ...]`. Its members are listed expert by expert, and each expert is laid out as a `Stored`."""

    experts: int

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        return self.experts, *self._expert(0).shape(shapes)

    def join(self, members: Sequence[Tensor]) -> Tensor:
        return torch.stack([self._expert(expert).join(members[self._span(expert)]) for expert in range(self.experts)])

    def read(self, lazy: Any, member: str, index: Index, shapes: Shapes) -> Tensor:
        expert = self._expert_of[member]
        return self._expert(expert).read(self._select(lazy, expert), member, index, shapes)

    def _select(self, lazy: Any, expert: int) -> Any:
        return _OneExpert(lazy, expert)

    @cached_property
    def _expert_of(self) -> dict[str, int]:
        return {member: expert for expert in range(self.experts) for member in self.members[self._span(expert)]}

    def _span(self, expert: int) -> slice:
        count = len(self.members) // self.experts
        return slice(expert * count, (expert + 1) * count)

    def _expert(self, expert: int) -> Stored:
        return Stored(self.name, self.members[self._span(expert)], self.transposed, self.run)


@dataclass(frozen=True, kw_only=True)
class StoredExpertFactors(StoredExperts):
    """PEFT's `lora_B` for all of a layer's experts, `[out, rank * experts]`. The expert varies fastest."""

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        experts, outputs, rank = super().shape(shapes)
        return outputs, rank * experts

    def join(self, members: Sequence[Tensor]) -> Tensor:
        return super().join(members).permute(1, 2, 0).flatten(1).contiguous()

    def _select(self, lazy: Any, expert: int) -> Any:
        return _OneExpertsColumns(lazy, expert, self.experts)


@dataclass(frozen=True)
class _OneExpertsColumns:
    lazy: Any
    expert: int
    experts: int

    def __getitem__(self, index: Index) -> Tensor:
        rows, ranks = index
        return self.lazy[rows, ranks.start * self.experts : ranks.stop * self.experts][:, self.expert :: self.experts]


@dataclass(frozen=True)
class _OneExpert:
    lazy: Any
    expert: int

    def __getitem__(self, index: Index) -> Tensor:
        return self.lazy[slice(self.expert, self.expert + 1), *index][0]
