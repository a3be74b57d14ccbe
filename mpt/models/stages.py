"""Partitions a model's layers over the pipeline stages, by the FLOPs that each layer reports."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from mpt.models.config import GPTConfig


def stage_chunks(config: GPTConfig, stages: int, virtual_stages: int, has_vocabulary: bool = True) -> list[list[range]]:
    """For each pipeline stage, the depths in each of its model chunks. Chunks are assigned round-robin."""
    costs = [layer.flops_per_token for layer in config.layers]
    head_cost = config.head_flops if has_vocabulary else 0
    chunks = partition_layers(costs, head_cost, stages * virtual_stages)
    return [chunks[stage::stages] for stage in range(stages)]


def partition_layers(costs: Sequence[int], head_cost: int, chunks: int) -> list[range]:
    """Cuts the layers into runs so that the costliest run costs least. The last run also pays for the head.

    Among such cuts, it prefers even ones. A run can be empty.
    """
    layers = len(costs)
    if chunks == 1:
        return [range(layers)]
    totals = [0, *accumulate(costs)]
    whole = totals[-1] + head_cost

    def earliest_last_start(limit: int) -> int:
        return bisect_left(totals, whole - limit)

    def is_enough(limit: int) -> bool:
        return _earliest_start(totals, earliest_last_start(limit), chunks - 1, limit) == 0

    def distance_from_mean(last_start: int) -> int:
        return abs(chunks * (whole - totals[last_start]) - whole)

    limit = head_cost + bisect_left(range(head_cost, whole + 1), True, key=is_enough)
    starts = range(layers, earliest_last_start(limit) - 1, -1)
    possible = [start for start in starts if _earliest_start(totals, start, chunks - 1, limit) == 0]
    last_start = min(possible, key=distance_from_mean)
    return [*_spread(totals, last_start, chunks - 1, limit), range(last_start, layers)]


def _earliest_start(totals: Sequence[int], stop: int, chunks: int, limit: int) -> int:
    """The first layer that `chunks` runs can cover, if they end at `stop` and none costs more than `limit`."""
    for _ in range(chunks):
        stop = bisect_left(totals, totals[stop] - limit)
    return stop


def _spread(totals: Sequence[int], layers: int, chunks: int, limit: int) -> list[range]:
    """Cuts the first `layers` into runs that each cost about the mean of what is left, and at most `limit`."""
    runs = []
    start = 0
    for remaining in range(chunks, 0, -1):
        mean = (totals[layers] - totals[start]) / remaining
        even = bisect_left(totals, totals[start] + mean)
        fewest = _earliest_start(totals, layers, remaining - 1, limit)
        most = bisect_right(totals, totals[start] + limit) - 1
        stop = min(max(even, fewest), most)
        runs.append(range(start, stop))
        start = stop
    return runs
