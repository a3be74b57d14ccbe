"""Softmax attention, on packed rows in training and prefill, and on the paged cache in decoding."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from mpt.errors import require
from mpt.models.batch import LayerCache, TokenBatch
from mpt.models.layers.norm import Norm, NormSpec, SplitRMSNorm
from mpt.models.layers.spec import Footprint, HeadExchange, KVState, TPLimit
from mpt.parallel.context import head_copies, own_run, to_own_heads, to_own_rows
from mpt.parallel.layers import ColumnParallelLinear, Projection, RowParallelLinear, zero_parameter
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Part
from mpt_kernels.attention import AttentionPlan, attention
from mpt_kernels.backend import Backend
from mpt_kernels.decode import PageTables, decode_attention
from mpt_kernels.movable import tensor_of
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
    qk_norm_spans_heads: bool = False
    """Each of the two norms takes all of a token's heads as one vector, and has a weight for each of its features."""
    gated: bool = False
    """The sigmoid of a further projection of the input scales each feature of the result."""
    rotary: bool = True
    """False leaves the queries and keys unrotated, even if the model has rotary embeddings."""

    def __post_init__(self) -> None:
        sizes = (self.heads, self.kv_heads, self.head_dim)
        require(min(sizes) > 0, f"A model's sizes must be above 0, but its heads, KV heads and head size are {sizes}.")
        require(self.heads % self.kv_heads == 0, "The number of KV heads must divide that of the query heads.")
        require(self.window is None or self.window > 0, "A sliding_window must be above 0.")
        is_plain_rms = self.qk_norm and self.qk_norm.rms and not self.qk_norm.zero_centered
        require(is_plain_rms or not self.qk_norm_spans_heads, "A norm that spans the heads must be a plain RMSNorm.")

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
        if self.gated:
            features += self.heads * self.head_dim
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

    @property
    def separable_heads(self) -> int:
        return self.heads

    def head_exchange(self, tp: int, cp: int) -> HeadExchange:
        queries, keys = self._local_features(tp)
        sent_keys = keys * head_copies(keys // self.head_dim, cp)
        # The kernel and the output projection no longer share the result.
        return HeadExchange(2 * (queries + sent_keys), saved=queries + 2 * (sent_keys - keys))

    def cache_state(self, tp: int) -> KVState:
        return KVState(self.heads // tp, max(1, self.kv_heads // tp), self.head_dim, self.window)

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
        if self.qk_norm_spans_heads and tp > 1:
            # The split norms keep their unweighted results in fp32.
            saved += 2 * (queries + keys)
        gates = queries if self.gated else 0
        # The gate's sigmoid is kept, and so is the gated result. The norms' input shares its storage with the gate.
        saved += gates
        if "out" not in frozen:
            saved += gates
        if self.qk_norm:
            saved += gates
        return Footprint(saved, column_output=qkv + gates, row_input=queries)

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
        if spec.gated:
            projections["gate"] = queries
        self.qkv = ColumnParallelLinear(spec.hidden_size, projections, layout, bias=spec.qkv_bias, dtype=dtype)
        self.query_norm = self._build_norm(queries, layout, dtype)
        self.key_norm = self._build_norm(keys, layout, dtype)
        self.out = RowParallelLinear(queries.features, spec.hidden_size, layout, bias=spec.out_bias, dtype=dtype)

    def forward(
        self,
        x: Tensor,
        batch: TokenBatch,
        rotary: Tensor | None,
        cache: LayerCache | None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Writes the keys and values into `cache`, if there is one. With `rows`, only those rows come out."""
        mixed = self.attend(self.qkv(x, batch.sequence_parallel), batch, rotary, cache)
        if rows is not None:
            mixed = mixed.index_select(0, rows)
        return self.out(mixed, batch.sequence_parallel)

    def attend(self, qkv: Tensor, batch: TokenBatch, rotary: Tensor | None, cache: LayerCache | None) -> Tensor:
        """All that lies between the two linears."""
        gate = None
        if self.spec.gated:
            qkv, gate = qkv.split(sum(self.qkv.widths[:3]), 1)
        q, k, v = self._split_heads(qkv, batch, rotary if self.spec.rotary else None, cache)
        if cache and isinstance(batch.visibility, PageTables):
            mixed = decode_attention(q, *cache, batch.visibility, sinks=self.sinks, **self.options)
        elif batch.cp.size > 1:
            mixed = self._attend_over_cp(q, k, v, batch)
        else:
            assert not isinstance(batch.visibility, PageTables)
            if cache and batch.earlier_slots is not None:
                k = torch.cat((tensor_of(cache[0]).flatten(0, 1)[batch.earlier_slots], k))
                v = torch.cat((tensor_of(cache[1]).flatten(0, 1)[batch.earlier_slots], v))
            mixed = attention(q, k, v, batch.visibility, sinks=self.sinks, **self.options)
        mixed = mixed.flatten(1)
        return mixed if gate is None else mixed * gate.sigmoid()

    def parts(self, local: Part) -> Iterator[Part]:
        """The sinks are this module's only parameter of its own."""
        yield replace(local, shape=(self.spec.heads,), offset=(self.own_heads.start,), copies=1)

    def _attend_over_cp(self, q: Tensor, k: Tensor, v: Tensor, batch: TokenBatch) -> Tensor:
        """Each CP rank attends over the rows of them all, with its share of the heads."""
        assert isinstance(batch.visibility, AttentionPlan)
        cp = batch.cp
        copies = head_copies(self.local.kv_heads, cp.size)
        if copies > 1:
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        qkv = to_own_heads([each.flatten(1) for each in (q, k, v)], cp).unflatten(1, (-1, self.spec.head_dim))
        q, k, v = qkv.split_with_sizes([each.shape[1] // cp.size for each in (q, k, v)], 1)
        options = dict(self.options)
        if self.spec.alibi:
            options["alibi_slopes"] = own_run(options["alibi_slopes"], cp)
        sinks = None if self.sinks is None else own_run(self.sinks, cp)
        return to_own_rows(attention(q, k, v, batch.visibility, sinks=sinks, **options), cp)

    def _build_norm(self, projection: Projection, layout: Layout, dtype: torch.dtype) -> Norm | SplitRMSNorm | None:
        norm = self.spec.qk_norm
        if norm is None:
            return None
        if self.spec.qk_norm_spans_heads:
            return SplitRMSNorm(projection.features, norm.eps, projection.copies, layout, dtype, self.kernels)
        return norm.build(layout, dtype, self.kernels)

    def _split_heads(
        self, qkv: Tensor, batch: TokenBatch, rotary: Tensor | None, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads, kv_heads, head_dim, _ = self.local
        if isinstance(self.query_norm, SplitRMSNorm) and isinstance(self.key_norm, SplitRMSNorm):
            q, k, v = qkv.split(self.qkv.widths[:3], 1)
            qkv = torch.cat((self.query_norm(q), self.key_norm(k), v), 1)
        qkv = qkv.unflatten(1, (-1, head_dim))
        norms = None
        if isinstance(self.query_norm, Norm) and isinstance(self.key_norm, Norm):
            spec = self.query_norm.spec
            # The rotary kernel can apply an RMSNorm on its way, but not a LayerNorm.
            if spec.rms:
                norms = HeadNorms(self.query_norm.stored_gain, self.key_norm.stored_gain, spec.eps, spec.zero_centered)
            else:
                q, k, v = qkv.split_with_sizes((heads, kv_heads, kv_heads), 1)
                qkv = torch.cat((self.query_norm(q, None)[0], self.key_norm(k, None)[0], v), 1)
        return rotary_qkv(
            qkv, heads, rotary, batch.positions, cache=cache, slots=batch.slots, norms=norms, backend=self.kernels
        )
