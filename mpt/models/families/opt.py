"""OPT. The 350m model has its norms after the branches, and embeddings narrower than its blocks."""

from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.family import Family, read_activation
from mpt.models.layers import AttentionSpec, LayerSpec, MLPSpec, NormSpec


def read_config(hf: Any) -> GPTConfig:
    require(hf.layer_norm_elementwise_affine, "mpt does not support layer_norm_elementwise_affine=false.")
    require(not hf.layerdrop, f"mpt does not support layerdrop={hf.layerdrop}.")
    norm = NormSpec(hf.hidden_size)
    bias = hf.enable_bias
    attention = AttentionSpec.multi_head(hf.hidden_size, hf.num_attention_heads, qkv_bias=bias, out_bias=bias)
    activation = read_activation("activation_function", hf.activation_function)
    mlp = MLPSpec(hf.hidden_size, hf.ffn_dim, activation, bias=bias)
    layer = LayerSpec(attention, mlp, norm, post_norm=not hf.do_layer_norm_before)
    has_final_norm = hf.do_layer_norm_before and not hf._remove_final_layer_norm
    return GPTConfig(
        vocab_size=hf.vocab_size,
        max_positions=hf.max_position_embeddings,
        position_offset=2,
        layers=(layer,) * hf.num_hidden_layers,
        final_norm=norm if has_final_norm else None,
        tied_embeddings=hf.tie_word_embeddings,
        embedding_size=hf.word_embed_proj_dim,
        hidden_dropout=hf.dropout,
        attention_dropout=hf.attention_dropout,
        init_std=hf.init_std,
    )


OPT = Family(
    causal_lm_class="OPTForCausalLM",
    classifier_class="OPTForSequenceClassification",
    read_config=read_config,
    trunk_prefix="model.",
    trunk={
        "decoder.embed_tokens": "embedding",
        "decoder.embed_positions": "positions",
        "decoder.project_in": "project_in",
        "decoder.final_layer_norm": "final_norm",
        "decoder.project_out": "project_out",
    },
    block_prefix="decoder.layers.",
    block={
        "self_attn_layer_norm": ("attention_norm",),
        "self_attn.q_proj": ("attention.query",),
        "self_attn.k_proj": ("attention.key",),
        "self_attn.v_proj": ("attention.value",),
        "self_attn.out_proj": ("attention.out",),
        "final_layer_norm": ("mlp_norm",),
        "fc1": ("mlp.up",),
        "fc2": ("mlp.down",),
    },
    derived=("decoder.version",),
)
