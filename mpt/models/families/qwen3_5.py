"""Qwen3.5, dense and with experts: a gated delta net in most layers, and gated attention in the others."""

from dataclasses import replace
from typing import Any

from mpt.models.config import GPTConfig
from mpt.models.families.experts import ExpertNames
from mpt.models.families.family import WRAPPED_PREFIX, require_fields
from mpt.models.families.llama import read_attention, read_decoder, read_norm
from mpt.models.families.llama_variants import QWEN3, read_layer_types
from mpt.models.families.rope import FULL, read_rope
from mpt.models.layers import DeltaNetSpec, MLPSpec, MoESpec, RouterSpec
from mpt_kernels.routing import RoutingRule

SILU = ("silu", "swish")
QKV = ("query", "key", "value")


def read_config(hf: Any, moe: MoESpec | None = None) -> GPTConfig:
    require_fields(hf, hidden_act=SILU, output_gate_type=SILU, attn_output_gate=(True,))
    head_norm = read_norm(hf, hf.head_dim, zero_centered=True)
    bias = hf.attention_bias
    attention = read_attention(hf, qkv_bias=bias, out_bias=bias, qk_norm=head_norm, gated=True)
    delta_net = DeltaNetSpec(
        hf.hidden_size,
        key_heads=hf.linear_num_key_heads,
        value_heads=hf.linear_num_value_heads,
        key_dim=hf.linear_key_head_dim,
        value_dim=hf.linear_value_head_dim,
        conv_width=hf.linear_conv_kernel_dim,
        norm_eps=hf.rms_norm_eps,
    )
    kinds = read_layer_types(hf, (FULL, "linear_attention"))
    # Text has the same position on all three axes of the multimodal rope, which makes that the usual one.
    rope = read_rope(hf, partial=True)
    norm = read_norm(hf, hf.hidden_size, zero_centered=True)
    return read_decoder(hf, [attention if kind == FULL else delta_net for kind in kinds], moe, rope, norm)


def read_moe_config(hf: Any) -> GPTConfig:
    require_fields(hf, mlp_only_layers=([], None), decoder_sparse_step=(1,), norm_topk_prob=(True,))
    router = RouterSpec(hf.hidden_size, hf.num_experts, RoutingRule(hf.num_experts_per_tok))
    shared = MLPSpec(hf.hidden_size, hf.shared_expert_intermediate_size, "silu", gated=True, bias=False)
    return read_config(hf, MoESpec(router, hf.moe_intermediate_size, shared=shared, gated_shared=True))


QWEN3_5_TEXT = replace(
    QWEN3,
    causal_lm_class="Qwen3_5ForCausalLM",
    classifier_class="Qwen3_5TextForSequenceClassification",
    read_config=read_config,
    block={
        **QWEN3.block,
        "self_attn.q_proj": ("attention.query", "attention.gate"),
        "linear_attn.in_proj_qkv": tuple(f"attention.delta_{name}" for name in QKV),
        "linear_attn.in_proj_z": ("attention.delta_gate",),
        "linear_attn.in_proj_b": ("attention.delta_beta",),
        "linear_attn.in_proj_a": ("attention.delta_decay",),
        "linear_attn.conv1d": tuple(f"attention.conv_{name}" for name in QKV),
        "linear_attn.norm": ("attention.delta_norm",),
        "linear_attn.out_proj": ("attention.delta_out",),
    },
    block_tensors={"linear_attn.A_log": "attention.A_log", "linear_attn.dt_bias": "attention.dt_bias"},
    convolutions=("linear_attn.conv1d",),
    stacks_by_head=True,
    # transformers keeps the wrapper's names when it saves a text model that it took out of one.
    other_prefixes=(WRAPPED_PREFIX,),
    carried=lambda _: ("mtp.",),
    # transformers 4 does not know this family.
    rope_fields=lambda rope: {"rope_parameters": rope},
)
QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    causal_lm_class="Qwen3_5MoeForCausalLM",
    # transformers has no classifier with these experts. Its generic one has these tensors.
    classifier_class="Qwen3_5MoeTextForSequenceClassification",
    read_config=read_moe_config,
    block={
        **QWEN3_5_TEXT.block,
        "mlp.gate": ("mlp.router",),
        **{f"mlp.shared_expert.{name}_proj": (f"mlp.shared.{name}",) for name in ("gate", "up", "down")},
    },
    block_tensors={**QWEN3_5_TEXT.block_tensors, "mlp.shared_expert_gate.weight": "mlp.shared_gate"},
    experts=ExpertNames(exports_fused=True),
)
QWEN3_5 = QWEN3_5_TEXT.inside_wrapper(
    "Qwen3_5ForConditionalGeneration", "Qwen3_5ForSequenceClassification", vision_prefixes=("model.visual.",)
)
QWEN3_5_MOE = QWEN3_5_MOE_TEXT.inside_wrapper(
    "Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForSequenceClassification", vision_prefixes=("model.visual.",)
)
