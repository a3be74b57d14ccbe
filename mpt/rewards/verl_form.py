"""The arguments that verl gives to a `compute_score` function, one sample at a time or as a batch."""

import itertools
from collections.abc import Mapping
from typing import Any

from mpt.data.table import find_column

BATCH_NAMES = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}


def verl_arguments(turns: list[list[dict[str, Any]]], columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """A value for each sample, by the name that a function for one sample uses. Absent columns are left out."""

    def column(name: str) -> list[Any] | None:
        source = find_column(name, columns)
        return None if source is None else columns[source]

    nothing = [None] * len(turns)
    arguments: dict[str, list[Any]] = {
        "solution_str": [_sampled_text(each) for each in turns],
        "extra_info": list(map(_extra_info, column("extra_info") or nothing, turns)),
    }
    if sources := column("data_source"):
        arguments["data_source"] = sources
    truths, settings = column("ground_truth"), column("reward_model") or nothing
    if truths or any(isinstance(cell, Mapping) for cell in settings):
        arguments["ground_truth"] = list(map(_ground_truth, truths or nothing, settings))
    return arguments


def _sampled_text(turns: list[dict[str, Any]]) -> str:
    """What the policy wrote. The line break keeps the end of one turn from joining the start of the next."""
    return "\n".join(turn.get("content") or "" for turn in turns if turn["role"] == "assistant")


def _ground_truth(own: Any, reward_model: Any) -> Any:
    return reward_model.get("ground_truth") if own is None and isinstance(reward_model, Mapping) else own


def _extra_info(cell: Any, turns: list[dict[str, Any]]) -> Any:
    if cell is not None and not isinstance(cell, Mapping):
        return cell
    # verl counts the prompt, each assistant turn, and each round of results, however many tools it called.
    runs = itertools.groupby(turns, lambda turn: turn["role"] == "assistant")
    count = 1 + sum(len(list(run)) if is_sampled else 1 for is_sampled, run in runs)
    info = dict(cell or {})
    for name, value in {"num_turns": count, "rollout_reward_scores": {}}.items():
        if info.get(name) is None:
            info[name] = value
    return info
