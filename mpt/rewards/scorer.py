"""Scores a replica's samples, each exactly once.

Async functions and workers get a group as soon as it has finished. They belong to the replica's first rank, which is
the only one that always hears of that. Functions on the main thread run after generation, spread over all its ranks.
"""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mpt import heartbeat
from mpt.data.sample import TURN_REWARDS
from mpt.errors import UsageError
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from mpt.rewards.background import BackgroundCalls
from mpt.rewards.call import CallResult, RewardCall
from mpt.rewards.function import Place, RewardFunction
from mpt.rewards.functions import Completion, RewardFunctions, unused_name
from mpt.rewards.main_thread import run_on_main_thread
from mpt.rewards.pending import Pending
from mpt.rewards.scores import ModelScores, Part, Scores, combine


class _StartedCall(NamedTuple):
    call: RewardCall
    place: Place
    pending: Pending


@dataclass
class StartedGroup:
    completions: list[Completion]
    step: int
    """What its functions see as `trainer_state.global_step`."""
    calls: list[_StartedCall] = field(default_factory=list)

    def cancel(self) -> None:
        for started in self.calls:
            started.pending.cancel()


class Scorer:
    def __init__(
        self,
        functions: RewardFunctions,
        background: BackgroundCalls,
        layout: Layout,
        max_steps: int,
        counts_episode_rewards: bool = True,
    ) -> None:
        self.functions = functions
        self._background = background
        self._replica = layout.replica
        self._max_steps = max_steps
        self._counts_episode_rewards = counts_episode_rewards
        self._on_main_thread = [each for each in functions.all if background.place(each) is Place.MAIN_THREAD]
        self._in_background = [each for each in functions.all if each not in self._on_main_thread]
        self._model_term = unused_name("model", functions.names)

    @property
    def names(self) -> list[str]:
        """The terms, but for those that episodes give."""
        return self.functions.names + ([self._model_term] if self.functions.config.model else [])

    @property
    def starts_early(self) -> bool:
        """Whether `start` sets anything going on this rank."""
        return self._replica.is_first and bool(self._in_background)

    def is_for_model(self, completion: Completion) -> bool:
        """Whether the reward model is to read it."""
        sources = self.functions.config.model_sources
        return not completion.has_failed and (sources is None or completion.prompt.source in sources)

    def wait_for_workers(self) -> None:
        """Raises on every rank of the replica if a worker cannot load the functions."""
        problem = self._replica.broadcast_object(self._background.wait_for_workers())
        if problem:
            raise UsageError(problem)

    def start(self, completions: list[Completion], step: int) -> StartedGroup:
        """Takes one group. It does not wait, and makes no collective."""
        group = StartedGroup(completions, step)
        usable = [each for each in completions if not each.has_failed]
        if self.starts_early and usable:
            for function in self._in_background:
                if not _scores(function, usable[0]):
                    continue
                place = self._background.place(function)
                for call in self.functions.calls(function, place, usable, self._state(step)):
                    group.calls.append(_StartedCall(call, place, self._background.submit(function, call)))
        return group

    def finish(self, groups: Sequence[StartedGroup], model: ModelScores | None = None) -> Scores:
        """Every rank of the replica calls this with the same groups, and gets the same result.

        `model` has the reward model's scores of the completions that pass `is_for_model`.
        """
        completions = [each for group in groups for each in group.completions]
        places = _places_of_usable(groups)
        usable = [place for own in places for place in own]
        self.functions.check_episodes([completions[place] for place in usable])

        waits: dict[Place, float] = defaultdict(float)
        start = time.perf_counter()
        parts = self._run_own_share(groups, places, completions)
        if self._on_main_thread:
            parts = self._gathered(parts)
            waits[Place.MAIN_THREAD] = time.perf_counter() - start
        if self._in_background:
            parts += self._gathered(_wait_for_background(groups, places, waits))
        read = [place for place in usable if self.is_for_model(completions[place])]
        if model and read:
            cut_shares = [model.cut / len(read)] * len(read)
            parts.append(Part(self._model_term, read, CallResult([*model.scores], {"model_cut_share": cut_shares})))

        scores = combine(self._weights(completions), parts, list(map(self._episode_rewards, completions)))
        scores.waits = dict(waits)
        return scores

    def _weights(self, completions: Sequence[Completion]) -> dict[str, list[float]]:
        """Each term's weight for each sample."""
        sources = [each.prompt.source for each in completions]
        weights = {each.name: [each.weight_in(source) or 0.0 for source in sources] for each in self.functions.all}
        if self.functions.config.model:
            weights[self._model_term] = [self.functions.config.model_weight] * len(sources)
        return weights

    def _episode_rewards(self, completion: Completion) -> Mapping[str, float | None]:
        if completion.has_failed or not self._counts_episode_rewards:
            return {}
        has_terms = self.functions.has_terms_for(completion.prompt.source)
        episodes_can_reward = self.functions.episodes_add_columns or self.functions.has_environments
        is_unrewarded = episodes_can_reward and not (completion.episode_rewards or has_terms)
        if completion.finish_reason == "length" and is_unrewarded:
            # The budget ended it before it could give its reward. Excluding it would spare the longest episodes.
            return {TURN_REWARDS: 0.0}
        return completion.episode_rewards

    def _run_own_share(
        self, groups: Sequence[StartedGroup], places: list[list[int]], completions: list[Completion]
    ) -> list[Part]:
        """A function on the main thread gets all of this rank's groups of one step at once, so that it can batch."""
        places_by_step: dict[int, list[int]] = defaultdict(list)
        for index in self._own_groups(len(groups)):
            if places[index]:
                places_by_step[groups[index].step] += places[index]
        parts = []
        for step, own in sorted(places_by_step.items()):
            for function in self._on_main_thread:
                scored = [place for place in own if _scores(function, completions[place])]
                if batch := [completions[place] for place in scored]:
                    parts += [_part(call, scored, result) for call, result in self._run_here(function, batch, step)]
        return parts

    def _run_here(
        self, function: RewardFunction, completions: list[Completion], step: int
    ) -> list[tuple[RewardCall, CallResult]]:
        calls = self.functions.calls(function, Place.MAIN_THREAD, completions, self._state(step))
        results = run_on_main_thread(function.target, calls, self.functions.config, self._background.loop)
        return list(zip(calls, results, strict=True))

    def _own_groups(self, count: int) -> range:
        if self.functions.has_environments:
            return range(count if self._replica.is_first else 0)
        return self._replica.share(count)

    def _gathered(self, parts: list[Part]) -> list[Part]:
        return [part for share in self._replica.gather_objects(parts) for part in share]

    def _state(self, step: int) -> dict[str, int]:
        return {"global_step": step, "max_steps": self._max_steps}


def own_workers(per_node: int, layout: Layout) -> int:
    """This rank's share of its node's workers. Every rank calls this.

    They go to the node's ranks that are the first of a replica. Each of those needs at least one.
    """
    if not per_node:
        return 0
    node = os.environ.get("GROUP_RANK") or socket.gethostname()
    ranks = layout.world.gather_objects((node, layout.replica.is_first))
    if not layout.replica.is_first:
        return 0
    sharers = [rank for rank, entry in enumerate(ranks) if entry == (node, True)]
    return max(1, len(Axis(len(sharers), sharers.index(layout.world.rank)).share(per_node)))


def _scores(function: RewardFunction, completion: Completion) -> bool:
    return function.weight_in(completion.prompt.source) is not None


def _places_of_usable(groups: Sequence[StartedGroup]) -> list[list[int]]:
    """For each group, the places in the batch of the completions that did not fail."""
    places, start = [], 0
    for group in groups:
        places.append([place for place, each in enumerate(group.completions, start) if not each.has_failed])
        start += len(group.completions)
    return places


def _wait_for_background(
    groups: Sequence[StartedGroup], places: list[list[int]], waits: dict[Place, float]
) -> list[Part]:
    """Waits in the order of the groups, so that timing does not decide which of several errors is raised."""
    parts = []
    for group, own in zip(groups, places, strict=True):
        for call, place, pending in group.calls:
            start = time.perf_counter()
            parts.append(_part(call, own, pending.result()))
            waits[place] += time.perf_counter() - start
            heartbeat.beat()
    return parts


def _part(call: RewardCall, places: list[int], result: CallResult) -> Part:
    return Part(call.name, places[call.samples.start : call.samples.stop], result)
