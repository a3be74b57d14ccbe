"""One layer's decode attention over shared prompts, against the same op unshared and SDPA on a dense cache."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from harness import Case, Run, Settings, unchecked
from torch import Tensor

from mpt_kernels.decode import PageTables, decode_attention, group_tiles, rows_per_tile

PAGE_SIZE = 16


def cases(settings: Settings) -> Iterator[Case]:
    if settings.toy:
        yield _case("toy", (4, 2, 32), 2, 3, 32, 16, settings.device)
    elif settings.device.type == "cuda":
        for model, heads in ("Qwen2.5-0.5B", (14, 2, 64)), ("Qwen3-1.7B", (16, 8, 128)):
            yield _case(model, heads, 8, 16, 2048, 256, settings.device)
        yield _case("Llama-3.1-8B", (32, 8, 128), 256, 1, 256, 256, settings.device)
        yield _case("Llama-3.1-8B", (32, 8, 128), 1, 1, 32768, 256, settings.device)
    else:
        yield _case("SmolLM2-135M", (9, 3, 64), 2, 8, 256, 32, settings.device)
        yield _case("distilgpt2", (12, 12, 64), 32, 1, 48, 16, settings.device)


def _case(
    model: str, heads: tuple[int, int, int], groups: int, samples: int, prompt: int, own: int, device: torch.device
) -> Case:
    query_heads, kv_heads, head_dim = heads
    rows, tile = groups * samples, rows_per_tile(query_heads, kv_heads)
    group_ids = np.arange(rows) // samples
    sizes = [groups * prompt // PAGE_SIZE, rows * own // PAGE_SIZE]
    prompt_pages, own_pages = torch.randperm(sum(sizes), device=device).split(sizes)
    pages = torch.cat((prompt_pages.view(groups, -1)[group_ids], own_pages.view(rows, -1)), 1)
    q = torch.randn(rows, query_heads, head_dim, device=device).bfloat16()
    caches = torch.randn(2, sum(sizes), PAGE_SIZE, kv_heads, head_dim, device=device).bfloat16()

    def paged(caches: Tensor, pages: Tensor, group_ids: np.ndarray, sinks: Tensor | None = None) -> Run:
        prompt_pages, own_pages = pages.int().tensor_split([prompt // PAGE_SIZE], 1)
        prompt_lens, own_lens = (torch.full((rows,), n, dtype=torch.int32, device=device) for n in (prompt, own))
        tile_rows = torch.from_numpy(group_tiles(group_ids, tile)).to(device)
        tables = PageTables(prompt_pages, prompt_lens, own_pages, own_lens, tile_rows, tile)
        k_cache, v_cache = caches
        return lambda: decode_attention(q, k_cache, v_cache, tables, sinks=sinks)

    def unshared() -> Run:
        copies = torch.arange(pages.numel(), device=device).view_as(pages)
        return paged(caches[:, pages.flatten()].contiguous(), copies, np.arange(rows))

    def dense(dtype: torch.dtype) -> Run:
        """The heads of a KV group go in as one head's queries, so that SDPA reads each key once."""
        k, v = caches[:, pages].flatten(2, 3).transpose(2, 3).contiguous().to(dtype)
        stacked = q.view(rows, kv_heads, -1, head_dim).to(dtype)
        return lambda: F.scaled_dot_product_attention(stacked, k, v).flatten(1, 2)

    return Case(
        f"decode attention, {model}, {groups} groups of {samples} x {own} on {prompt}",
        {
            "mpt": lambda: paged(caches, pages, group_ids),
            "mpt, unshared": unshared,
            "mpt, with sinks": lambda: unchecked(paged(caches, pages, group_ids, q.new_ones(query_heads))),
            "sdpa": lambda: dense(q.dtype),
        },
        expected=lambda: dense(torch.float32)(),
        tolerance=2**-7,
        flops=4 * q.numel() * (prompt + own),
        bytes_moved=caches.nbytes + 2 * q.nbytes,
    )
