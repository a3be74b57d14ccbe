"""Reads text into the KV cache, packed, in chunks of a bounded size."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from mpt.generation.cache import KVCache, slots_of
from mpt.generation.scheduler import Generation, Prefix, Unread
from mpt.models.batch import TokenBatch, upload
from mpt.models.gpt import GPTModel
from mpt_kernels.attention import AttentionPlan


def prefill(model: GPTModel, cache: KVCache, unread: Unread, max_tokens: int) -> None:
    # Only the cache matters, so the last stage keeps no chunk's result.
    model.run_batches(list(_chunks(model, cache, unread, max_tokens)), lambda _, hidden: hidden.new_empty(0))


def _lay_out(unread: Unread) -> np.ndarray:
    """Packs each prefix and then its tails, with one column per token.

    The rows are the token's id, its slot, its position, the end of its visibility, and 1 if it is unread.
    """
    tails: dict[Prefix, list[Generation]] = defaultdict(list, {prefix: [] for prefix in unread.prefixes})
    for generation in unread.tails:
        tails[generation.prefix].append(generation)
    new = set(unread.prefixes)
    runs = []
    row = 0

    def add(ids: np.ndarray, pages: list[int], position: int, followers: int, is_unread: bool) -> None:
        nonlocal row
        row += len(ids)
        constants = np.broadcast_to([[row + followers], [is_unread]], (2, len(ids)))
        runs.append(np.vstack((ids, slots_of(pages, len(ids)), position + np.arange(len(ids)), constants)))

    for prefix, members in tails.items():
        add(prefix.ids, prefix.pages, 0, sum(member.own_length for member in members), prefix in new)
        for member in members:
            add(member.all_ids[len(prefix.ids) : -1], member.pages, len(prefix.ids), 0, True)
    return np.concatenate(runs, axis=1).astype(np.int64)


def _chunks(model: GPTModel, cache: KVCache, unread: Unread, max_tokens: int) -> Iterator[TokenBatch]:
    device = model.layout.device
    ids, slots, positions, end, is_unread = _lay_out(unread)
    # There is at least one chunk per stage, so that all stages work at once.
    size = min(max_tokens, -(-int(is_unread.sum()) // model.layout.pp.size))
    unread_runs = np.flatnonzero(np.diff(is_unread, prepend=0, append=0)).reshape(-1, 2)
    for first, last in unread_runs:
        for start in range(first, last, size):
            stop = min(start + size, last)
            # These tokens are in the cache already, and the chunk can see them.
            earlier = np.flatnonzero(end[:start] > start)
            keys = np.concatenate((earlier, np.arange(start, stop)))
            ends = np.minimum(end[keys], stop) - start + len(earlier)
            yield TokenBatch(
                upload(ids[start:stop], device),
                upload(positions[start:stop], device),
                AttentionPlan(ends, positions[keys], device, first_query=len(earlier)),
                cache=cache.layers,
                slots=upload(slots[start:stop], device),
                earlier_slots=upload(slots[earlier], device) if len(earlier) else None,
                read_rows=upload(ids[:0], device),
            )
