"""Qwen3.5's attention layers: heads of 256, a quarter of which rotates, and zero-centered norms."""

import torch

from mpt_kernels.norm import add_norm
from mpt_kernels.rotary import HeadNorms, rotary_qkv
from tools.compile_check.cases import ModelShape, attention, decode

MODELS = (ModelShape("qwen3.5-9b", 4096, 16, 4, 256, 12288, 248320, torch.bfloat16),)


def run(model: ModelShape, tokens: int = 4096) -> None:
    attention.run(model)
    decode.run(model)
    qkv = model.empty(tokens, model.heads + 2 * model.kv_heads, model.head_size, requires_grad=True)
    weight = model.empty(model.head_size, requires_grad=True)
    table = model.empty(8192, model.head_size // 4, dtype=torch.float32)
    positions = model.empty(tokens, dtype=torch.int32)
    norms = HeadNorms(weight, weight, 1e-6, zero_centered=True)
    outputs = [*rotary_qkv(qkv, model.heads, table, positions, norms=norms, backend="triton")]
    outputs += add_norm(qkv, None, weight, None, eps=1e-6, rms=True, zero_centered=True, backend="triton")
    sum(output.sum() for output in outputs).backward()
