"""The flat keywords of `GPTConfig`, which describe a model whose layers are all attention and an MLP of one size."""

from dataclasses import replace
from typing import Any

from mpt.errors import require
from mpt.models.layers import AttentionSpec, LayerSpec, MLPSpec, NormSpec
from mpt.models.layers.attention import even_head_dim


def expand_shorthand(
    *,
    num_layers: int,
    hidden_size: int,
    ffn_size: int,
    num_heads: int,
    num_kv_heads: int | None = None,
    head_size: int | None = None,
    rms_norm: bool = False,
    norm_eps: float = 1e-5,
    activation: str = "gelu_tanh",
    gated_mlp: bool = False,
    attention_bias: bool = True,
    attention_out_bias: bool | None = None,
    mlp_bias: bool = True,
    attention_scale: float | None = None,
    scale_by_depth: bool = False,
    alibi: bool = False,
    windows: tuple[int | None, ...] = (),
    qk_norm: bool = False,
    post_norm: bool = False,
    embedding_norm: bool = False,
    final_norm: bool = True,
    **other_fields: Any,
) -> dict[str, Any]:
    """Returns the fields of a `GPTConfig`. The defaults are GPT-2's."""
    require(not windows or len(windows) >= num_layers, "windows must have an entry for each layer.")
    norm = NormSpec(hidden_size, norm_eps, rms_norm)
    mlp = MLPSpec(hidden_size, ffn_size, activation, gated_mlp, mlp_bias)
    head_dim = head_size or even_head_dim(hidden_size, num_heads)
    attention = AttentionSpec(
        hidden_size,
        num_heads,
        num_kv_heads or num_heads,
        head_dim,
        qkv_bias=attention_bias,
        out_bias=attention_bias if attention_out_bias is None else attention_out_bias,
        scale=attention_scale,
        alibi=alibi,
        qk_norm=replace(norm, size=head_dim) if qk_norm else None,
    )
    layers = []
    for depth in range(num_layers):
        mixer = replace(attention, window=windows[depth] if windows else None)
        if scale_by_depth:
            mixer = mixer.scaled_by_depth(depth)
        layers.append(LayerSpec(mixer, mlp, norm, post_norm))
    return {
        "layers": tuple(layers),
        "embedding_norm": norm if embedding_norm else None,
        "final_norm": norm if final_norm else None,
        **other_fields,
    }
