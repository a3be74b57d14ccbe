"""The architecture that every family translates into: a spec for each layer, and what surrounds the layers."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from mpt.errors import UsageError, require
from mpt.models.layers import AttentionSpec, DeltaNetSpec, LayerSpec, MoESpec, NormSpec
from mpt.models.layers.spec import SublayerSpec
from mpt.models.rotary import RotarySpec
from mpt.models.shorthand import expand_shorthand
from mpt.parallel.layout import Layout
from mpt_kernels.recurrence import CHUNK

MLP_PROJECTIONS = ("mlp.gate", "mlp.up", "mlp.down")
SHARED_PROJECTIONS = ("mlp.shared.gate", "mlp.shared.up", "mlp.shared.down")
ATTENTION_PROJECTIONS = ("attention.query", "attention.key", "attention.value", "attention.gate", "attention.out")
DELTA_NET_PROJECTIONS = tuple(
    f"attention.delta_{name}" for name in ("query", "key", "value", "gate", "beta", "decay", "out")
)
PROJECTIONS = (*ATTENTION_PROJECTIONS, *DELTA_NET_PROJECTIONS, *MLP_PROJECTIONS, *SHARED_PROJECTIONS)
# Each expert has factors of its own for these two groups.
EXPERTS_GATE_UP = ("mlp.experts.gate", "mlp.experts.up")
EXPERTS_DOWN = ("mlp.experts.down",)
_POSITIONAL = ("vocab_size", "num_layers", "hidden_size", "ffn_size", "num_heads", "max_positions")


@dataclass(frozen=True, kw_only=True)
class _Fields:
    """These stand apart from `GPTConfig`, so that its constructor can call the one that `dataclass` writes."""

    vocab_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    embedding_norm: NormSpec | None = None
    tied_embeddings: bool = True
    embedding_size: int | None = None
    """The width of the embedding and the heads, if projections stand between them and the layers."""
    rotary_frequencies: tuple[float, ...] | None = None
    """Radians per position, for each pair of a head's features. None is a model without rotary embeddings."""
    rotary_amplitude: float = 1.0
    window_rotary: RotarySpec | None = None
    """The rotary embedding of the layers with a window, if it is not that of the others."""
    embedding_scale: float = 1.0
    """The factor on the embedding's rows as they enter the model. A tied head does not use it."""
    position_offset: int = 0
    """The number of unused rows at the start of a learned table of positions."""
    hidden_dropout: float = 0.0
    """Only a record of what the checkpoint asks for: a batch brings its own dropout."""
    attention_dropout: float = 0.0
    """Also only a record. It is never applied."""
    init_std: float = 0.02
    eos_ids: tuple[int, ...] = ()


class GPTConfig(_Fields):
    """Takes either `layers` and `final_norm` as specs, or the flat keywords of `expand_shorthand` in their place."""

    def __init__(self, *sizes: int, **fields: Any) -> None:
        positional = dict(zip(_POSITIONAL[: len(sizes)], sizes, strict=True))
        # Unlike `|`, this refuses a size that is given both by position and by name.
        fields = dict(**positional, **fields)
        if "layers" not in fields:
            fields = expand_shorthand(**fields)
        super().__init__(**fields)
        self._check()

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def hidden_size(self) -> int:
        return self.layers[0].norm.size

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """The token mixers that are softmax attention, in order of depth."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def row_multiple(self) -> int:
        """A delta net pads each prompt and each completion to whole chunks, which then take memory."""
        return CHUNK if any(isinstance(layer.mixer, DeltaNetSpec) for layer in self.layers) else 1

    @property
    def moe_specs(self) -> dict[int, MoESpec]:
        """The feed-forward parts that are mixtures of experts, by depth."""
        parts = (layer.feed_forward for layer in self.layers)
        return {depth: part for depth, part in enumerate(parts) if isinstance(part, MoESpec)}

    @property
    def alibi(self) -> bool:
        return any(attention.alibi for attention in self.attention_specs)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(attention.window for attention in self.attention_specs)

    @property
    def rotary(self) -> RotarySpec | None:
        return None if self.rotary_frequencies is None else RotarySpec(self.rotary_frequencies, self.rotary_amplitude)

    @property
    def learns_positions(self) -> bool:
        return self.rotary_frequencies is None and not self.alibi

    @property
    def flops_per_token(self) -> int:
        """The FLOPs per token of all the layers' linears, in a forward pass."""
        return sum(layer.flops_per_token for layer in self.layers)

    @property
    def flops_per_pair(self) -> int:
        """The FLOPs of attention per pair of a query and a key that it sees, over all layers, in a forward pass."""
        return sum(layer.mixer.flops_per_pair for layer in self.layers)

    @property
    def head_flops(self) -> int:
        """The FLOPs of the vocabulary head per scored row, in a forward pass."""
        return 2 * self.vocab_size * (self.embedding_size or self.hidden_size)

    def projections(self, depths: Collection[int]) -> set[str]:
        """The names, as in `Adapter.groups`, of the kinds of projection that the layers at these depths may have."""
        names: set[str] = set()
        for mixer in {self.layers[depth].mixer for depth in depths}:
            names.update(DELTA_NET_PROJECTIONS if isinstance(mixer, DeltaNetSpec) else ATTENTION_PROJECTIONS)
        for part in {self.layers[depth].feed_forward for depth in depths}:
            if isinstance(part, MoESpec):
                names.update(EXPERTS_GATE_UP, EXPERTS_DOWN, SHARED_PROJECTIONS if part.shared else ())
            else:
                names.update(MLP_PROJECTIONS)
        return names

    def with_feed_forward(self, spec: SublayerSpec, depths: Collection[int]) -> "GPTConfig":
        """The same model with another feed-forward part at these depths."""
        layers = list(self.layers)
        for depth in depths:
            layers[depth] = replace(layers[depth], feed_forward=spec)
        return replace(self, layers=tuple(layers))

    def check_tp(self, tp: int, section: str = "parallel") -> None:
        sublayers = dict.fromkeys(sublayer for layer in self.layers for sublayer in layer.sublayers)
        limits = [limit for sublayer in sublayers if (limit := sublayer.tp_limit)]
        for limit in limits:
            if tp not in limit.sizes:
                workable = sorted(limit.sizes.intersection(*(other.sizes for other in limits)))
                listed = ", ".join(map(str, workable))
                raise UsageError(f"{section}.tp={tp} cannot split {limit.subject}. These would work: {listed}.")

    def check_cp(self, tp: int, cp: int, dp: int, section: str = "parallel") -> None:
        """`section` is that of the keys which set this split."""
        if cp > 1 and cp not in (sizes := self.cp_sizes(tp, dp)):
            heads = " and ".join(dict.fromkeys(str(layer.mixer.separable_heads) for layer in self.layers))
            raise UsageError(
                f"{section}.tp={tp} x {section}.cp={cp} cannot split layers of {heads} heads. With this TP and {dp} "
                f"data-parallel ranks, these values of {section}.cp would work: {', '.join(map(str, sizes))}."
            )

    def cp_sizes(self, tp: int, dp: int) -> list[int]:
        """The CP sizes that divide `dp`, and that leave every rank the same number of heads."""
        heads = math.gcd(*(layer.mixer.separable_heads for layer in self.layers))
        return [cp for cp in range(1, dp + 1) if dp % cp == 0 and heads % (tp * cp) == 0]

    def check_split(self, layout: Layout) -> None:
        tp = layout.tp.size
        section = layout.section
        self.check_tp(tp, section)
        self.check_cp(tp, layout.cp.size, layout.dp.size, section)
        sizes = self.ep_sizes(tp, layout.dp.size)
        if layout.ep.size not in sizes:
            experts = " or ".join(dict.fromkeys(str(spec.experts) for spec in self.moe_specs.values()))
            raise UsageError(
                f"{section}.tp={tp} x {section}.ep={layout.ep.size} cannot split {experts} experts. With this TP and "
                f"{layout.dp.size} data-parallel ranks, these values of {section}.ep would work: "
                f"{', '.join(map(str, sizes))}."
            )

    def ep_sizes(self, tp: int, dp: int) -> list[int]:
        """The EP sizes that divide `dp`, and that leave every rank the same number of experts."""
        experts = math.gcd(*(spec.experts for spec in self.moe_specs.values()))
        return [ep for ep in range(1, dp + 1) if dp % ep == 0 and experts % (tp * ep) == 0]

    def changed_fields(self, other: Mapping[str, Any], ignored: Collection[str]) -> list[str]:
        """The paths, such as `layers.norm.eps`, at which the `asdict` of another config differs from this one's."""
        own = {name: value for name, value in asdict(self).items() if name not in ignored}
        paths = (path for name, value in own.items() for path in _differences(name, value, other.get(name)))
        # The path stops at `layers` only where there are more or fewer of them.
        return ["num_layers" if path == "layers" else path for path in dict.fromkeys(paths)]

    def _check(self) -> None:
        require(self.layers, "A model must have at least one layer.")
        sizes = (self.vocab_size, self.hidden_size, self.max_positions)
        require(min(sizes) > 0, f"A model's sizes must be above 0: {sizes}.")
        norms = [self.embedding_norm, *(layer.norm for layer in self.layers), self.final_norm]
        widths = sorted({norm.size for norm in norms if norm})
        require(len(widths) == 1, f"A model's layers and norms must have one hidden size, not {widths}.")
        std = self.init_std
        require(0 <= std < math.inf, f"A model's init_std must be finite and at least 0, not {std}.")
        for rate in (self.hidden_dropout, self.attention_dropout):
            require(0 <= rate < 1, f"A model's dropout rates must be at least 0 and below 1, not {rate}.")
        for rotary in filter(None, (self.rotary, self.window_rotary)):
            for head_dim in {attention.head_dim for attention in self.attention_specs}:
                rotary.check(self.max_positions, head_dim)


def _differences(path: str, own: Any, other: Any) -> Iterator[str]:
    if isinstance(own, dict) and isinstance(other, dict) and own.keys() == other.keys():
        for name in own:
            yield from _differences(f"{path}.{name}", own[name], other[name])
    elif isinstance(own, tuple) and isinstance(other, tuple) and len(own) == len(other):
        for own_item, other_item in zip(own, other, strict=True):
            yield from _differences(path, own_item, other_item)
    elif own != other:
        yield path


@dataclass(frozen=True)
class Adapter:
    """Where a model has low-rank factors."""

    rank: int
    alpha: float
    groups: tuple[tuple[str, ...], ...]
    """Each group of projections is one Hugging Face matrix, and so has one `lora_A`, named after its first."""
    layers: tuple[int, ...]
    doubles_gate_up: bool = False
    """The experts' gate and up share factors of twice the rank, at the same scale. PEFT makes such adapters."""

    def rank_of(self, group: tuple[str, ...]) -> int:
        return 2 * self.rank if self.doubles_gate_up and group == EXPERTS_GATE_UP else self.rank

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factors(self, name: str) -> tuple[str, str] | None:
        """The names of the A and the B that add to the whole tensor `name`."""
        match = re.fullmatch(r"(?P<parent>layers\.(?P<depth>\d+)\.(?P<module>.+?)(\.\d+)?)\.(?P<own>\w+)\.weight", name)
        if not match or int(match["depth"]) not in self.layers:
            return None
        for group in self.groups:
            # A group's names leave out an expert's number.
            if f"{match['module']}.{match['own']}" in group:
                first = group[0].rpartition(".")[2]
                return f"{match['parent']}.{first}.lora_A", f"{match['parent']}.{match['own']}.lora_B"
        return None
