"""What the spec of a token mixer or of a feed-forward part must report.

The pipeline split, the planner, the KV cache and the FP8 adapter know a layer only through these answers.
"""

from collections.abc import Set
from typing import NamedTuple, Protocol

import torch
from torch import nn

from mpt.parallel.layout import Layout
from mpt_kernels.backend import Backend


class TPLimit(NamedTuple):
    sizes: frozenset[int]
    """The TP sizes that work."""
    subject: str
    """What the other sizes cannot split, for an error message."""


class Footprint(NamedTuple):
    """The number of values per token that a sublayer makes on one TP rank, with the Triton kernels."""

    saved: float
    """All that is kept for the backward pass, including the sublayer's input."""
    column_output: float
    """The result of the column-parallel linear with which the sublayer starts."""
    row_input: float
    """The input of the row-parallel linear with which it ends."""
    scratch: float = 0
    """What else it holds for a moment in either pass, such as the outputs of a token's experts before their sum."""
    forward_scratch: float | None = None
    """The same for a pass without gradients, if it differs."""

    @property
    def forward_peak(self) -> float:
        """The most that a pass without gradients holds at once."""
        scratch = self.scratch if self.forward_scratch is None else self.forward_scratch
        return max(self.column_output, scratch) + self.row_input


class HeadExchange(NamedTuple):
    """What context parallelism adds to a token mixer on one rank, in values per token of that rank."""

    exchanged: int
    """What goes through the two all-to-alls of a pass."""
    saved: int
    """What is kept for the backward pass, on top of the `Footprint`."""


class KVState(NamedTuple):
    """The keys and values that a layer caches on one TP rank, and the query heads that read them."""

    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    """How many positions a query sees, its own included. None is all of them."""


class RecurrentState(NamedTuple):
    """What a recurrent layer keeps per sequence on one TP rank: its convolution's last inputs, and a state in fp32."""

    conv_width: int
    channels: int
    shape: tuple[int, ...]


class SublayerSpec(Protocol):
    """A feed-forward part needs only this. Its module is called with `x`, the `TokenBatch`, its depth and `rows`.

    `x` is this TP rank's share of a sequence-parallel batch, and otherwise all of it. The model's last block may drop
    rows, and then `rows` says which rows of the batch are in `x`.
    """

    @property
    def hidden_size(self) -> int: ...

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of its linears in a forward pass, over all TP ranks."""

    @property
    def tp_limit(self) -> TPLimit | None:
        """None allows every TP size."""

    def matmul_sizes(self, tp: int) -> dict[str, int]:
        """The dimensions of one rank's weight matrices other than the hidden size, by names for error messages."""

    def footprint(self, tp: int, frozen: Set[str]) -> Footprint:
        """`frozen` names the module's linears in which nothing trains. These do not keep their input."""

    def build(self, layout: Layout, dtype: torch.dtype, kernels: Backend) -> nn.Module:
        """This rank's part of the module, with weights that are still to be filled."""


class MixerSpec(SublayerSpec, Protocol):
    """A token mixer is the sublayer in which tokens see each other. Its module is called as `Attention` is."""

    @property
    def flops_per_pair(self) -> int:
        """The FLOPs per pair of a query and a key that it sees, in a forward pass."""

    @property
    def separable_heads(self) -> int:
        """The number of heads that can mix tokens apart from each other. TP x CP must divide it."""

    def head_exchange(self, tp: int, cp: int) -> HeadExchange:
        """For a CP above 1, at which the module must exchange heads over `TokenBatch.cp`."""

    def cache_state(self, tp: int) -> KVState | RecurrentState:
        """What generation keeps of earlier tokens."""
