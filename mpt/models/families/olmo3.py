"""OLMo 3: norms only on each sublayer's result, and query and key norms that span all heads."""

from dataclasses import replace
from typing import Any

from mpt.models.config import GPTConfig
from mpt.models.families.llama import read_attention, read_decoder, read_norm
from mpt.models.families.llama_variants import QWEN3, with_windows
from mpt.models.families.rope import layered_rope_fields, read_head_dim, read_rope_by_layer_type


def read_config(hf: Any) -> GPTConfig:
    bias = hf.attention_bias
    qk_norm = read_norm(hf, read_head_dim(hf))
    attention = read_attention(hf, qkv_bias=bias, out_bias=bias, qk_norm=qk_norm, qk_norm_spans_heads=True)
    mixers = with_windows(hf, attention)
    return read_decoder(hf, mixers, rope=read_rope_by_layer_type(hf), input_norms=False, output_norms=True)


OLMO3 = replace(
    QWEN3,
    causal_lm_class="Olmo3ForCausalLM",
    classifier_class="Olmo3ForSequenceClassification",
    read_config=read_config,
    block={
        **QWEN3.block,
        "post_attention_layernorm": ("attention_output_norm",),
        "post_feedforward_layernorm": ("mlp_output_norm",),
    },
    rope_fields=layered_rope_fields,
)
