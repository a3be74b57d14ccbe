"""GPT-2."""

from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.family import Family, read_activation


def read_config(hf: Any) -> GPTConfig:
    require(not hf.add_cross_attention, "mpt does not support add_cross_attention=true.")
    return GPTConfig(
        vocab_size=hf.vocab_size,
        num_layers=hf.n_layer,
        hidden_size=hf.n_embd,
        ffn_size=hf.n_inner or 4 * hf.n_embd,
        num_heads=hf.n_head,
        max_positions=hf.n_positions,
        norm_eps=hf.layer_norm_epsilon,
        activation=read_activation("activation_function", hf.activation_function),
        tied_embeddings=hf.tie_word_embeddings,
        attention_scale=None if hf.scale_attn_weights else 1.0,
        scale_by_depth=hf.scale_attn_by_inverse_layer_idx,
        hidden_dropout=hf.resid_pdrop,
        attention_dropout=hf.attn_pdrop,
        init_std=hf.initializer_range,
    )


GPT2 = Family(
    causal_lm_class="GPT2LMHeadModel",
    classifier_class="GPT2ForSequenceClassification",
    read_config=read_config,
    trunk_prefix="transformer.",
    trunk={"wte": "embedding", "wpe": "positions", "ln_f": "final_norm"},
    block_prefix="h.",
    block={
        "ln_1": ("attention_norm",),
        "attn.c_attn": ("attention.query", "attention.key", "attention.value"),
        "attn.c_proj": ("attention.out",),
        "ln_2": ("mlp_norm",),
        "mlp.c_fc": ("mlp.up",),
        "mlp.c_proj": ("mlp.down",),
    },
    transposed=True,
    derived=(".attn.bias", ".attn.masked_bias"),
)
