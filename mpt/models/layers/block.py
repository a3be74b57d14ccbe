"""One layer of the model: a token mixer and a feed-forward part, each with a norm, on rows `[T, hidden]`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpt.errors import require
from mpt.models.batch import LayerCache, TokenBatch
from mpt.models.layers.attention import Attention
from mpt.models.layers.mlp import MLP
from mpt.models.layers.norm import Norm, NormSpec, add_and_norm
from mpt.models.layers.skinny import SkinnyMatmuls
from mpt.models.layers.spec import MixerSpec, SublayerSpec
from mpt.parallel.layout import Layout
from mpt_kernels.backend import Backend


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: SublayerSpec
    norm: NormSpec
    """Each of the layer's norms is of this kind, with its own weights."""
    post_norm: bool = False
    """The norms follow the residual additions instead of opening the sublayers."""
    input_norms: bool = True
    """False feeds each sublayer the hidden state as it is."""
    output_norms: bool = False
    """A norm on each sublayer's result, before the residual addition."""

    def __post_init__(self) -> None:
        sizes = (self.mixer.hidden_size, self.feed_forward.hidden_size, self.norm.size)
        require(len(set(sizes)) == 1, f"A layer's mixer, feed-forward part and norm must have one size, not {sizes}.")
        require(self.input_norms or not self.post_norm, "post_norm moves the input norms, so it needs input_norms.")

    @property
    def norms_per_sublayer(self) -> int:
        return self.input_norms + self.output_norms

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

        def norm(is_present: bool) -> Norm | None:
            return spec.norm.build(layout, dtype, kernels) if is_present else None

        # Checkpoints hold tensors under these names, whatever the kinds of the sublayers.
        self.attention_norm = norm(spec.input_norms)
        self.attention = spec.mixer.build(layout, dtype, kernels)
        self.attention_output_norm = norm(spec.output_norms)
        self.mlp_norm = norm(spec.input_norms)
        self.mlp = spec.feed_forward.build(layout, dtype, kernels)
        self.mlp_output_norm = norm(spec.output_norms)
        self.skinny = None if spec.post_norm else SkinnyMatmuls.choose(layout.device, dtype, kernels)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: TokenBatch,
        rotary: Tensor | None,
        cache: LayerCache | None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The hidden state is `x + residual`, going in and coming out, because the next norm fuses the addition.

        With `rows`, only those rows come out.
        """
        if self.skinny and self.skinny.can_run(batch) and rows is None:
            return self._decode(self.skinny, x, residual, batch, rotary, cache)
        post_norm = self.spec.post_norm
        x, residual = add_and_norm(None if post_norm else self.attention_norm, x, residual)
        x = self.attention(x, batch, rotary, cache, rows)
        x, _ = add_and_norm(self.attention_output_norm, x, None)
        if rows is not None:
            residual = residual.index_select(0, rows)
        if batch.dropout:
            x = batch.dropout(x, 2 * self.depth + 1)

        middle_norm = self.attention_norm if post_norm else self.mlp_norm
        normed, residual = add_and_norm(middle_norm, x, residual)
        x = self.mlp(normed, batch, self.depth, rows)
        x, _ = add_and_norm(self.mlp_output_norm, x, None)
        if batch.dropout:
            x = batch.dropout(x, 2 * self.depth + 2)

        if post_norm:
            return add_and_norm(self.mlp_norm, x, normed)[0], None
        return x, residual

    def _decode(
        self,
        skinny: SkinnyMatmuls,
        x: Tensor,
        residual: Tensor | None,
        batch: TokenBatch,
        rotary: Tensor | None,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor]:
        """`forward` with skinny matmuls. Other kinds of sublayer, and subclasses, keep their own forward pass."""
        attention, mlp = self.attention, self.mlp
        if type(attention) is Attention:
            qkv, residual = skinny.column(attention.qkv, self.attention_norm, x, residual)
            x = skinny.row(attention.out, attention.attend(qkv, batch, rotary, cache))
        else:
            x, residual = add_and_norm(self.attention_norm, x, residual)
            x = attention(x, batch, rotary, cache, None)
        x, _ = add_and_norm(self.attention_output_norm, x, None)

        if type(mlp) is MLP:
            x, residual = skinny.column(mlp.up, self.mlp_norm, x, residual, gated=mlp.spec.is_swiglu)
            x = skinny.row(mlp.down, x if mlp.spec.is_swiglu else mlp.activate(x))
        else:
            x, residual = add_and_norm(self.mlp_norm, x, residual)
            x = mlp(x, batch, self.depth, None)
        x, _ = add_and_norm(self.mlp_output_norm, x, None)
        return x, residual
