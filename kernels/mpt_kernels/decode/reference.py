"""The reference implementation of decode attention.

It uses plain batched matmuls. With so few queries, they are several times faster than SDPA on a CPU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt_kernels.decode.plan import DecodePlan, KeyLists
from mpt_kernels.decode.tables import PageTables


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    tables: PageTables,
    scale: float,
    alibi_slopes: Tensor | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    _, query_heads, head_dim = q.shape
    layer_kind = (query_heads, k_cache.shape, window)
    if (plan := tables.plans.get(layer_kind)) is None:
        plan = tables.plans[layer_kind] = DecodePlan(tables, *layer_kind)

    # Scores stay in fp32: trained models have some in the hundreds, where bf16 cannot tell neighbours apart.
    all_queries = q.detach().reshape(-1, head_dim).float()
    keys, values = k_cache.view(-1, head_dim), v_cache.view(-1, head_dim)
    results = []
    for bucket in plan.buckets:
        queries = all_queries.index_select(0, bucket.queries)
        parts = [_scores(queries, keys, key_lists).view(bucket.scores_shape) for key_lists in bucket.key_lists]
        scores = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        torch.add(bucket.mask, scores, alpha=scale, out=scores)
        if alibi_slopes is not None:
            scores.addcmul_(alibi_slopes.view(k_cache.shape[2], 1, -1, 1), bucket.distance, value=-1)
        weights = _softmax(scores, sinks).to(q.dtype)
        if len(parts) == 1:
            results.append(_weighted_sum(weights, values, bucket.key_lists[0]))
        else:
            private, shared = bucket.key_lists
            result = _weighted_sum(weights[..., : private.length], values, private)
            results.append(result.add_(_weighted_sum(weights[..., private.length :], values, shared)))
    in_bucket_order = results[0] if len(results) == 1 else torch.cat(results)
    return in_bucket_order.index_select(0, plan.order).view(q.shape)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.detach().float().view(scores.shape[1], 1, -1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat((scores, column), -1).softmax(-1)[..., :-1]


def _gather(cache: Tensor, key_lists: KeyLists) -> Tensor:
    return cache.index_select(0, key_lists.slots).view(key_lists.count, key_lists.length, -1)


def _scores(queries: Tensor, keys: Tensor, key_lists: KeyLists) -> Tensor:
    return torch.bmm(queries.view(key_lists.count, key_lists.queries, -1), _gather(keys, key_lists).float().mT)


def _weighted_sum(weights: Tensor, values: Tensor, key_lists: KeyLists) -> Tensor:
    if key_lists.bags is not None:
        weights = weights.reshape(-1, key_lists.length)
        return F.embedding_bag(key_lists.bags, values, per_sample_weights=weights, mode="sum")
    weights = weights.reshape(key_lists.count, key_lists.queries, -1)
    return torch.bmm(weights, _gather(values, key_lists)).flatten(0, 1)
