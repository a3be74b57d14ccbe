"""Puts the results of many calls together. The outcome depends neither on their order nor on who ran them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpt.data.sample import RewardTerm
from mpt.rewards.call import CallResult
from mpt.rewards.function import Place
from mpt.rewards.functions import unused_name


class Part(NamedTuple):
    """What one call gave for one term."""

    term: str
    samples: Sequence[int]
    """The places of the call's samples in the replica's batch."""
    result: CallResult


class ModelScores(NamedTuple):
    scores: list[float]
    cut: int
    """How many of the texts were too long for the reward model."""


@dataclass
class Scores:
    total: list[float | None]
    """The weighted sum of each sample's terms, or None where it has none."""
    terms: dict[str, list[float | None]]
    """Before weighting: each function's scores, then the reward model's, then the terms that episodes gave."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """What was passed to `log_metric`."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """What was passed to `log_extra`: a value for each sample."""
    episode_terms: set[str] = field(default_factory=set)
    weights: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Each term's weight for each sample. Those that episodes gave are not here, and weigh 1."""
    retries: int = 0
    waits: dict[Place, float] = field(default_factory=dict, compare=False)
    """The seconds that this rank waited for functions, by where they run."""

    def weighted_terms(self, sample: int) -> list[RewardTerm]:
        return [
            RewardTerm(name, value, self.weights[name][sample] if name in self.weights else 1.0)
            for name, values in self.terms.items()
            if (value := values[sample]) is not None
        ]

    def terms_of(self, sample: int) -> dict[str, float | None]:
        """Leaves out the terms that only other episodes gave, since those depend on the batch."""
        own = {name: values[sample] for name, values in self.terms.items()}
        return {name: term for name, term in own.items() if term is not None or name not in self.episode_terms}


def combine(
    weights: Mapping[str, Sequence[float]], parts: Iterable[Part], episode_rewards: Sequence[Mapping[str, float | None]]
) -> Scores:
    """`weights` names the terms of `parts`, in order. Each of them, like `episode_rewards`, has an entry per sample."""
    count = len(episode_rewards)
    scores = Scores([], {name: [None] * count for name in weights}, weights=weights)
    order = {name: index for index, name in enumerate(weights)}
    extras: dict[tuple[str, str], list[Any]] = {}
    for term, samples, result in sorted(parts, key=lambda part: (order[part.term], part.samples[0])):
        _scatter(result.scores, samples, scores.terms[term])
        for name, values in result.metrics.items():
            scores.metrics.setdefault(name, []).extend(values)
        for name, values in result.extras.items():
            if (term, name) not in extras:
                extras[term, name] = [None] * count
            _scatter(values, samples, extras[term, name])
        scores.retries += result.retries
    for (_, name), column in extras.items():
        scores.extras[unused_name(name, scores.extras)] = column

    for name in sorted({name for rewards in episode_rewards for name in rewards}):
        term = unused_name(name, scores.terms)
        scores.terms[term] = [rewards.get(name) for rewards in episode_rewards]
        scores.episode_terms.add(term)

    for sample in range(count):
        weighted = [term.weight * term.value for term in scores.weighted_terms(sample)]
        scores.total.append(sum(weighted) if weighted else None)
    return scores


def _scatter(values: Sequence[Any], places: Sequence[int], column: list[Any]) -> None:
    for place, value in zip(places, values, strict=True):
        column[place] = value
