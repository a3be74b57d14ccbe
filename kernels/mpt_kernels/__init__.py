"""Fused Triton kernels for RLHF, each with a reference implementation in torch."""

from mpt_kernels.activation import bias_gelu, swiglu
from mpt_kernels.attention import AttentionPlan
from mpt_kernels.attention import attention as packed_attention  # `attention` already names the subpackage.
from mpt_kernels.backend import resolve_backend
from mpt_kernels.convolution import causal_conv, causal_conv_step
from mpt_kernels.decode import PageTables, decode_attention, group_tiles, rows_per_tile
from mpt_kernels.delta import DeltaGates, delta_rule, delta_rule_step
from mpt_kernels.experts import ClampedGLU, ExpertLinear, expert_mlp
from mpt_kernels.head import cross_entropy, head_logits, linear_divergence, linear_logprobs, linear_token_loss
from mpt_kernels.movable import Movable, places_of
from mpt_kernels.norm import add_norm
from mpt_kernels.recurrence import RecurrentPlan
from mpt_kernels.rotary import rotary_qkv
from mpt_kernels.routing import RoutingRule, choose_experts, route, weigh_experts
from mpt_kernels.sampling import Penalties, sample
from mpt_kernels.skinny import InputNorm, LowRank, skinny_linear

__all__ = [
    "AttentionPlan",
    "ClampedGLU",
    "DeltaGates",
    "ExpertLinear",
    "InputNorm",
    "LowRank",
    "Movable",
    "PageTables",
    "Penalties",
    "RecurrentPlan",
    "RoutingRule",
    "add_norm",
    "bias_gelu",
    "causal_conv",
    "causal_conv_step",
    "choose_experts",
    "cross_entropy",
    "decode_attention",
    "delta_rule",
    "delta_rule_step",
    "expert_mlp",
    "group_tiles",
    "head_logits",
    "linear_divergence",
    "linear_logprobs",
    "linear_token_loss",
    "packed_attention",
    "places_of",
    "resolve_backend",
    "rotary_qkv",
    "route",
    "rows_per_tile",
    "sample",
    "skinny_linear",
    "swiglu",
    "weigh_experts",
]
