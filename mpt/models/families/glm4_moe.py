"""GLM-4.5 and its successors: dense layers first, then a sigmoid router, routed experts and shared ones."""

from dataclasses import replace
from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.experts import ExpertNames, require_swiglu
from mpt.models.families.llama import read_attention, read_decoder, read_norm
from mpt.models.families.llama_variants import QWEN3
from mpt.models.families.rope import read_rope
from mpt.models.layers import MLPSpec, MoESpec, RouterSpec
from mpt_kernels.routing import RoutingRule

MAX_MTP_LAYERS = 64


def read_config(hf: Any) -> GPTConfig:
    require_swiglu(hf)
    require(hf.n_shared_experts > 0, f"n_shared_experts must be above 0, not {hf.n_shared_experts}.")
    mtp_layers = hf.num_nextn_predict_layers
    require(mtp_layers in range(MAX_MTP_LAYERS + 1), f"num_nextn_predict_layers must be from 0 to {MAX_MTP_LAYERS}.")
    attention = read_attention(hf, qkv_bias=hf.attention_bias, out_bias=False)
    if hf.use_qk_norm:
        attention = replace(attention, qk_norm=read_norm(hf, attention.head_dim))
    dense = read_decoder(hf, [attention] * hf.num_hidden_layers, rope=read_rope(hf, partial=True))

    weighing = {"normalize": hf.norm_topk_prob, "scale": hf.routed_scaling_factor}
    rule = RoutingRule(hf.num_experts_per_tok, "sigmoid", groups=hf.n_group, top_groups=hf.topk_group, **weighing)
    router = RouterSpec(hf.hidden_size, hf.n_routed_experts, rule, choice_bias=True)
    shared = MLPSpec(hf.hidden_size, hf.n_shared_experts * hf.moe_intermediate_size, "silu", gated=True, bias=False)
    moe = MoESpec(router, hf.moe_intermediate_size, shared=shared)
    return dense.with_feed_forward(moe, range(max(0, hf.first_k_dense_replace), hf.num_hidden_layers))


def mtp_prefixes(hf: Any) -> tuple[str, ...]:
    """The multi-token prediction layers are stored as further blocks."""
    return tuple(f"model.layers.{hf.num_hidden_layers + extra}." for extra in range(int(hf.num_nextn_predict_layers)))


GLM4_MOE = replace(
    QWEN3,
    causal_lm_class="Glm4MoeForCausalLM",
    # transformers has no such class. Its generic classifier has these tensors.
    classifier_class="Glm4MoeForSequenceClassification",
    read_config=read_config,
    block={
        **QWEN3.block,
        "mlp.gate": ("mlp.router",),
        "mlp.shared_experts.gate_proj": ("mlp.shared.gate",),
        "mlp.shared_experts.up_proj": ("mlp.shared.up",),
        "mlp.shared_experts.down_proj": ("mlp.shared.down",),
    },
    block_tensors={"mlp.gate.e_score_correction_bias": "mlp.router.choice_bias"},
    experts=ExpertNames(),
    carried=mtp_prefixes,
)
