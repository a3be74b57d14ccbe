"""BLOOM."""

from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.family import Family
from mpt.models.layers import AttentionSpec, LayerSpec, MLPSpec, NormSpec

# ALiBi has no last position and BLOOM's config names none, but length checks need one.
DEFAULT_POSITIONS = 8192


def read_config(hf: Any) -> GPTConfig:
    require(
        not hf.apply_residual_connection_post_layernorm,
        "mpt does not support apply_residual_connection_post_layernorm=true.",
    )
    require(not hf.slow_but_exact or hf.pretraining_tp == 1, "mpt does not support slow_but_exact=true.")
    norm = NormSpec(hf.hidden_size, hf.layer_norm_epsilon)
    attention = AttentionSpec.multi_head(hf.hidden_size, hf.n_head, alibi=True)
    mlp = MLPSpec(hf.hidden_size, 4 * hf.hidden_size)
    return GPTConfig(
        vocab_size=hf.vocab_size,
        max_positions=getattr(hf, "max_position_embeddings", DEFAULT_POSITIONS),
        embedding_norm=norm,
        layers=(LayerSpec(attention, mlp, norm),) * hf.n_layer,
        final_norm=norm,
        tied_embeddings=hf.tie_word_embeddings,
        hidden_dropout=hf.hidden_dropout,
        attention_dropout=hf.attention_dropout,
        init_std=hf.initializer_range,
    )


BLOOM = Family(
    causal_lm_class="BloomForCausalLM",
    classifier_class="BloomForSequenceClassification",
    read_config=read_config,
    trunk_prefix="transformer.",
    trunk={"word_embeddings": "embedding", "word_embeddings_layernorm": "embedding_norm", "ln_f": "final_norm"},
    block_prefix="h.",
    block={
        "input_layernorm": ("attention_norm",),
        "self_attention.query_key_value": ("attention.query", "attention.key", "attention.value"),
        "self_attention.dense": ("attention.out",),
        "post_attention_layernorm": ("mlp_norm",),
        "mlp.dense_h_to_4h": ("mlp.up",),
        "mlp.dense_4h_to_h": ("mlp.down",),
    },
    stacks_by_head=True,
)
