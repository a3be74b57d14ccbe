"""Llama, and the models that use its classes, such as SmolLM2."""

from collections.abc import Sequence
from typing import Any

from mpt.models.config import GPTConfig
from mpt.models.families.family import Family, read_activation
from mpt.models.families.rope import Rope, read_head_dim, read_rope
from mpt.models.layers import AttentionSpec, LayerSpec, MLPSpec, NormSpec
from mpt.models.layers.spec import MixerSpec, SublayerSpec


def read_norm(hf: Any, size: int, zero_centered: bool = False) -> NormSpec:
    return NormSpec(size, hf.rms_norm_eps, rms=True, zero_centered=zero_centered)


def read_attention(hf: Any, **fields: Any) -> AttentionSpec:
    """The sizes come from the config, and `fields` are the rest of the spec."""
    kv_heads = hf.num_key_value_heads or hf.num_attention_heads
    return AttentionSpec(hf.hidden_size, hf.num_attention_heads, kv_heads, read_head_dim(hf), **fields)


def read_mlp(hf: Any, bias: bool = False, activation_key: str = "hidden_act") -> MLPSpec:
    activation = read_activation(activation_key, getattr(hf, activation_key))
    return MLPSpec(hf.hidden_size, hf.intermediate_size, activation, gated=True, bias=bias)


def read_decoder(
    hf: Any,
    mixers: Sequence[MixerSpec],
    feed_forward: SublayerSpec | None = None,
    rope: Rope | None = None,
    norm: NormSpec | None = None,
    **layer_fields: bool,
) -> GPTConfig:
    """What Llama has in common with its variants, which supply each layer's token mixer. The defaults are Llama's."""
    feed_forward = feed_forward or read_mlp(hf)
    rope = rope or read_rope(hf)
    norm = norm or read_norm(hf, hf.hidden_size)
    return GPTConfig(
        vocab_size=hf.vocab_size,
        max_positions=rope.max_positions,
        layers=tuple(LayerSpec(mixer, feed_forward, norm, **layer_fields) for mixer in mixers),
        final_norm=norm,
        tied_embeddings=hf.tie_word_embeddings,
        rotary_frequencies=rope.rotary.frequencies,
        rotary_amplitude=rope.rotary.amplitude,
        window_rotary=rope.window_rotary,
        attention_dropout=hf.attention_dropout or 0.0,
        init_std=hf.initializer_range,
    )


def read_config(hf: Any) -> GPTConfig:
    attention = read_attention(hf, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias)
    return read_decoder(hf, [attention] * hf.num_hidden_layers, read_mlp(hf, hf.mlp_bias))


LLAMA = Family(
    causal_lm_class="LlamaForCausalLM",
    classifier_class="LlamaForSequenceClassification",
    read_config=read_config,
    trunk_prefix="model.",
    trunk={"embed_tokens": "embedding", "norm": "final_norm"},
    block_prefix="layers.",
    block={
        "input_layernorm": ("attention_norm",),
        "self_attn.q_proj": ("attention.query",),
        "self_attn.k_proj": ("attention.key",),
        "self_attn.v_proj": ("attention.value",),
        "self_attn.o_proj": ("attention.out",),
        "post_attention_layernorm": ("mlp_norm",),
        "mlp.gate_proj": ("mlp.gate",),
        "mlp.up_proj": ("mlp.up",),
        "mlp.down_proj": ("mlp.down",),
    },
    derived=(".rotary_emb.inv_freq",),
)
