"""Norms, rotary embedding and activations, both passes, as each model's family uses them."""

import torch

from mpt_kernels.activation import bias_gelu, swiglu
from mpt_kernels.norm import add_norm
from mpt_kernels.rotary import HeadNorms, rotary_qkv
from tools.compile_check.cases import ModelShape, movable


def run(model: ModelShape, tokens: int = 4096) -> None:
    def leaf(*shape: int) -> torch.Tensor:
        return model.empty(*shape, requires_grad=True)

    is_gpt2 = model.name == "gpt2"
    x, weight = leaf(tokens, model.hidden), leaf(model.hidden)
    outputs = [*add_norm(x, x, weight, weight if is_gpt2 else None, eps=1e-5, rms=not is_gpt2, backend="triton")]

    qkv = leaf(tokens, model.heads + 2 * model.kv_heads, model.head_size)
    table = None if is_gpt2 else model.empty(8192, model.head_size, dtype=torch.float32)
    index, cache = model.empty(tokens, dtype=torch.int32), model.empty(65536, 16, model.kv_heads, model.head_size)
    for pages in (cache, movable(cache)):
        rotary_qkv(qkv.detach(), model.heads, table, index, cache=(pages, pages), slots=index, backend="triton")
    outputs += rotary_qkv(qkv, model.heads, table, index, backend="triton")

    if is_gpt2:
        x, bias = leaf(tokens, model.intermediate), leaf(model.intermediate)
        outputs += [bias_gelu(x, bias, approximate=kind, backend="triton") for kind in ("tanh", "none")]
    else:
        outputs.append(swiglu(leaf(tokens, 2 * model.intermediate), backend="triton"))
        norms = HeadNorms(leaf(model.head_size), leaf(model.head_size), 1e-6)
        outputs += rotary_qkv(qkv, model.heads, table, index, norms=norms, backend="triton")
    if model.name == "llama-3.1-8b":  # One shape is enough to keep partial rotation compiling.
        half_table = model.empty(8192, model.head_size // 2, dtype=torch.float32)
        outputs += rotary_qkv(qkv, model.heads, half_table, index, norms=norms, backend="triton")
    sum(output.sum() for output in outputs).backward()
