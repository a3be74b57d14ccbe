"""Runs groups of episodes to their end. Synchronous, partial, asynchronous and multi-turn rollouts all pass here."""

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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


class GroupRequest(NamedTuple):
    """Asks for `sampling.n_samples_per_prompt` samples of one prompt."""

    id: Hashable
    prompt: Prompt
    sampling: SamplingConfig
    seed: int
    progress: Sequence[Progress] = ()
    """What each sample already has, from `EpisodeRunner.progress`."""


class GroupReply(NamedTuple):
    id: Hashable
    samples: list[Sample]


@dataclass(eq=False)
class _Group:
    id: Hashable
    prompt: Prompt
    completions: list[Progress]
    unfinished: int = 0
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
        self._ended: deque[tuple[_Group, BaseException | None]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._groups

    def run(self, requests: Sequence[GroupRequest], on_group: GroupListener | None = None) -> list[Sample]:
        """Returns the samples of these requests, in their order. Every rank of the replica calls this."""

        def work() -> list[Sample]:
            replies: dict[Hashable, list[Sample]] = {}
            try:
                self.start(requests)
                while not self.is_idle:
                    self.advance()
                    for reply in self.finished_groups():
                        replies[reply.id] = reply.samples
                        if on_group:
                            on_group(reply.samples)
            finally:
                self.cancel()
            return [sample for request in requests for sample in replies[request.id]]

        return self.channel.drive(work)

    def start(self, requests: Sequence[GroupRequest]) -> None:
        for request in requests:
            self._start_group(request)
        if requests and self._player:
            self._player.let_functions_run()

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
            group, error = self._ended.popleft()
            if self._groups.get(group.id) is not group:
                continue
            if error:
                self._forget(group)
                raise error
            group.unfinished -= 1
            if not group.unfinished:
                del self._groups[group.id]
                # These refer back to the group. Without that cycle, its tokens are freed at once.
                group.cancellers.clear()
                number = group.id if isinstance(group.id, int) else derive_seed(repr(group.id))
                yield GroupReply(group.id, [each.sample(group.prompt.ids, number) for each in group.completions])

    def progress(self) -> dict[Hashable, list[dict[str, Any]]]:
        """What the unfinished groups have so far, as JSON."""
        return {group.id: list(map(self.saved_form, group.completions)) for group in self._groups.values()}

    def saved_form(self, completion: Progress) -> dict[str, Any]:
        """Neither a running function nor a live environment can be saved, so such an episode starts again."""
        if self._player and (not completion.finish_reason or (completion.episode and completion.episode.lease)):
            return Progress().as_json()
        return completion.as_json()

    def cancel(self) -> None:
        """Forgets the unfinished groups."""
        for group in list(self._groups.values()):
            self._forget(group)

    def _start_group(self, request: GroupRequest) -> None:
        require(request.id not in self._groups, f"A request with the id {request.id!r} is still running.")
        completions = list(request.progress) or [Progress() for _ in range(request.sampling.n_samples_per_prompt)]
        group = _Group(request.id, request.prompt, completions, unfinished=len(completions))
        self._groups[request.id] = group
        serial = next(self._serials)
        sampling = replace(request.sampling, n_samples_per_prompt=1)
        for index, completion in enumerate(completions):
            self._start_episode(group, Turn((serial, index, 0), request.prompt.ids, sampling, request.seed, completion))

    def _start_episode(self, group: _Group, turn: Turn) -> None:
        if not turn.output.finish_reason and turn.tokens_left <= 0:
            # The run has resumed with a lower max_new_tokens.
            turn.output.finish_reason = "length"
        if turn.output.finish_reason:
            self._ended.append((group, None))
        elif self._player:
            on_end = functools.partial(self._note_end_of_episode, group)
            group.cancellers.append(self._player.start(group.prompt, turn, on_end))
        else:
            future = self.channel.start(turn)
            future.add_done_callback(functools.partial(self._note_end_of_turn, group))
            group.cancellers.append(future.cancel)

    def _note_end_of_turn(self, group: _Group, future: Future[None]) -> None:
        if not future.cancelled():
            self._ended.append((group, future.exception()))

    def _note_end_of_episode(self, group: _Group, error: Exception | None) -> None:
        self._ended.append((group, None if self._keeps_failures else error))

    def _forget(self, group: _Group) -> None:
        del self._groups[group.id]
        for cancel in group.cancellers:
            cancel()
