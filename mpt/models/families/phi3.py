"""Phi-3, and the later Phi models that use its classes: Llama with fused projections and longrope."""

from dataclasses import replace
from typing import Any

from mpt.models.config import GPTConfig
from mpt.models.families.llama import LLAMA, read_attention, read_decoder
from mpt.models.families.llama_variants import require_one_window, with_windows
from mpt.models.families.rope import flat_rope_fields, read_rope


def read_config(hf: Any) -> GPTConfig:
    require_one_window(hf)
    attention = read_attention(hf, qkv_bias=False, out_bias=False)
    rope = read_rope(hf, partial=True, kinds=("default", "longrope"))
    return replace(read_decoder(hf, with_windows(hf, attention), rope=rope), hidden_dropout=hf.resid_pdrop)


def rope_fields(rope: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 wants only the `type` and the factors. The original length is a field of the config itself."""
    fields = flat_rope_fields(rope)
    if scaling := fields["rope_scaling"]:
        scaling["type"] = scaling.pop("rope_type")
        del scaling["original_max_position_embeddings"]
    return fields


PHI3 = replace(
    LLAMA,
    causal_lm_class="Phi3ForCausalLM",
    classifier_class="Phi3ForSequenceClassification",
    read_config=read_config,
    block={
        "input_layernorm": ("attention_norm",),
        "self_attn.qkv_proj": ("attention.query", "attention.key", "attention.value"),
        "self_attn.o_proj": ("attention.out",),
        "post_attention_layernorm": ("mlp_norm",),
        "mlp.gate_up_proj": ("mlp.gate", "mlp.up"),
        "mlp.down_proj": ("mlp.down",),
    },
    rope_fields=rope_fields,
)
