"""Gemma 3: norms on both sides of each sublayer, a scaled embedding, and windows with a rotary base of their own."""

import math
from dataclasses import replace
from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.family import WRAPPED_PREFIX, require_fields
from mpt.models.families.llama import read_attention, read_decoder, read_mlp, read_norm
from mpt.models.families.llama_variants import QWEN3, with_windows
from mpt.models.families.rope import SLIDING, layered_rope_fields, read_rope_by_layer_type

VISION_MODULES = ("vision_tower.", "multi_modal_projector.")


def read_config(hf: Any) -> GPTConfig:
    require_fields(
        hf, attn_logit_softcapping=(None,), final_logit_softcapping=(None,), use_bidirectional_attention=(False, None)
    )
    scalar = hf.query_pre_attn_scalar
    require(scalar > 0, f"query_pre_attn_scalar must be above 0, not {scalar}.")
    head_norm = read_norm(hf, hf.head_dim, zero_centered=True)
    bias = hf.attention_bias
    attention = read_attention(hf, qkv_bias=bias, out_bias=bias, scale=scalar**-0.5, qk_norm=head_norm)
    mlp = read_mlp(hf, activation_key="hidden_activation")
    norm = read_norm(hf, hf.hidden_size, zero_centered=True)
    config = read_decoder(hf, with_windows(hf, attention), mlp, read_rope_by_layer_type(hf), norm, output_norms=True)
    return replace(config, embedding_scale=math.sqrt(hf.hidden_size))


GEMMA3_TEXT = replace(
    QWEN3,
    causal_lm_class="Gemma3ForCausalLM",
    classifier_class="Gemma3TextForSequenceClassification",
    read_config=read_config,
    block={
        **QWEN3.block,
        "post_attention_layernorm": ("attention_output_norm",),
        "pre_feedforward_layernorm": ("mlp_norm",),
        "post_feedforward_layernorm": ("mlp_output_norm",),
    },
    rope_fields=lambda rope: layered_rope_fields(rope) | {"rope_local_base_freq": rope[SLIDING]["rope_theta"]},
)
GEMMA3 = GEMMA3_TEXT.inside_wrapper(
    "Gemma3ForConditionalGeneration",
    "Gemma3ForSequenceClassification",
    published_prefixes={WRAPPED_PREFIX: "language_model.model.", "lm_head.": "language_model.lm_head."},
    vision_prefixes=(*VISION_MODULES, *(f"model.{name}" for name in VISION_MODULES)),
)
