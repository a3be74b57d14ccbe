"""Qwen3-MoE: Qwen3 with experts in some or all of its layers."""

from dataclasses import replace
from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.experts import ExpertNames, require_swiglu
from mpt.models.families.llama_variants import QWEN3, require_one_window
from mpt.models.layers import MoESpec, RouterSpec
from mpt_kernels.routing import RoutingRule


def read_config(hf: Any) -> GPTConfig:
    require_swiglu(hf)
    require_one_window(hf)
    step = hf.decoder_sparse_step
    require(step > 0, f"decoder_sparse_step must be above 0, not {step}.")
    rule = RoutingRule(hf.num_experts_per_tok, normalize=hf.norm_topk_prob)
    moe = MoESpec(RouterSpec(hf.hidden_size, hf.num_experts, rule), hf.moe_intermediate_size)
    sparse = set(range(step - 1, hf.num_hidden_layers, step)) - set(hf.mlp_only_layers)
    return QWEN3.read_config(hf).with_feed_forward(moe, sparse)


QWEN3_MOE = replace(
    QWEN3,
    causal_lm_class="Qwen3MoeForCausalLM",
    classifier_class="Qwen3MoeForSequenceClassification",
    read_config=read_config,
    block={**QWEN3.block, "mlp.gate": ("mlp.router",)},
    experts=ExpertNames(),
    published_fields={"num_local_experts": "num_experts"},
)
