"""Checks, before step 1, that rewards which are given by data source fit the data."""

from collections.abc import Mapping

from mpt.data.prompts import PromptSet
from mpt.data.sources import require_known_sources
from mpt.errors import UsageError, require
from mpt.rewards.functions import RewardFunctions


def check_rewards_of_sources(
    functions: RewardFunctions, sets: Mapping[str, PromptSet], weights: Mapping[str, float], has_other_signal: bool
) -> None:
    """`weights` is `data.weights`. With `has_other_signal`, such as episodes' rewards, a source needs no function."""
    config = functions.config
    if not (config.by_source or config.model_sources):
        return
    # A run that only evaluates does not read the training data, whose sources the keys may name.
    if "data.train" in sets:
        known = {name for prompts in sets.values() for name in prompts.sources.names}
        require_known_sources("reward.by_source", config.by_source, known)
        require_known_sources("reward.model_sources", config.model_sources or (), known)
    for key, prompts in sets.items():
        for source, row in prompts.sources.first_rows().items():
            if key == "data.train" and weights.get(source) == 0:
                continue
            require(functions.has_terms_for(source) or has_other_signal, _unscored(key, source))
            try:
                functions.check_source(prompts[row])
            except UsageError as error:
                raise UsageError(f"{key}, source {source}: {error}") from None


def _unscored(key: str, source: str) -> str:
    if source:
        return f"{key}: nothing scores the source {source}. Set reward.by_source.{source} or reward.function."
    return (
        f"{key}: nothing scores the rows that have no source. Set reward.function, give them a data_source column, "
        f"or name their source, as in {key}.NAME=FILE."
    )
