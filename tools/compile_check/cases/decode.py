"""Decode attention, on a view of a fused QKV projection."""

import torch

from mpt_kernels.decode import PageTables, decode_attention, rows_per_tile
from tools.compile_check.cases import ModelShape, movable


def run(model: ModelShape, rows: int = 128, pages_a_row: int = 128) -> None:
    q = model.empty(rows, model.heads + 2 * model.kv_heads, model.head_size)[:, : model.heads]
    cache = model.empty(65536, 16, model.kv_heads, model.head_size)
    pages, lens = model.empty(rows, pages_a_row, dtype=torch.int32), model.empty(rows, dtype=torch.int32)
    tables = PageTables(pages, lens, pages, lens, lens, rows_per_tile(model.heads, model.kv_heads))
    decode_attention(q, cache, cache, tables, backend="triton")
    decode_attention(q, movable(cache), movable(cache), tables, backend="triton")
    if model.name == "qwen2.5-0.5b":
        slopes = model.empty(model.heads, dtype=torch.float32)
        decode_attention(q, cache, cache, tables, alibi_slopes=slopes, window=1024, backend="triton")
        decode_attention(q, cache, cache, tables, sinks=model.empty(model.heads), backend="triton")
