"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace
from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.experts import ExpertNames, require_swiglu
from mpt.models.families.llama_variants import MISTRAL, require_one_window
from mpt.models.layers import MoESpec, RouterSpec
from mpt_kernels.routing import RoutingRule


def read_config(hf: Any) -> GPTConfig:
    require_swiglu(hf)
    require_one_window(hf)
    require(not hf.router_jitter_noise, f"mpt does not support router_jitter_noise={hf.router_jitter_noise}.")
    router = RouterSpec(hf.hidden_size, hf.num_local_experts, RoutingRule(hf.num_experts_per_tok))
    moe = MoESpec(router, hf.intermediate_size)
    return MISTRAL.read_config(hf).with_feed_forward(moe, range(hf.num_hidden_layers))


MIXTRAL = replace(
    MISTRAL,
    causal_lm_class="MixtralForCausalLM",
    classifier_class="MixtralForSequenceClassification",
    read_config=read_config,
    block={**MISTRAL.block, "mlp.gate": ("mlp.router",)},
    experts=ExpertNames(separate=("w1", "w3", "w2"), published_module="block_sparse_moe"),
)
