"""One transformer block, on rows `[T, hidden]`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.models.batch import TokenBatch
from mpt.models.config import GPTConfig
from mpt.parallel.layers import ColumnParallelLinear, Output, RowParallelLinear, zero_parameter
from mpt.parallel.layout import Layout
from mpt_kernels.activation import bias_gelu, swiglu
from mpt_kernels.attention import attention
from mpt_kernels.backend import Backend
from mpt_kernels.decode import PageTables, decode_attention
from mpt_kernels.norm import add_norm
from mpt_kernels.rotary import HeadNorms, rotary_qkv


class Norm(nn.Module):
    def __init__(self, config: GPTConfig, layout: Layout, dtype: torch.dtype, kernels: Backend, size: int = 0) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        self.weight = zero_parameter(layout, dtype, size or config.hidden_size)
        self.bias = None if config.rms_norm else zero_parameter(layout, dtype, size or config.hidden_size)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        eps, rms = self.config.norm_eps, self.config.rms_norm
        return add_norm(x, residual, self.weight, self.bias, eps=eps, rms=rms, backend=self.kernels)


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two of heads; further heads fall between its terms."""
    power = 1 << (heads.bit_length() - 1)
    return [2 ** (-8 * (head + 1 if head < power else head - power + 0.5) / power) for head in range(heads)]


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, depth: int, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.kernels, self.head_dim, self.heads = kernels, config.head_dim, config.num_heads // layout.tp.size
        scale = (config.attention_scale or config.head_dim**-0.5) / (depth + 1 if config.scale_by_depth else 1)
        window = config.windows[depth] if config.windows else None
        self.options: dict[str, Any] = {"scale": scale, "window": window, "backend": kernels}
        if config.alibi:
            own = alibi_slopes(config.num_heads)[layout.tp.rank * self.heads :][: self.heads]
            self.options["alibi_slopes"] = torch.tensor(own, dtype=torch.float32, device=layout.device)
        queries = Output(config.num_heads * config.head_dim)
        keys = Output(config.kv_heads * config.head_dim, copies=max(1, layout.tp.size // config.kv_heads))
        outputs = {"query": queries, "key": keys, "value": keys}
        bias = config.attention_bias
        self.qkv = ColumnParallelLinear(config.hidden_size, outputs, layout, bias=bias, dtype=dtype)
        self.query_norm = Norm(config, layout, dtype, kernels, config.head_dim) if config.qk_norm else None
        self.key_norm = Norm(config, layout, dtype, kernels, config.head_dim) if config.qk_norm else None
        bias = bias if config.attention_out_bias is None else config.attention_out_bias
        self.out = RowParallelLinear(queries.features, config.hidden_size, layout, bias=bias, dtype=dtype)

    def forward(
        self,
        x: Tensor,
        batch: TokenBatch,
        rotary: Tensor | None,
        cache: tuple[Tensor, Tensor] | None,
        rows: Tensor | None = None,
    ) -> Tensor:
        qkv = self.qkv(x, batch.sequence_parallel).unflatten(1, (-1, self.head_dim))
        norms = None
        if self.query_norm is not None and self.key_norm is not None:
            if self.query_norm.config.rms_norm:
                norms = HeadNorms(self.query_norm.weight, self.key_norm.weight, self.query_norm.config.norm_eps)
            else:
                kv_heads = (qkv.shape[1] - self.heads) // 2
                q, k, v = qkv.split_with_sizes((self.heads, kv_heads, kv_heads), 1)
                qkv = torch.cat((self.query_norm(q, None)[0], self.key_norm(k, None)[0], v), 1)
        q, k, v = rotary_qkv(
            qkv, self.heads, rotary, batch.positions, cache=cache, slots=batch.slots, norms=norms, backend=self.kernels
        )
        if cache and isinstance(batch.visibility, PageTables):
            mixed = decode_attention(q, *cache, batch.visibility, **self.options)
        else:
            assert not isinstance(batch.visibility, PageTables)
            if cache and batch.earlier_slots is not None:
                k = torch.cat((cache[0].flatten(0, 1)[batch.earlier_slots], k))
                v = torch.cat((cache[1].flatten(0, 1)[batch.earlier_slots], v))
            mixed = attention(q, k, v, batch.visibility, **self.options)
        mixed = mixed.flatten(1)
        return self.out(mixed if rows is None else mixed.index_select(0, rows), batch.sequence_parallel)


class MLP(nn.Module):
    def __init__(self, config: GPTConfig, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        outputs = dict.fromkeys(("gate", "up") if config.gated_mlp else ("up",), Output(config.ffn_size))
        self.up = ColumnParallelLinear(config.hidden_size, outputs, layout, bias=config.mlp_bias, dtype=dtype)
        self.down = RowParallelLinear(config.ffn_size, config.hidden_size, layout, bias=config.mlp_bias, dtype=dtype)

    def forward(self, x: Tensor, sequence_parallel: bool) -> Tensor:
        x = self.up(x, sequence_parallel)
        if not self.config.gated_mlp:
            x = self._activate(x)
        elif self.config.activation == "silu":
            x = swiglu(x, backend=self.kernels)
        else:
            gate, up = x.chunk(2, dim=1)
            x = self._activate(gate) * up
        return self.down(x, sequence_parallel)

    def _activate(self, x: Tensor) -> Tensor:
        activation = self.config.activation
        if activation.startswith("gelu"):
            # The bias is already in: the matmul adds it for free.
            return bias_gelu(x, None, approximate="tanh" if activation == "gelu_tanh" else "none", backend=self.kernels)
        return F.relu(x) if activation == "relu" else F.silu(x)


class Block(nn.Module):
    def __init__(self, config: GPTConfig, depth: int, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.depth, self.post_norm = depth, config.post_norm
        self.attention_norm = Norm(config, layout, dtype, kernels)
        self.attention = Attention(config, depth, layout, dtype, kernels)
        self.mlp_norm = Norm(config, layout, dtype, kernels)
        self.mlp = MLP(config, layout, dtype, kernels)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: TokenBatch,
        rotary: Tensor | None,
        cache: tuple[Tensor, Tensor] | None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The hidden state is `x + residual`, going in and coming out. The next norm does the adding.

        With `rows`, only those come out.
        """
        dropout = batch.dropout
        if self.post_norm:
            x = residual = x if residual is None else x + residual
        else:
            x, residual = self.attention_norm(x, residual)
        x = self.attention(x, batch, rotary, cache, rows)
        if rows is not None:
            residual = residual.index_select(0, rows)
        if dropout:
            x = dropout(x, 2 * self.depth + 1)
        normed, residual = (self.attention_norm if self.post_norm else self.mlp_norm)(x, residual)
        x = self.mlp(normed, batch.sequence_parallel)
        if dropout:
            x = dropout(x, 2 * self.depth + 2)
        return (self.mlp_norm(x, normed)[0], None) if self.post_norm else (x, residual)
