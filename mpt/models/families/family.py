"""What a model family supplies: a translation of its config, and a table of its weights' names."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mpt.errors import require
from mpt.models.config import PROJECTIONS, GPTConfig
from mpt.models.families.experts import ExpertNames
from mpt.models.families.rope import flat_rope_fields
from mpt.models.families.stored import Shapes, Stored, StoredConvolution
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
_TENSOR_KINDS = {"weight": "weight", "centered_weight": "weight", "bias": "bias", "lora_B": "lora_B.weight"}
"""From mpt's name for a module's tensor to Hugging Face's."""
WRAPPED_PREFIX = "model.language_model."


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
    """Whether attention's fused projections, such as the query, key and value, are stored head by head."""
    derived: tuple[str, ...] = ()
    """Endings of the names of buffers that some checkpoints carry and that the config determines."""
    block_tensors: Mapping[str, str] = field(default_factory=dict)
    """From the name of each tensor in a block that is neither a module's weight nor its bias, to mpt's name for it."""
    experts: ExpertNames | None = None
    carried: Callable[[Any], tuple[str, ...]] | None = None
    """From the config, the starts of the names of tensors that mpt does not run. An export copies them."""
    published_fields: Mapping[str, str] = field(default_factory=dict)
    """From transformers 5's name for a field of config.json to the name that other readers know."""
    rope_fields: Callable[[dict[str, Any]], dict[str, Any]] = flat_rope_fields
    """From `rope_parameters` to the fields that an exported config.json has in its place."""
    convolutions: tuple[str, ...] = ()
    """The modules of `block` that are depthwise convolutions."""
    other_prefixes: tuple[str, ...] = ()
    """What some checkpoints and adapters have in place of `trunk_prefix`."""
    published_prefixes: Mapping[str, str] = field(default_factory=dict)
    """From the start of a name in transformers' memory to its start in published files, where those differ."""
    vision_prefixes: tuple[str, ...] = ()
    """In a multimodal wrapper, the starts of the names of the tensors that read images. An export copies them."""

    def inside_wrapper(self, causal_lm_class: str, classifier_class: str, **fields: Any) -> "Family":
        """This family as the text model of a multimodal one, whose config has it as `text_config`."""

        def read_config(hf: Any) -> GPTConfig:
            # The head belongs to the wrapper, so the wrapper's config says whether it is tied.
            return replace(self.read_config(hf.text_config), tied_embeddings=bool(hf.tie_word_embeddings))

        return replace(
            self,
            causal_lm_class=causal_lm_class,
            classifier_class=classifier_class,
            read_config=read_config,
            trunk_prefix=WRAPPED_PREFIX,
            other_prefixes=(self.trunk_prefix,),
            **fields,
        )

    def carried_prefixes(self, hf: Any) -> tuple[str, ...]:
        return self.vision_prefixes + (self.carried(hf) if self.carried else ())

    def name_in_memory(self, key: str) -> str:
        """The name that transformers' own class gives to a tensor of a checkpoint or of an adapter."""
        renames = {published: own for own, published in self.published_prefixes.items()}
        renames |= dict.fromkeys((self.trunk_prefix, *self.other_prefixes), self.trunk_prefix)
        return _replace_prefix(key, renames)

    def exported_tensors(self, shapes: Shapes, config: GPTConfig) -> Iterator[Stored]:
        """The tensors of `stored_tensors`, with the names and in the form that the family is published in."""
        for tensor in self.stored_tensors(shapes, config, fused=bool(self.experts and self.experts.exports_fused)):
            yield replace(tensor, name=_replace_prefix(tensor.name, self.published_prefixes))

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
            form = StoredConvolution if name.endswith(self.convolutions) else Stored
            for kind, theirs in _TENSOR_KINDS.items():
                if f"{members[0]}.{kind}" in shapes:
                    transposed = self.transposed and kind == "weight" and members[0].endswith(PROJECTIONS)
                    yield form(f"{name}.{theirs}", tuple(f"{member}.{kind}" for member in members), transposed, run)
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


def _replace_prefix(name: str, renames: Mapping[str, str]) -> str:
    """The longest prefix that matches counts."""
    prefix = max(filter(name.startswith, renames), key=len, default=None)
    return name if prefix is None else renames[prefix] + name.removeprefix(prefix)


def require_fields(hf: Any, **supported: tuple[object, ...]) -> None:
    """Refuses any other value of these fields of the config. A field may also be missing."""
    for name, values in supported.items():
        value = getattr(hf, name, values[0])
        require(value in values, f"mpt does not support {name}={value} in {hf.model_type} models.")


def read_activation(key: str, name: str) -> str:
    require(name in _ACTIVATIONS, f"mpt does not support {key}={name}; it has {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]
