"""Packed attention, both passes, on views of a fused QKV projection."""

import torch

from mpt_kernels.attention import AttentionPlan, attention
from tools.compile_check.cases import META, ModelShape


def run(model: ModelShape) -> None:
    plan = AttentionPlan.from_lengths([3000, 1000, 96], META)
    fused = model.empty(plan.num_keys, model.heads + 2 * model.kv_heads, model.head_size, requires_grad=True)
    q, k, v = fused.split([model.heads, model.kv_heads, model.kv_heads], dim=1)
    attention(q, k, v, plan, backend="triton").sum().backward()
    if model.name == "qwen2.5-0.5b":  # One shape is enough to keep these options compiling.
        slopes = model.empty(model.heads, dtype=torch.float32)
        sinks = model.empty(model.heads, requires_grad=True)
        attention(q, k, v, plan, sinks=sinks, backend="triton").sum().backward()
        attention(q, k, v, plan, alibi_slopes=slopes, window=1024, backend="triton").sum().backward()
