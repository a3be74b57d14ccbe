"""The values behind each data source's own metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from mpt.training.rl.scoring import ScoredBatch

GroupMeasure = Callable[[list[float | None]], float | None]
"""From the rewards of one group to a number."""


def values_by_source(
    batches: Iterable[ScoredBatch], sources: Sequence[str], of_group: Mapping[str, GroupMeasure]
) -> dict[str, list[float | None]]:
    """This replica's values for each metric of `metric_names`. Their means are the metrics."""
    values: dict[str, list[float | None]] = {name: [] for name in metric_names(sources, of_group)}
    for batch in batches if sources else ():
        for places in batch.groups().values():
            completions = [batch.completions[place] for place in places]
            source = completions[0].prompt.source
            for name in sources:
                values[f"source/{name}/share"].append(name == source)
            if source not in sources:
                continue
            rewards = [batch.scores.total[place] for place in places]
            values[f"source/{source}/reward"] += rewards
            values[f"source/{source}/length"] += [len(each.ids) for each in completions if not each.has_failed]
            for name, measure in of_group.items():
                values[f"source/{source}/{name}"].append(measure(rewards))
    return values


def metric_names(sources: Sequence[str], of_group: Iterable[str]) -> list[str]:
    return [f"source/{source}/{name}" for source in sources for name in ("share", "reward", "length", *of_group)]
