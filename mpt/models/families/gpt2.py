"""GPT-2."""

from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.family import Family, read_activation
from mpt.models.layers import AttentionSpec, LayerSpec, MLPSpec, NormSpec


def read_config(hf: Any) -> GPTConfig:
    require(not hf.add_cross_attention, "mpt does not support add_cross_attention=true.")
    norm = NormSpec(hf.n_embd, hf.layer_norm_epsilon)
    activation = read_activation("activation_function", hf.activation_function)
    mlp = MLPSpec(hf.n_embd, hf.n_inner or 4 * hf.n_embd, activation)
    attention = AttentionSpec.multi_head(hf.n_embd, hf.n_head, scale=None if hf.scale_attn_weights else 1.0)
    mixers = [attention] * hf.n_layer
    if hf.scale_attn_by_inverse_layer_idx:
        mixers = [attention.scaled_by_depth(depth) for depth in range(hf.n_layer)]
    return GPTConfig(
        vocab_size=hf.vocab_size,
        max_positions=hf.n_positions,
        layers=tuple(LayerSpec(mixer, mlp, norm) for mixer in mixers),
        final_norm=norm,
        tied_embeddings=hf.tie_word_embeddings,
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
