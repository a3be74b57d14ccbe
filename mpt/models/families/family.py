"""What a model family supplies: a translation of its config, and a table of its weights' names."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig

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
    transposed: bool


@dataclass(frozen=True)
class Family:
    causal_lm_class: str
    classifier_class: str
    read_config: Callable[[Any], GPTConfig]
    trunk_prefix: str
    """The start of every name but the head's. Some checkpoints leave it out."""
    trunk: Mapping[str, str]
    """Hugging Face's modules outside the blocks, and mpt's."""
    block_prefix: str
    block: Mapping[str, tuple[str, ...]]
    """Hugging Face's modules in a block, and those of mpt that each stacks."""
    transposed: bool = False
    """Whether the blocks' matrices are stored `[in, out]`."""
    derived: tuple[str, ...] = ()
    """Endings of the names of buffers that some checkpoints carry and that the config determines."""

    def stored_tensors(self, shapes: Mapping[str, tuple[int, ...]], layers: int) -> Iterator[Stored]:
        """The Hugging Face tensors of a model whose whole tensors have these names and shapes."""
        modules: list[tuple[str, tuple[str, ...]]] = [("lm_head", ("head",)), ("score", ("score",))]
        modules += [(self.trunk_prefix + theirs, (ours,)) for theirs, ours in self.trunk.items()]
        for depth in range(layers):
            for theirs, ours in self.block.items():
                name = f"{self.trunk_prefix}{self.block_prefix}{depth}.{theirs}"
                modules.append((name, tuple(f"layers.{depth}.{member}" for member in ours)))
        for name, members in modules:
            for kind in ("weight", "bias"):
                if shape := shapes.get(f"{members[0]}.{kind}"):
                    transposed = self.transposed and len(shape) == 2 and members[0].startswith("layers.")
                    yield Stored(f"{name}.{kind}", tuple(f"{member}.{kind}" for member in members), transposed)


def read_activation(field: str, name: str) -> str:
    require(name in _ACTIVATIONS, f"mpt does not support {field}={name}; it has {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]
