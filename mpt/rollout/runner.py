"""Runs groups of episodes to their end. Synchronous, partial, asynchronous and multi-turn rollouts all pass here."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from mpt.config.generation import SamplingConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.data.sample import Sample
from mpt.errors import UsageError, require
from mpt.rollout.background import BackgroundLoop
from mpt.rollout.multi_turn import EpisodeFunction, MultiTurn
from mpt.rollout.turn import Channel, Progress, Turn
from mpt.seeds import derive_seed

T = TypeVar("T")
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
    futures: list[Future[None]] = field(default_factory=list)


class EpisodeRunner:
    """Without a function, an episode is a single turn, which goes straight to the channel.

    Episodes report their own end, so the work of `advance` does not grow with the number that are waiting.
    """

    def __init__(
        self,
        channel: Channel,
        background: Callable[[], BackgroundLoop],
        function: EpisodeFunction | None = None,
        renderer: ChatRenderer | None = None,
        timeout: float = 600,
    ) -> None:
        """`background` gives the engine's loop. Synchronous single turns never ask for it."""
        self.channel = channel
        self._background = background
        self._multi_turn = MultiTurn(function, channel, renderer) if function else None
        self._timeout = timeout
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
        if requests:
            self._let_functions_run()

    def advance(self) -> None:
        """Lets the engine work, and then the functions whose turns have ended."""
        self.channel.advance()
        self._let_functions_run()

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
                # The futures refer back to the group. Without that cycle, its tokens are freed at once.
                group.futures.clear()
                number = group.id if isinstance(group.id, int) else derive_seed(repr(group.id))
                yield GroupReply(group.id, [each.sample(group.prompt.ids, number) for each in group.completions])

    def progress(self) -> dict[Hashable, list[Progress]]:
        """What the unfinished groups have so far."""

        def saved(completion: Progress) -> Progress:
            # A function cannot be saved half way, so its episode starts again.
            return Progress() if self._multi_turn and not completion.finish_reason else completion.snapshot()

        def snapshot() -> dict[Hashable, list[Progress]]:
            return {group.id: list(map(saved, group.completions)) for group in self._groups.values()}

        return self._call_on_loop(snapshot)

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
        elif self._multi_turn:
            group.futures.append(self._background().spawn(self._run_function(self._multi_turn, group, turn)))
        else:
            future = self.channel.start(turn)
            future.add_done_callback(functools.partial(self._note_end, group))
            group.futures.append(future)

    def _note_end(self, group: _Group, future: Future[None]) -> None:
        if not future.cancelled():
            self._ended.append((group, future.exception()))

    async def _run_function(self, multi_turn: MultiTurn, group: _Group, turn: Turn) -> None:
        failure: Exception | None = None
        try:
            await multi_turn.run(group.prompt, turn)
        except Exception as error:
            failure = error
        except BaseException as error:
            # Raised as it is, a tool's sys.exit(0) would look like the end of a finished run.
            failure = UsageError(f"rollout.function ended with a {type(error).__name__}.")
            failure.__cause__ = error
        self._ended.append((group, failure))

    def _forget(self, group: _Group) -> None:
        del self._groups[group.id]
        for future in group.futures:
            future.cancel()

    def _let_functions_run(self) -> None:
        """Waits until each function that can go on has reached an await, so that their turns share a batch."""
        if self._multi_turn and self._call_on_loop(self._multi_turn.longest_work) > self._timeout:
            raise self._overdue()

    def _call_on_loop(self, function: Callable[[], T]) -> T:
        try:
            return self._background().call(function, self._timeout)
        except TimeoutError:
            raise self._overdue() from None

    def _overdue(self) -> UsageError:
        return UsageError(f"rollout.function went over rollout.timeout={self._timeout:g} seconds without generating.")
