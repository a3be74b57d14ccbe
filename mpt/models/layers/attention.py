"""Softmax attention, on packed rows in training and prefill, and on the paged cache in decoding."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from mpt.errors import require
from mpt.models.batch import TokenBatch
from mpt.models.layers.norm import NormSpec
from mpt.models.layers.spec import Footprint, KVState, TPLimit
from mpt.parallel.layers import ColumnParallelLinear, Projection, RowParallelLinear, zero_parameter
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Part
from mpt_kernels.attention import attention
from mpt_kernels.backend import Backend
from mpt_kernels.decode import PageTables, decode_attention
from mpt_kernels.rotary import HeadNorms, rotary_qkv


@dataclass(frozen=True)
class AttentionSpec:
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = True
    out_bias: bool = True
    scale: float | None = None
    """The factor on the attention logits. None is one over the root of `head_dim`."""
    window: int | None = None
    """How many positions a query sees, its own included. None is all of them."""
    alibi: bool = False
    """Lowers the attention logits with distance, in place of any table of positions."""
    qk_norm: NormSpec | None = None
    """A norm on each head of the queries, and another on each head of the keys."""
    sinks: bool = False
    """A trained logit for each query head, which joins the softmax like a key whose value is zero."""

    def __post_init__(self) -> None:
        sizes = (self.heads, self.kv_heads, self.head_dim)
        require(min(sizes) > 0, f"A model's sizes must be above 0, but its heads, KV heads and head size are {sizes}.")
        require(self.heads % self.kv_heads == 0, "The number of KV heads must divide that of the query heads.")
        require(self.window is None or self.window > 0, "A sliding_window must be above 0.")

    @staticmethod
    def multi_head(hidden_size: int, heads: int, **fields: Any) -> "AttentionSpec":
        """The heads share the hidden size equally, and each has its own keys and values."""
        return AttentionSpec(hidden_size, heads, heads, even_head_dim(hidden_size, heads), **fields)

    @property
    def softmax_scale(self) -> float:
        return self.scale or self.head_dim**-0.5

    def scaled_by_depth(self, depth: int) -> "AttentionSpec":
        """Divides the attention logits by the layer's number, counted from 1."""
        return replace(self, scale=self.softmax_scale / (depth + 1))

    @property
    def flops_per_token(self) -> int:
        # The query and output projections have one size, and the key and value projections another.
        features = 2 * (self.heads + self.kv_heads) * self.head_dim
        return 2 * self.hidden_size * features

    @property
    def flops_per_pair(self) -> int:
        # One product gives the logit, and another weights the value.
        return 4 * self.heads * self.head_dim

    @property
    def tp_limit(self) -> TPLimit:
        divisors = [tp for tp in range(1, self.heads + 1) if self.heads % tp == 0]
        # With more ranks than KV heads, adjacent ranks hold copies of one.
        sizes = frozenset(tp for tp in divisors if self.kv_heads % tp == 0 or tp % self.kv_heads == 0)
        return TPLimit(sizes, f"{self.heads} query heads and {self.kv_heads} KV heads")

    def cache_state(self, tp: int) -> KVState:
        return KVState(self.heads // tp, max(1, self.kv_heads // tp), self.head_dim)

    def matmul_sizes(self, tp: int) -> dict[str, int]:
        queries, keys = self._local_features(tp)
        return {"attention width": queries, "QKV width": queries + 2 * keys}

    def footprint(self, tp: int, frozen: Set[str]) -> Footprint:
        queries, keys = self._local_features(tp)
        qkv = queries + 2 * keys
        # The attention kernel keeps its inputs and its result, which the output projection shares.
        saved: float = qkv + queries
        if "qkv" not in frozen:
            saved += self.hidden_size / tp
        if self.qk_norm:
            saved += qkv
        return Footprint(saved, column_output=qkv, row_input=queries)

    def build(self, layout: Layout, dtype: torch.dtype, kernels: Backend) -> "Attention":
        return Attention(self, layout, dtype, kernels)

    def _local_features(self, tp: int) -> tuple[int, int]:
        """The number of query features and of key features on one rank."""
        local = self.cache_state(tp)
        return local.query_heads * self.head_dim, local.kv_heads * self.head_dim


def even_head_dim(hidden_size: int, heads: int) -> int:
    require(heads > 0 and hidden_size % heads == 0, "The heads must divide the hidden size.")
    return hidden_size // heads


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two of heads. Further heads fall between its terms."""
    power = 1 << (heads.bit_length() - 1)
    return [2 ** (-8 * (head + 1 if head < power else head - power + 0.5) / power) for head in range(heads)]


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = kernels
        self.local = spec.cache_state(layout.tp.size)
        self.options: dict[str, Any] = {"scale": spec.softmax_scale, "window": spec.window, "backend": kernels}
        self.own_heads = layout.tp.share(spec.heads)
        self.sinks = zero_parameter(layout, dtype, len(self.own_heads)) if spec.sinks else None
        if spec.alibi:
            own_slopes = [alibi_slopes(spec.heads)[head] for head in self.own_heads]
            self.options["alibi_slopes"] = torch.tensor(own_slopes, dtype=torch.float32, device=layout.device)

        queries = Projection(spec.heads * spec.head_dim)
        keys = Projection(spec.kv_heads * spec.head_dim, copies=max(1, layout.tp.size // spec.kv_heads))
        projections = {"query": queries, "key": keys, "value": keys}
        self.qkv = ColumnParallelLinear(spec.hidden_size, projections, layout, bias=spec.qkv_bias, dtype=dtype)
        self.query_norm = spec.qk_norm.build(layout, dtype, kernels) if spec.qk_norm else None
        self.key_norm = spec.qk_norm.build(layout, dtype, kernels) if spec.qk_norm else None
        self.out = RowParallelLinear(queries.features, spec.hidden_size, layout, bias=spec.out_bias, dtype=dtype)

    def forward(
        self,
        x: Tensor,
        batch: TokenBatch,
        rotary: Tensor | None,
        cache: tuple[Tensor, Tensor] | None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Writes the keys and values into `cache`, if there is one. With `rows`, only those rows come out."""
        q, k, v = self._project(x, batch, rotary, cache)
        if cache and isinstance(batch.visibility, PageTables):
            mixed = decode_attention(q, *cache, batch.visibility, sinks=self.sinks, **self.options)
        else:
            assert not isinstance(batch.visibility, PageTables)
            if cache and batch.earlier_slots is not None:
                k = torch.cat((cache[0].flatten(0, 1)[batch.earlier_slots], k))
                v = torch.cat((cache[1].flatten(0, 1)[batch.earlier_slots], v))
            mixed = attention(q, k, v, batch.visibility, sinks=self.sinks, **self.options)
        mixed = mixed.flatten(1)
        if rows is not None:
            mixed = mixed.index_select(0, rows)
        return self.out(mixed, batch.sequence_parallel)

    def parts(self, local: Part) -> Iterator[Part]:
        """The sinks are this module's only parameter of its own."""
        yield replace(local, shape=(self.spec.heads,), offset=(self.own_heads.start,), copies=1)

    def _project(
        self, x: Tensor, batch: TokenBatch, rotary: Tensor | None, cache: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads, kv_heads, head_dim = self.local
        qkv = self.qkv(x, batch.sequence_parallel).unflatten(1, (-1, head_dim))
        norms = None
        if self.query_norm is not None and self.key_norm is not None:
            # The rotary kernel can apply an RMSNorm on its way, but not a LayerNorm.
            if self.query_norm.spec.rms:
                norms = HeadNorms(self.query_norm.weight, self.key_norm.weight, self.query_norm.spec.eps)
            else:
                q, k, v = qkv.split_with_sizes((heads, kv_heads, kv_heads), 1)
                qkv = torch.cat((self.query_norm(q, None)[0], self.key_norm(k, None)[0], v), 1)
        return rotary_qkv(
            qkv, heads, rotary, batch.positions, cache=cache, slots=batch.slots, norms=norms, backend=self.kernels
        )
