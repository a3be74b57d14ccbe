"""The gated delta net's ops, in both passes and as a decode step. Only the head size shapes the rule's kernels."""

import torch

from mpt_kernels import AttentionPlan, RecurrentPlan
from mpt_kernels.convolution import causal_conv, causal_conv_step
from mpt_kernels.delta import DeltaGates, delta_rule, delta_rule_step
from tools.compile_check.cases import META, ModelShape, movable

# `heads` are the value heads, and `kv_heads` the key heads.
MODELS = (ModelShape("qwen3.5-9b", 4096, 32, 16, 128, 12288, 248320, torch.bfloat16),)
WIDTH = 4


def run(model: ModelShape, tokens: int = 4096) -> None:
    heads = (model.kv_heads, model.kv_heads, model.heads)
    channels = sum(heads) * model.head_size
    x, weight = model.empty(tokens, channels, requires_grad=True), model.empty(channels, WIDTH, requires_grad=True)
    gates = DeltaGates(*model.empty(2, tokens, model.heads), *model.empty(2, model.heads))
    plan = RecurrentPlan(AttentionPlan.from_lengths([tokens], META), WIDTH)
    q, k, v = causal_conv(x, weight, plan, backend="triton").unflatten(1, (-1, model.head_size)).split(heads, 1)
    delta_rule(q, k, v, gates, plan, backend="triton").sum().backward()

    slots = model.empty(tokens, dtype=torch.int32)
    states = model.empty(tokens, model.heads, model.head_size, model.head_size, dtype=torch.float32)
    windows = model.empty(tokens, WIDTH - 1, channels)
    with torch.no_grad():
        for sources in (None, slots):
            causal_conv_step(x, weight, windows, slots, sources=sources, backend="triton")
            delta_rule_step(q, k, v, gates, states, slots, sources=sources, backend="triton")
        causal_conv_step(x, weight, movable(windows), slots, backend="triton")
        delta_rule_step(q, k, v, gates, movable(states), slots, backend="triton")
