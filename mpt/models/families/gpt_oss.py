"""gpt-oss: attention sinks, windows on some layers, and experts with biases and a clamped activation."""

import math
from dataclasses import replace
from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.experts import ExpertNames, require_swiglu
from mpt.models.families.llama import LLAMA, read_attention, read_decoder
from mpt.models.families.llama_variants import with_windows
from mpt.models.layers import MoESpec, RouterSpec
from mpt_kernels.experts import ClampedGLU
from mpt_kernels.routing import RoutingRule


def read_config(hf: Any) -> GPTConfig:
    require_swiglu(hf)
    for name in ("swiglu_alpha", "swiglu_limit"):
        require(0 < getattr(hf, name) < math.inf, f"{name} must be a number above 0, not {getattr(hf, name)}.")
    attention = read_attention(hf, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias, sinks=True)
    dense = read_decoder(hf, with_windows(hf, attention))
    router = RouterSpec(hf.hidden_size, hf.num_local_experts, RoutingRule(hf.num_experts_per_tok), bias=True)
    activation = ClampedGLU(float(hf.swiglu_alpha), float(hf.swiglu_limit))
    moe = MoESpec(router, hf.intermediate_size, bias=True, activation=activation)
    return dense.with_feed_forward(moe, range(hf.num_hidden_layers))


GPT_OSS = replace(
    LLAMA,
    causal_lm_class="GptOssForCausalLM",
    classifier_class="GptOssForSequenceClassification",
    read_config=read_config,
    block={**LLAMA.block, "mlp.router": ("mlp.router",)},
    block_tensors={"self_attn.sinks": "attention.sinks"},
    experts=ExpertNames(separate=None, interleaved=True),
)
