"""Runs the user's episode function, once per sample, on the background loop."""

import asyncio
import inspect
import itertools
import json
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import Prompt
from mpt.errors import UsageError, require
from mpt.rollout.episode import BudgetSpent, Episode
from mpt.rollout.turn import Channel, Piece, Turn

EpisodeFunction = Callable[[Episode], Awaitable[dict[str, Any] | None]]


class MultiTurn:
    """All methods run on the background loop."""

    def __init__(self, function: EpisodeFunction, channel: Channel, renderer: ChatRenderer | None) -> None:
        require(inspect.iscoroutinefunction(function), "rollout.function must be an async function.")
        self._function = function
        self._channel = channel
        self._renderer = renderer
        # When each episode that is not waiting for the engine began its current work, oldest first.
        self._working_since: OrderedDict[Episode, float] = OrderedDict()

    def longest_work(self) -> float:
        """The most seconds that any episode has now gone without generating."""
        now = time.monotonic()
        return now - next(iter(self._working_since.values()), now)

    async def run(self, prompt: Prompt, whole: Turn) -> None:
        """Fills `whole.output` with the function's turns, in the place of the single turn that `whole` describes."""
        group, index, _ = whole.key
        turn_numbers = itertools.count(1)
        has_ended = False

        async def sample_turn(context: np.ndarray, sampling: SamplingConfig) -> Piece:
            turn = Turn((group, index, next(turn_numbers)), context, sampling, whole.seed)
            self._working_since.pop(episode, None)
            try:
                await asyncio.wrap_future(self._channel.start(turn))
            finally:
                if not has_ended:
                    self._working_since[episode] = time.monotonic()
            if has_ended:
                # The function has left this call behind, and its sample must not change any more.
                raise asyncio.CancelledError
            output = turn.output
            return Piece(output.tokens, output.logprobs, output.versions, output.finish_reason == "stop")

        episode = Episode(prompt, whole.sampling, self._renderer, sample_turn, whole.output)
        self._working_since[episode] = time.monotonic()
        try:
            whole.output.columns = _checked_columns(await self._function(episode))
        except* BudgetSpent:
            # A TaskGroup wraps it in an exception group.
            pass
        finally:
            has_ended = True
            self._working_since.pop(episode, None)
        whole.output.finish_reason = "length" if episode.was_cut else "stop"


def _checked_columns(result: Any) -> dict[str, Any]:
    try:
        return json.loads(json.dumps({} if result is None else {**result}))
    except TypeError as error:
        raise UsageError(f"rollout.function must return None or a dict that JSON can hold: {error}") from None
