"""Reads prompts into the KV cache, packed, in chunks of a bounded size."""

from collections.abc import Iterator

import numpy as np

from mpt.generation.cache import KVCache, slots_of
from mpt.generation.scheduler import Prefix
from mpt.models.batch import TokenBatch, upload
from mpt.models.gpt import GPTModel
from mpt_kernels.attention import AttentionPlan


def prefill(model: GPTModel, cache: KVCache, prefixes: list[Prefix], max_tokens: int) -> None:
    # Only the cache matters, so the last stage keeps no chunk's result.
    model.run_batches(list(_chunks(model, cache, prefixes, max_tokens)), lambda _, hidden: hidden.new_empty(0))


def _chunks(model: GPTModel, cache: KVCache, prefixes: list[Prefix], max_tokens: int) -> Iterator[TokenBatch]:
    device = model.layout.device
    lengths = np.array([len(prefix.ids) for prefix in prefixes])
    ids = np.concatenate([prefix.ids for prefix in prefixes]).astype(np.int64)
    slots = np.concatenate([slots_of(prefix.pages, len(prefix.ids)) for prefix in prefixes])
    end = np.repeat(lengths.cumsum(), lengths)
    positions = np.arange(len(ids)) - (end - np.repeat(lengths, lengths))
    # At least a chunk for each stage, so that they all work at once.
    size = min(max_tokens, -(-len(ids) // model.layout.pp.size))
    for start in range(0, len(ids), size):
        stop, earlier = min(start + size, len(ids)), int(positions[start])
        keys = slice(start - earlier, stop)
        yield TokenBatch(
            upload(ids[start:stop], device),
            upload(positions[start:stop], device),
            AttentionPlan(np.minimum(end[keys], stop) - keys.start, positions[keys], device, first_query=earlier),
            cache=cache.layers,
            slots=upload(slots[start:stop], device),
            earlier_slots=upload(slots[keys.start : start], device) if earlier else None,
        )
