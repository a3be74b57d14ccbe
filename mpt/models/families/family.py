"""What a model family supplies: a translation of its config, and a table of its weights' names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mpt.errors import require
from mpt.models.config import PROJECTIONS, GPTConfig
from mpt.models.layers import AttentionSpec

Shapes = Mapping[str, tuple[int, ...]]

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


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
            return torch.stack([member.unflatten(0, (-1, self.run)) for member in members], 1).flatten(0, 2)
        stacked = members[0] if len(members) == 1 else torch.cat(list(members))
        return stacked.T.contiguous() if self.transposed else stacked

    def read(self, lazy: Any, member: str, index: tuple[slice, ...], shapes: Shapes) -> Tensor:
        """A rectangle of `member`, out of a lazy slice of this tensor."""
        rows, *columns = index
        place = self.members.index(member)
        if self.run:
            # Read the whole runs that cover the rows, with the other members' runs between them.
            first_run = rows.start // self.run
            end_run = -(-rows.stop // self.run)
            stride = self.run * len(self.members)
            covering = lazy[first_run * stride : end_run * stride, *columns]
            own = covering.unflatten(0, (end_run - first_run, -1, self.run))[:, place].flatten(0, 1)
            skipped = rows.start % self.run
            return own[skipped : skipped + rows.stop - rows.start]
        before = sum(shapes[earlier][0] for earlier in self.members[:place])
        index = (slice(before + rows.start, before + rows.stop), *columns)
        return lazy[index[::-1]].T if self.transposed else lazy[index]


@dataclass(frozen=True)
class Family:
    causal_lm_class: str
    classifier_class: str
    read_config: Callable[[Any], GPTConfig]
    trunk_prefix: str
    """The start of every name but the head's. Some checkpoints leave it out."""
    trunk: Mapping[str, str]
    """From the name of each Hugging Face module outside the blocks to mpt's name for it."""
    block_prefix: str
    block: Mapping[str, tuple[str, ...]]
    """From the name of each Hugging Face module in a block to the modules of mpt that it stacks."""
    transposed: bool = False
    """Whether the blocks' matrices are stored `[in, out]`."""
    stacks_by_head: bool = False
    """Whether the fused query, key and value are stored head by head."""
    derived: tuple[str, ...] = ()
    """Endings of the names of buffers that some checkpoints carry and that the config determines."""

    def stored_tensors(self, shapes: Shapes, config: GPTConfig) -> Iterator[Stored]:
        """The Hugging Face tensors of a model whose whole tensors have these names and shapes."""
        for name, members, run in self._modules(config):
            if f"{members[0]}.lora_A" in shapes:
                yield Stored(f"{name}.lora_A.weight", (f"{members[0]}.lora_A",))
            for theirs, kind in (("weight", "weight"), ("bias", "bias"), ("lora_B.weight", "lora_B")):
                if f"{members[0]}.{kind}" in shapes:
                    transposed = self.transposed and kind == "weight" and members[0].endswith(PROJECTIONS)
                    yield Stored(f"{name}.{theirs}", tuple(f"{member}.{kind}" for member in members), transposed, run)

    def _modules(self, config: GPTConfig) -> Iterator[tuple[str, tuple[str, ...], int | None]]:
        """Each Hugging Face module that the model may have, mpt's modules that it stacks, and its `Stored.run`."""
        yield "lm_head", ("head",), None
        yield "score", ("score",), None
        for theirs, module in self.trunk.items():
            yield self.trunk_prefix + theirs, (module,), None
        for depth, layer in enumerate(config.layers):
            run = None
            if self.stacks_by_head and isinstance(layer.mixer, AttentionSpec):
                run = layer.mixer.head_dim
            for theirs, ours in self.block.items():
                name = f"{self.trunk_prefix}{self.block_prefix}{depth}.{theirs}"
                members = tuple(f"layers.{depth}.{member}" for member in ours)
                yield name, members, run if len(members) > 1 else None


def read_activation(field: str, name: str) -> str:
    require(name in _ACTIVATIONS, f"mpt does not support {field}={name}; it has {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]
