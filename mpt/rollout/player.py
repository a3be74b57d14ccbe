"""Plays episodes: runs the user's function once per sample, and ends one that raises, exits or hangs."""

import asyncio
import itertools
import json
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mpt import heartbeat
from mpt.config.generation import SamplingConfig
from mpt.data.prompts import Prompt
from mpt.errors import UsageError
from mpt.rollout.answer import BudgetSpent
from mpt.rollout.background import BackgroundLoop
from mpt.rollout.episode import Episode, SharedByEpisodes
from mpt.rollout.turn import Channel, Piece, Turn
from mpt.rollout.user_code import call_without_blocking, stack_of, traceback_of
from mpt.seeds import derive_seed

EpisodeFunction = Callable[[Episode], Any]
"""Plain or async. It returns None, or a dict of columns for the reward functions."""
# Generation waits this long at most for the functions, in case one of them blocks their loop.
PATIENCE_SECONDS = 0.5


@dataclass(eq=False)
class _Play:
    """One call of the function."""

    whole: Turn
    """The single turn that the episode takes the place of. Its `output` receives all the episode's tokens."""
    on_end: Callable[[Exception | None], None]
    on_engine_error: Callable[[Exception], None]
    data_columns: Collection[str]
    episode: Episode = field(init=False)
    coroutine: Coroutine[Any, Any, None] | None = None
    task: Future[None] | None = None
    turn_numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))
    waiting_turns: int = 0
    has_ended: bool = False


class Player:
    """Functions run on the background loop, or in threads if they are plain. Any thread may ask for a turn."""

    def __init__(
        self,
        function: EpisodeFunction,
        shared: SharedByEpisodes,
        channel: Channel,
        background: Callable[[], BackgroundLoop],
        timeout: float,
        max_running: int | None = None,
    ) -> None:
        """Episodes beyond `max_running` wait in line, and their time limit does not run."""
        self._function = function
        self._shared = shared
        self._channel = channel
        channel.has_episodes = True
        self._background = background
        self._timeout = timeout
        self._lock = threading.Lock()
        # When each episode that is not waiting for the engine began its current work, oldest first.
        self._working_since: OrderedDict[_Play, float] = OrderedDict()
        self._waiting_turns = 0
        self._free_places = max_running or math.inf
        self._in_line: deque[_Play] = deque()
        self._ping: Future[None] | None = None
        self._pinged_at = 0.0

    @property
    def waits_for_functions(self) -> bool:
        """Whether the engine has nothing to do, because every episode is at work in its own code."""
        return bool(self._working_since) and not self._waiting_turns

    def start(
        self,
        prompt: Prompt,
        whole: Turn,
        on_end: Callable[[Exception | None], None],
        on_engine_error: Callable[[Exception], None],
    ) -> Callable[[], object]:
        """Returns a function that abandons the episode. The callbacks run on any thread.

        `on_end` gets the error of an episode that fails. An error of the engine is not the episode's doing, and goes
        to `on_engine_error` before the function can catch it.
        """
        play = _Play(whole, on_end, on_engine_error, prompt.columns)
        play.episode = Episode(prompt, whole.sampling, self._shared, partial(self._sample_turn, play), whole.output)
        with self._lock:
            self._in_line.append(play)
            self._fill_places()
        return partial(self._abandon, play)

    def let_functions_run(self) -> None:
        """Waits until each function that can go on has reached an await, so that their turns share a batch."""
        if self._ping is None or self._ping.done():
            self._ping = self._background().ping()
            self._pinged_at = time.monotonic()
            if self._loop_answers(self._ping):
                self._end_overdue_episodes()
                # A slow tool is no hang of the job: `rollout.timeout` bounds it.
                heartbeat.beat()
        elif time.monotonic() - self._pinged_at > self._timeout:
            raise UsageError(
                f"An async function has blocked all episodes for rollout.timeout={self._timeout:g} seconds. "
                f"Make it a plain function, or use asyncio.to_thread. It is here:\n{self._background().stack()}"
            )

    def _fill_places(self) -> None:
        """The caller holds the lock."""
        while self._in_line and self._free_places:
            play = self._in_line.popleft()
            if not play.has_ended:
                self._free_places -= 1
                play.coroutine = self._run(play)
                play.task = self._background().spawn(play.coroutine)

    def _loop_answers(self, ping: Future[None]) -> bool:
        try:
            ping.result(PATIENCE_SECONDS)
        except TimeoutError:
            return False
        return True

    def _end_overdue_episodes(self) -> None:
        deadline = time.monotonic() - self._timeout
        with self._lock:
            overdue = list(itertools.takewhile(lambda play: self._working_since[play] < deadline, self._working_since))
        for play in overdue:
            problem = f"The episode went over rollout.timeout={self._timeout:g} seconds without generating."
            self._end(play, UsageError(f"{problem} It was here:\n{stack_of(play.coroutine)}"))
            self._abandon(play)

    async def _run(self, play: _Play) -> None:
        with self._lock:
            if play.has_ended:
                return
            self._working_since[play] = time.monotonic()
        try:
            await self._call_function(play.episode)
            self._warn_of_mistakes(play)
        except Exception as error:
            self._end(play, error)
        except BaseException as error:
            # Raised as it is, a tool's sys.exit(0) would look like the end of a finished run.
            failure = UsageError(f"The episode ended with a {type(error).__name__}.")
            failure.__cause__ = error
            self._end(play, failure)
        else:
            self._end(play, None)

    async def _call_function(self, episode: Episode) -> None:
        returned = None
        try:
            returned = await call_without_blocking(partial(self._function, episode))
        except (Exception, BudgetSpent, BaseExceptionGroup) as error:
            # An agent may raise anything when its answer is cut or refused. Excluding it would spare long episodes.
            if not episode.is_out_of_budget:
                raise
            if isinstance(error, Exception):
                raised = f"An episode raised {type(error).__name__} after rollout.max_new_tokens had ended it."
                episode.notices.say_once(f"{raised} Such episodes count as cut, and are trained on.")
        episode.results = _checked_columns(episode.results, returned)

    def _warn_of_mistakes(self, play: _Play) -> None:
        episode = play.episode
        if not (episode.record.turns or episode.is_out_of_budget):
            episode.notices.say_once(
                "Warning: an episode ended without a turn, so nothing of it is trained. "
                "An agent must send its requests to its own episode.base_url, with its own episode.api_key."
            )
        for name in episode.results:
            if name in play.data_columns:
                episode.notices.say_once(
                    f"Warning: reward functions get an episode's result {name!r:.60} instead of the data's column "
                    "of that name. If they need the column, rename the result."
                )

    async def _sample_turn(
        self, play: _Play, context: np.ndarray, sampling: SamplingConfig, name: str | None, unrouted: int
    ) -> Piece:
        group, index, _ = play.whole.key
        # Noise depends on the position, so two branches with one seed would draw the same numbers.
        seed = play.whole.seed if name is None else derive_seed(play.whole.seed, name)
        turn = Turn((group, index, next(play.turn_numbers)), context, sampling, seed, unrouted=unrouted)
        self._count_waiting(play, +1)
        try:
            await asyncio.wrap_future(self._channel.start(turn))
        except Exception as error:
            play.on_engine_error(error)
            raise
        finally:
            self._count_waiting(play, -1)
        return turn.output.as_piece()

    def _count_waiting(self, play: _Play, change: int) -> None:
        with self._lock:
            play.waiting_turns += change
            self._waiting_turns += change
            self._working_since.pop(play, None)
            if not (play.waiting_turns or play.has_ended):
                self._working_since[play] = time.monotonic()

    def _end(self, play: _Play, error: Exception | None) -> None:
        if not self._close(play):
            return
        episode, output = play.episode, play.whole.output
        if error:
            output.fail(traceback_of(error))
        else:
            output.columns = episode.results
            output.finish_reason = "length" if episode.was_cut else "stop"
        play.on_end(error)

    def _close(self, play: _Play) -> bool:
        """Returns whether this call, and not an earlier one, has ended the episode."""
        with self._lock:
            had_ended, play.has_ended = play.has_ended, True
            self._working_since.pop(play, None)
            if play.task and not had_ended:
                self._free_places += 1
                self._fill_places()
        play.episode.end()
        return not had_ended

    def _abandon(self, play: _Play) -> None:
        self._close(play)
        if play.task:
            play.task.cancel()


def _checked_columns(results: Any, returned: Any) -> dict[str, Any]:
    try:
        return json.loads(json.dumps({**results, **({} if returned is None else returned)}))
    except (TypeError, ValueError) as error:
        raise UsageError(f"rollout.function must return None or a dict that JSON can hold: {error}") from None
