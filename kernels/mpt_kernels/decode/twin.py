"""Decode attention in torch. On a CPU, plain batched matmuls are several times faster than SDPA with so few queries."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt_kernels.decode.plan import Plan, Span
from mpt_kernels.decode.tables import PageTables


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    tables: PageTables,
    scale: float,
    alibi_slopes: Tensor | None,
    window: int | None,
) -> Tensor:
    _, query_heads, head_dim = q.shape
    layer_kind = (query_heads, k_cache.shape, window)
    if (plan := tables.plans.get(layer_kind)) is None:
        plan = tables.plans[layer_kind] = Plan(tables, *layer_kind)

    # Scores stay in fp32: trained models have some in the hundreds, where bf16 cannot tell neighbours apart.
    all_queries = q.detach().reshape(-1, head_dim).float()
    keys, values = k_cache.view(-1, head_dim), v_cache.view(-1, head_dim)
    results = []
    for bucket in plan.buckets:
        queries = all_queries.index_select(0, bucket.queries)
        parts = [_scores(queries, keys, span).view(bucket.scores_shape) for span in bucket.spans]
        scores = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        torch.add(bucket.mask, scores, alpha=scale, out=scores)
        if alibi_slopes is not None:
            scores.addcmul_(alibi_slopes.view(k_cache.shape[2], 1, -1, 1), bucket.distance, value=-1)
        weights = scores.softmax(-1).to(q.dtype)
        if len(parts) == 1:
            results.append(_weighted_sum(weights, values, bucket.spans[0]))
        else:
            private, shared = bucket.spans
            result = _weighted_sum(weights[..., : private.length], values, private)
            results.append(result.add_(_weighted_sum(weights[..., private.length :], values, shared)))
    return (results[0] if len(results) == 1 else torch.cat(results)).index_select(0, plan.order).view(q.shape)


def _gather(cache: Tensor, span: Span) -> Tensor:
    return cache.index_select(0, span.slots).view(span.lists, span.length, -1)


def _scores(queries: Tensor, keys: Tensor, span: Span) -> Tensor:
    return torch.bmm(queries.view(span.lists, span.queries, -1), _gather(keys, span).float().mT)


def _weighted_sum(weights: Tensor, values: Tensor, span: Span) -> Tensor:
    if span.bags is not None:
        return F.embedding_bag(span.bags, values, per_sample_weights=weights.reshape(-1, span.length), mode="sum")
    return torch.bmm(weights.reshape(span.lists, span.queries, -1), _gather(values, span)).flatten(0, 1)
