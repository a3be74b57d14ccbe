"""One layer of the model: a token mixer and a feed-forward part, each with a norm, on rows `[T, hidden]`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpt.errors import require
from mpt.models.batch import TokenBatch
from mpt.models.layers.norm import NormSpec
from mpt.models.layers.spec import MixerSpec, SublayerSpec
from mpt.parallel.layout import Layout
from mpt_kernels.backend import Backend


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: SublayerSpec
    norm: NormSpec
    """Each of the two sublayers has a norm of this kind, with its own weights."""
    post_norm: bool = False
    """The norms follow the residual additions instead of opening the sublayers."""

    def __post_init__(self) -> None:
        sizes = (self.mixer.hidden_size, self.feed_forward.hidden_size, self.norm.size)
        require(len(set(sizes)) == 1, f"A layer's mixer, feed-forward part and norm must have one size, not {sizes}.")

    @property
    def sublayers(self) -> tuple[SublayerSpec, SublayerSpec]:
        return self.mixer, self.feed_forward

    @property
    def flops_per_token(self) -> int:
        return self.mixer.flops_per_token + self.feed_forward.flops_per_token

    def build(self, depth: int, layout: Layout, dtype: torch.dtype, kernels: Backend) -> "Block":
        return Block(self, depth, layout, dtype, kernels)


class Block(nn.Module):
    def __init__(self, spec: LayerSpec, depth: int, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.depth = depth
        # Checkpoints hold tensors under these four names, whatever the kinds of the sublayers.
        self.attention_norm = spec.norm.build(layout, dtype, kernels)
        self.attention = spec.mixer.build(layout, dtype, kernels)
        self.mlp_norm = spec.norm.build(layout, dtype, kernels)
        self.mlp = spec.feed_forward.build(layout, dtype, kernels)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: TokenBatch,
        rotary: Tensor | None,
        cache: tuple[Tensor, Tensor] | None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The hidden state is `x + residual`, going in and coming out, because the next norm fuses the addition.

        With `rows`, only those rows come out.
        """
        post_norm = self.spec.post_norm
        if post_norm:
            if residual is not None:
                x = x + residual
            residual = x
        else:
            x, residual = self.attention_norm(x, residual)

        x = self.attention(x, batch, rotary, cache, rows)
        if rows is not None:
            residual = residual.index_select(0, rows)
        if batch.dropout:
            x = batch.dropout(x, 2 * self.depth + 1)

        middle_norm = self.attention_norm if post_norm else self.mlp_norm
        normed, residual = middle_norm(x, residual)
        x = self.mlp(normed, batch, self.depth, rows)
        if batch.dropout:
            x = batch.dropout(x, 2 * self.depth + 2)

        if post_norm:
            return self.mlp_norm(x, normed)[0], None
        return x, residual
