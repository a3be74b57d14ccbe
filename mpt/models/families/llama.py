"""Llama, and the models that use its classes, such as SmolLM2."""

import math
from collections.abc import Sequence
from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.family import Family, read_activation
from mpt.models.layers import AttentionSpec, LayerSpec, MLPSpec, NormSpec

# Within the model's context these are one fixed table. longrope changes its table with the length.
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


def read_rotary(hf: Any, head_dim: int, partial: bool = False) -> tuple[tuple[float, ...], float]:
    """Returns the rotary frequencies and their amplitude. With `partial`, the family can rotate a part of each head."""
    rope = hf.rope_parameters
    kind = rope.get("rope_type", "default")
    require(kind in ROPE_TYPES, f"mpt does not support rope_type={kind}; it has {', '.join(ROPE_TYPES)}.")
    share = rope.get("partial_rotary_factor", 1)
    require(partial or share == 1, f"mpt does not support a partial_rotary_factor in {hf.model_type} models.")
    rotated = int(head_dim * share)
    is_whole_pairs = share == 1 or rotated in range(2, head_dim + 1, 2)
    require(is_whole_pairs, f"partial_rotary_factor={share} must leave an even number of a head's {head_dim} features.")
    for name in ("rope_theta", "factor", "original_max_position_embeddings"):
        value = rope.get(name)
        is_valid = value is None or (type(value) in (int, float) and 0 < value < math.inf)
        require(is_valid, f"{name} must be a number above 0, not {value!r}.")
    if kind == "default":
        return tuple(rope["rope_theta"] ** (-pair / rotated) for pair in range(0, rotated, 2)), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](hf)
    return tuple(frequencies.tolist()), amplitude


def read_max_positions(hf: Any) -> int:
    """YaRN stretches the original context by its factor. Qwen's recipe leaves `max_position_embeddings` as it was."""
    rope = hf.rope_parameters
    if rope.get("rope_type") != "yarn" or rope["factor"] is None:
        return hf.max_position_embeddings
    return max(hf.max_position_embeddings, int(rope["factor"] * rope["original_max_position_embeddings"]))


def read_norm(hf: Any, size: int) -> NormSpec:
    return NormSpec(size, hf.rms_norm_eps, rms=True)


def read_attention(hf: Any, **fields: Any) -> AttentionSpec:
    """The sizes come from the config, and `fields` are the rest of the spec."""
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    kv_heads = hf.num_key_value_heads or hf.num_attention_heads
    return AttentionSpec(hf.hidden_size, hf.num_attention_heads, kv_heads, head_dim, **fields)


def read_decoder(
    hf: Any, mixers: Sequence[AttentionSpec], mlp_bias: bool = False, partial_rotary: bool = False
) -> GPTConfig:
    """What Llama has in common with its variants, which supply the attention of each layer."""
    norm = read_norm(hf, hf.hidden_size)
    activation = read_activation("hidden_act", hf.hidden_act)
    mlp = MLPSpec(hf.hidden_size, hf.intermediate_size, activation, gated=True, bias=mlp_bias)
    frequencies, amplitude = read_rotary(hf, mixers[0].head_dim, partial_rotary)
    return GPTConfig(
        vocab_size=hf.vocab_size,
        max_positions=read_max_positions(hf),
        layers=tuple(LayerSpec(mixer, mlp, norm) for mixer in mixers),
        final_norm=norm,
        tied_embeddings=hf.tie_word_embeddings,
        rotary_frequencies=frequencies,
        rotary_amplitude=amplitude,
        attention_dropout=hf.attention_dropout or 0.0,
        init_std=hf.initializer_range,
    )


def read_config(hf: Any) -> GPTConfig:
    attention = read_attention(hf, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias)
    return read_decoder(hf, [attention] * hf.num_hidden_layers, hf.mlp_bias)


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
