"""Runs groups of episodes to their end. Synchronous, partial, asynchronous and multi-turn rollouts all pass here."""

import functools
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.prompts import Prompt
from mpt.data.sample import Sample
from mpt.errors import require
from mpt.rollout.player import Player
from mpt.rollout.turn import Channel, Progress, Turn
from mpt.seeds import derive_seed

GroupListener = Callable[[list[Sample]], None]
"""Gets a group's samples as soon as it has finished, between two steps of the engine.

The first rank of a replica always calls it. The others call it too if they work out the same turns by themselves.
"""


SavedSamples = list[dict[str, Any]]
"""A group's samples so far, from `Progress.as_json`."""
SavedGroups = Iterator[tuple[Any, SavedSamples]]
"""Each with its id."""


class Journal(ABC):
    """Keeps what `EpisodeRunner.run` has sampled, in case it is interrupted."""

    restored: Mapping[int, SavedSamples]
    """What an earlier attempt has left, by group. It is the same on all ranks of the replica."""

    @abstractmethod
    def is_due(self, is_finished: bool) -> bool:
        """Whether to `write` now. The runner asks between two steps of the engine."""

    @abstractmethod
    def write(self, finished: SavedGroups, unfinished: SavedGroups) -> None:
        """Gets the groups that have finished since the last call, and all others that have tokens."""


class GroupRequest(NamedTuple):
    """Asks for `sampling.n_samples_per_prompt` samples of one prompt."""

    id: Hashable
    prompt: Prompt
    sampling: SamplingConfig
    seed: int
    progress: Sequence[Progress] = ()
    """What each sample already has, from `EpisodeRunner.progress`."""
    expected_tokens: int = 0
    """A guess at the length of a sample, or 0 if there is none."""
    earlier_answers: Sequence[np.ndarray] = ()


class GroupReply(NamedTuple):
    id: Hashable
    samples: list[Sample]


@dataclass(eq=False)
class _Group:
    id: Hashable
    prompt: Prompt
    completions: list[Progress]
    unfinished: set[int]
    """The episodes whose end the runner has not yet seen, by their places in `completions`."""
    turns: list[Turn] = field(default_factory=list)
    cancellers: list[Callable[[], object]] = field(default_factory=list)
    """For each episode, a function that abandons it."""


class EpisodeRunner:
    """Without a player, an episode is a single turn, which goes straight to the channel.

    Episodes report their own end, so the work of `advance` does not grow with the number that are waiting.
    """

    def __init__(self, channel: Channel, player: Player | None = None, keeps_failures: bool = False) -> None:
        """With `keeps_failures`, an episode that fails gives a sample that says so, and raises nothing."""
        self.channel = channel
        self.tool_seconds = 0.0
        """How long the engine has been idle because all episodes were in their own code."""
        self._player = player
        self._keeps_failures = keeps_failures
        self._groups: dict[Hashable, _Group] = {}
        self._serials = itertools.count()
        # Any thread adds an entry when an episode ends, with the error if it failed.
        self._ended: deque[tuple[_Group, int, BaseException | None]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._groups

    def run(
        self, requests: Sequence[GroupRequest], on_group: GroupListener | None = None, journal: Journal | None = None
    ) -> list[Sample]:
        """Returns the samples of these requests, in their order. Every rank of the replica calls this."""

        def work() -> list[Sample]:
            replies: dict[Hashable, list[Sample]] = {}
            unsaved: list[GroupReply] = []
            try:
                self.start(sorted(requests, key=_cautious_length, reverse=True))
                while not self.is_idle:
                    self.advance()
                    for reply in self.finished_groups():
                        replies[reply.id] = reply.samples
                        unsaved.append(reply)
                        if on_group:
                            on_group(reply.samples)
                    if journal and journal.is_due(self.is_idle):
                        journal.write(self._saved_replies(unsaved), self._saved_groups())
                        unsaved = []
            finally:
                self.cancel()
            return [sample for request in requests for sample in replies[request.id]]

        return self.channel.drive(work)

    def start(self, requests: Sequence[GroupRequest]) -> None:
        for request in requests:
            self._start_group(request)
        if requests and self._player:
            self._player.let_functions_run()

    def set_earlier_answers(self, by_group: Mapping[Any, Sequence[np.ndarray]]) -> None:
        """Replaces those of all unfinished groups. A turn gets them when it next enters the engine."""
        for group in self._groups.values():
            for turn in group.turns:
                turn.earlier_answers = by_group.get(group.id, ())

    def advance(self) -> None:
        """Lets the engine work, and then the functions whose turns have ended."""
        if self._player is None:
            self.channel.advance()
            return
        start = time.perf_counter()
        was_idle = self._player.waits_for_functions
        self.channel.advance()
        self._player.let_functions_run()
        if was_idle:
            self.tool_seconds += time.perf_counter() - start

    def finished_groups(self) -> Iterator[GroupReply]:
        """Yields each group once, when its last episode has ended. Raises the error of an episode that failed."""
        while self._ended:
            group, index, error = self._ended.popleft()
            if self._groups.get(group.id) is not group:
                continue
            if error:
                self._forget(group)
                raise error
            group.unfinished.remove(index)
            if not group.unfinished:
                del self._groups[group.id]
                # These refer back to the group. Without that cycle, its tokens are freed at once.
                group.cancellers.clear()
                number = group.id if isinstance(group.id, int) else derive_seed(repr(group.id))
                yield GroupReply(group.id, [each.sample(group.prompt.ids, number) for each in group.completions])

    def progress(self) -> dict[Hashable, list[dict[str, Any]]]:
        """What the unfinished groups have so far, as JSON."""
        return {group.id: self._saved_group(group) for group in self._groups.values()}

    def saved_form(self, completion: Progress) -> dict[str, Any]:
        """Of a finished episode. It starts again if it failed, or if a reward still needs its live environment."""
        record = completion.episode
        if record and (record.failure or record.lease):
            return Progress().as_json()
        return completion.as_json()

    def cancel(self) -> None:
        """Forgets the unfinished groups."""
        # The newest go first, so that no episode that waits in line starts in a place that this frees.
        for group in reversed(list(self._groups.values())):
            self._forget(group)

    def _saved_replies(self, replies: Sequence[GroupReply]) -> SavedGroups:
        for reply in replies:
            yield reply.id, [self.saved_form(Progress.of(sample)) for sample in reply.samples]

    def _saved_groups(self) -> SavedGroups:
        for group in self._groups.values():
            if any(len(completion.tokens) for completion in group.completions):
                yield group.id, self._saved_group(group)

    def _saved_group(self, group: _Group) -> list[dict[str, Any]]:
        """A running function cannot be saved, so its episode starts again.

        So does one that ended while the trainer was busy. A stop signal may have killed the processes of its tools.
        """
        return [
            Progress().as_json() if self._player and index in group.unfinished else self.saved_form(completion)
            for index, completion in enumerate(group.completions)
        ]

    def _start_group(self, request: GroupRequest) -> None:
        require(request.id not in self._groups, f"A request with the id {request.id!r} is still running.")
        completions = list(request.progress) or [Progress() for _ in range(request.sampling.n_samples_per_prompt)]
        group = _Group(request.id, request.prompt, completions, unfinished=set(range(len(completions))))
        self._groups[request.id] = group
        serial = next(self._serials)
        sampling = replace(request.sampling, n_samples_per_prompt=1)
        for index, completion in enumerate(completions):
            turn = Turn((serial, index, 0), request.prompt.ids, sampling, request.seed, completion)
            turn.expected_tokens = request.expected_tokens
            turn.earlier_answers = request.earlier_answers
            group.turns.append(turn)
            self._start_episode(group, turn)

    def _start_episode(self, group: _Group, turn: Turn) -> None:
        if not turn.output.finish_reason and turn.tokens_left <= 0:
            # The run has resumed with a lower max_new_tokens.
            turn.output.finish_reason = "length"
        _, index, _ = turn.key
        note_end = functools.partial(self._note_end, group, index)
        if turn.output.finish_reason:
            note_end(None)
        elif self._player:
            on_end = (lambda _: note_end(None)) if self._keeps_failures else note_end
            group.cancellers.append(self._player.start(group.prompt, turn, on_end, on_engine_error=note_end))
        else:
            future = self.channel.start(turn)
            future.add_done_callback(functools.partial(self._note_end_of_turn, group, index))
            group.cancellers.append(future.cancel)

    def _note_end(self, group: _Group, index: int, error: BaseException | None) -> None:
        self._ended.append((group, index, error))

    def _note_end_of_turn(self, group: _Group, index: int, future: Future[None]) -> None:
        if not future.cancelled():
            self._note_end(group, index, future.exception())

    def _forget(self, group: _Group) -> None:
        del self._groups[group.id]
        for cancel in reversed(group.cancellers):
            cancel()


def _cautious_length(request: GroupRequest) -> float:
    return request.expected_tokens or math.inf
