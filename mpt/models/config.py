"""The architecture that every family translates into."""

import math
import re
from dataclasses import dataclass

from mpt.errors import require, require_choice

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")
PROJECTIONS = ("attention.query", "attention.key", "attention.value", "attention.out", "mlp.gate", "mlp.up", "mlp.down")
MAX_ROTARY_VALUES = 1 << 29


@dataclass(frozen=True)
class GPTConfig:
    """The defaults are GPT-2's."""

    vocab_size: int
    num_layers: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    max_positions: int
    num_kv_heads: int | None = None
    head_size: int | None = None
    rms_norm: bool = False
    norm_eps: float = 1e-5
    activation: str = "gelu_tanh"
    gated_mlp: bool = False
    attention_bias: bool = True
    attention_out_bias: bool | None = None
    """None follows `attention_bias`."""
    mlp_bias: bool = True
    tied_embeddings: bool = True
    attention_scale: float | None = None
    """None is one over the root of the head size."""
    scale_by_depth: bool = False
    """Divides the scores of layer n, counted from 1, by n."""
    rotary_frequencies: tuple[float, ...] | None = None
    """Radians a position, for each pair of a head's features. None learns a table of positions instead."""
    rotary_amplitude: float = 1.0
    alibi: bool = False
    """Lowers attention scores with distance, in place of any table of positions."""
    position_offset: int = 0
    """Unused rows at the start of the learned table."""
    windows: tuple[int | None, ...] = ()
    """For each layer, how many positions a query sees, its own included. None or empty is all of them."""
    qk_norm: bool = False
    post_norm: bool = False
    """Norms follow the residual additions instead of opening the branches."""
    embedding_norm: bool = False
    final_norm: bool = True
    embedding_size: int | None = None
    """The width of the embedding and the heads, if projections stand between them and the blocks."""
    hidden_dropout: float = 0.0
    """Only a record of what the checkpoint asks for: a batch brings its own dropout."""
    attention_dropout: float = 0.0
    """Likewise, and never applied."""
    init_std: float = 0.02
    eos_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_choice("activation", self.activation, ACTIVATIONS)
        sizes = (self.vocab_size, self.num_layers, self.hidden_size, self.ffn_size, self.num_heads, self.max_positions)
        require(min(sizes) > 0, f"A model's sizes must be above 0: {sizes}.")
        require(self.num_heads % self.kv_heads == 0, "The number of KV heads must divide that of the query heads.")
        require(self.head_size or self.hidden_size % self.num_heads == 0, "The heads must divide the hidden size.")
        require(all(window is None or window > 0 for window in self.windows), "A sliding_window must be above 0.")
        for name in ("norm_eps", "init_std"):
            value = getattr(self, name)
            require(0 <= value < math.inf, f"A model's {name} must be finite and at least 0, not {value}.")
        for rate in (self.hidden_dropout, self.attention_dropout):
            require(0 <= rate < 1, f"A model's dropout rates must be at least 0 and below 1, not {rate}.")
        if self.rotary_frequencies is not None:
            self._check_rotary(self.rotary_frequencies)

    def _check_rotary(self, frequencies: tuple[float, ...]) -> None:
        require(self.head_dim % 2 == 0, f"Rotary embeddings need an even head size, not {self.head_dim}.")
        is_finite = all(map(math.isfinite, (*frequencies, self.rotary_amplitude)))
        require(is_finite, "The model's rope parameters give frequencies that are not finite.")
        require(
            self.max_positions * self.head_dim <= MAX_ROTARY_VALUES,
            f"A rotary table of {self.max_positions:,} positions x {self.head_dim} features is over the limit of "
            f"{MAX_ROTARY_VALUES:,} values. Lower max_position_embeddings or the rope factor in config.json.",
        )

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_dim(self) -> int:
        return self.head_size or self.hidden_size // self.num_heads

    @property
    def flops_per_token(self) -> int:
        """The FLOPs per token of all the blocks' linears, in a forward pass."""
        widths = 2 * (self.num_heads + self.kv_heads) * self.head_dim + (2 + self.gated_mlp) * self.ffn_size
        return 2 * self.num_layers * self.hidden_size * widths

    @property
    def flops_per_pair(self) -> int:
        """The FLOPs of attention per pair of a query and a key that it sees, over all layers, in a forward pass."""
        return 4 * self.num_layers * self.num_heads * self.head_dim

    @property
    def head_flops(self) -> int:
        """The FLOPs of the vocabulary head per scored row, in a forward pass."""
        return 2 * self.vocab_size * (self.embedding_size or self.hidden_size)

    @property
    def head_cost(self) -> float:
        """The vocabulary head's FLOPs, in layers."""
        return self.head_flops * self.num_layers / self.flops_per_token

    def check_tp(self, tp: int) -> None:
        heads, kv_heads = self.num_heads, self.kv_heads
        workable = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
        require(
            tp in workable,
            f"parallel.tp={tp} cannot split {heads} query heads and {kv_heads} KV heads. "
            f"These would work: {', '.join(map(str, workable))}.",
        )


@dataclass(frozen=True)
class Adapter:
    """Where a model has low-rank factors."""

    rank: int
    alpha: float
    groups: tuple[tuple[str, ...], ...]
    """Each group of `PROJECTIONS` is one Hugging Face module, and so has one `lora_A`, named after its first."""
    layers: tuple[int, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factors(self, name: str) -> tuple[str, str] | None:
        """The names of the A and the B that add to the whole tensor `name`."""
        if match := re.fullmatch(r"(layers\.(\d+)\.)(.+)\.weight", name):
            for group in self.groups if int(match[2]) in self.layers else ():
                if match[3] in group:
                    return f"{match[1]}{group[0]}.lora_A", f"{match[1]}{match[3]}.lora_B"
        return None
