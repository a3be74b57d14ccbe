"""What a model family supplies: a translation of its config, and a table of its weights' names."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mpt.errors import require
from mpt.models.config import PROJECTIONS, GPTConfig
from mpt.models.families.experts import ExpertNames
from mpt.models.families.stored import Shapes, Stored
from mpt.models.layers import AttentionSpec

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
    block_tensors: Mapping[str, str] = field(default_factory=dict)
    """From the name of each tensor in a block that is neither a module's weight nor its bias, to mpt's name for it."""
    experts: ExpertNames | None = None
    carried: Callable[[Any], tuple[str, ...]] | None = None
    """From the config, the starts of the names of tensors that mpt does not run. An export copies them."""
    published_fields: Mapping[str, str] = field(default_factory=dict)
    """From transformers 5's name for a field of config.json to the name that other readers know."""

    def stored_tensors(self, shapes: Shapes, config: GPTConfig, fused: bool = False) -> Iterator[Stored]:
        """The Hugging Face tensors of a model whose whole tensors have these names and shapes.

        The experts are stored as the family publishes them or, with `fused`, as transformers holds them in memory.
        """
        for tensor in self._stored_tensors(shapes, config, fused):
            yield replace(tensor, name=self.experts.published(tensor.name)) if self.experts and not fused else tensor

    def _stored_tensors(self, shapes: Shapes, config: GPTConfig, fused: bool) -> Iterator[Stored]:
        for name, members, run in self._modules(config):
            if f"{members[0]}.lora_A" in shapes:
                yield Stored(f"{name}.lora_A.weight", (f"{members[0]}.lora_A",))
            for theirs, kind in (("weight", "weight"), ("bias", "bias"), ("lora_B.weight", "lora_B")):
                if f"{members[0]}.{kind}" in shapes:
                    transposed = self.transposed and kind == "weight" and members[0].endswith(PROJECTIONS)
                    yield Stored(f"{name}.{theirs}", tuple(f"{member}.{kind}" for member in members), transposed, run)
        for depth, (theirs, ours) in itertools.product(range(config.num_layers), self.block_tensors.items()):
            if f"layers.{depth}.{ours}" in shapes:
                yield Stored(self.block_name(depth) + theirs, (f"layers.{depth}.{ours}",))
        if self.experts:
            for depth, moe in config.moe_specs.items():
                yield from self.experts.stored_tensors(self.block_name(depth), depth, moe.experts, shapes, fused)

    def block_name(self, depth: int) -> str:
        """The start of the Hugging Face names in a block."""
        return f"{self.trunk_prefix}{self.block_prefix}{depth}."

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
                name = self.block_name(depth) + theirs
                members = tuple(f"layers.{depth}.{member}" for member in ours)
                yield name, members, run if len(members) > 1 else None


def read_activation(key: str, name: str) -> str:
    require(name in _ACTIVATIONS, f"mpt does not support {key}={name}; it has {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]
