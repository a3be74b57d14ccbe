"""One sample in the making, as a user's function sees it."""

import copy
import functools
import itertools
import math
import numbers
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.chat.conversation import Conversation
from mpt.data.chat.messages import Message, normalized_chat, opens_turn
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.chat.responses import ResponseParser
from mpt.data.long_text import clipped, token_count
from mpt.data.prompts import Prompt
from mpt.data.sample import TURN_REWARDS, EpisodeRecord
from mpt.data.tokenizer import Chat
from mpt.errors import UsageError, require
from mpt.rewards.private_copies import lazy_dict
from mpt.rollout.answer import Answer, BudgetSpent, PromptTooLong
from mpt.rollout.chat_recorder import ChatRecorder, Request
from mpt.rollout.completion_text import as_appended, written_text
from mpt.rollout.notices import Notices
from mpt.rollout.turn import Piece, Progress

if TYPE_CHECKING:
    from mpt.rollout.endpoint import EpisodeEndpoint

TOOL_TEMPLATE_ADVICE = "Set data.chat_template to a template with tool calls, such as Qwen2.5's for a ChatML model."
SampleTurn = Callable[[np.ndarray, SamplingConfig, str | None, int], Awaitable[Piece]]
"""Samples one turn after the given ids. Turns with different names get independent random numbers.

The last argument is the turn's `unrouted`.
"""
_HAS_ENDED = "This episode has ended."
_ONE_FORM = "An episode works either with text (generate, append) or with whole chats (chat, base_url), not with both."


class SharedByEpisodes:
    """What all episodes of a run use. The parser and the endpoint are made when an episode first needs them."""

    def __init__(
        self, renderer: ChatRenderer | None, max_positions: int, say: Callable[[str], None] | None = None
    ) -> None:
        self.max_positions = max_positions
        self._renderer = renderer
        self.notices = Notices(say)
        self._endpoint: EpisodeEndpoint | None = None
        self._lock = threading.Lock()

    @property
    def renderer(self) -> ChatRenderer:
        if self._renderer is None:
            raise UsageError("An episode needs a tokenizer.")
        return self._renderer

    @functools.cached_property
    def parser(self) -> ResponseParser:
        return ResponseParser(self.renderer)

    @property
    def endpoint(self) -> "EpisodeEndpoint":
        from mpt.rollout.endpoint import EpisodeEndpoint

        with self._lock:
            if self._endpoint is None:
                self._endpoint = EpisodeEndpoint(self.renderer, on_ignored=self._note_ignored)
            return self._endpoint

    def close(self) -> None:
        with self._lock:
            endpoint, self._endpoint = self._endpoint, None
        if endpoint:
            endpoint.close()

    def _note_ignored(self, field: str) -> None:
        self.notices.say_once(f"The agent's {field} is ignored: training samples with the keys under rollout and eval.")


class Episode:
    """Every token after the first prompt counts toward `max_new_tokens`, appended ones too. Any thread may call it."""

    def __init__(
        self,
        prompt: Prompt,
        sampling: SamplingConfig,
        shared: SharedByEpisodes,
        sample_turn: SampleTurn,
        progress: Progress,
    ) -> None:
        self.results: dict[str, Any] = {}
        """Columns for the reward functions. They are kept when the budget ends the episode."""
        self.progress = progress
        self.record = progress.episode = EpisodeRecord()
        self.was_cut = False
        """Whether the budget or the model's context ended the last thing that was added."""
        self.is_out_of_budget = False
        """Whether either of them has ended anything so far."""
        self.notices = shared.notices
        self._prompt = prompt
        self._sampling = sampling
        self._shared = shared
        self._sample_turn = sample_turn
        self._recorder: ChatRecorder | None = None
        self._call_numbers = itertools.count()
        self._end_of_last_turn: int | None = None
        self._api_key: str | None = None
        self._is_generating = False
        self._has_ended = False
        self._lock = threading.Lock()

    @functools.cached_property
    def prompt(self) -> str | Chat:
        """The episode's own copy, as is `columns`: the row is shared by its group and by later epochs."""
        return copy.deepcopy(self._prompt.content)

    @functools.cached_property
    def columns(self) -> dict[str, Any]:
        return lazy_dict(self._prompt.columns)

    @property
    def tokens_left(self) -> int:
        # Parallel requests can overshoot the budget together.
        return max(0, self._sampling.max_new_tokens - len(self.progress.tokens))

    @property
    def base_url(self) -> str:
        """Of an OpenAI-compatible endpoint on loopback. Requests with `api_key` are this episode's."""
        return self._shared.endpoint.base_url

    @property
    def api_key(self) -> str:
        with self._lock:
            self._require_running()
            if self._api_key is None:
                self._api_key = self._shared.endpoint.open(self)
            return self._api_key

    def reward(self, value: float) -> None:
        """Adds to the reward of the latest turn."""
        is_number = isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
        require(is_number, f"episode.reward takes a finite number, not {value!r:.60}.")
        with self._lock:
            self._require_running()
            self.record.rewards[TURN_REWARDS] = (self.record.rewards.get(TURN_REWARDS) or 0.0) + float(value)
            if self._end_of_last_turn is not None:
                self.progress.turn_rewards.append((self._end_of_last_turn, float(value)))

    async def chat(
        self,
        messages: Chat,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        stop: Sequence[str] | None = None,
        max_new_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Answer:
        """Answers a whole chat. If it rewrites what earlier requests held, the episode's tree gets a branch."""
        renderer = self._shared.renderer
        chat = normalized_chat(messages, "messages")
        conversation = renderer.read(chat, self._template_row(tools, chat_template_kwargs), "messages")
        with self._lock:
            self._require_running()
            require(self._recorder or not (self.progress.tokens or self._is_generating), _ONE_FORM)
            recorder = self._recorder = self._recorder or ChatRecorder(renderer, self.progress)
            request = recorder.prepare(chat, conversation, self._shared.max_positions)
            room = self._room_for_answer(request)
        if tools:
            self._check_tools(conversation)
        sampling = self._turn_sampling(stop, min(max_new_tokens or room, room))
        if not sampling.ignore_eos:
            # A base model's EOS is often not the token that ends a turn.
            sampling = replace(sampling, stop_ids=[*sampling.stop_ids, *renderer.end_ids()])
        piece = await self._sample_turn(request.context, sampling, request.name, request.unrouted)

        parsed = self._shared.parser.parse(conversation, request.context, piece.tokens, sampling.stop)
        with self._lock:
            message = self._with_call_ids(parsed.message)
            self._require_running()
            recorder.record(request, piece, message)
            self._note_turn(piece, room)
        reason = "stop" if piece.has_stopped else "length"
        return Answer(
            copy.deepcopy(message), piece.tokens, piece.logprobs, len(request.context), reason, parsed.problem
        )

    async def generate(self, stop: Sequence[str] | None = None, max_new_tokens: int | None = None) -> str:
        """Samples until EOS, a stop string or the limit, and returns the new text, stop string included."""
        require(self._recorder is None, _ONE_FORM)
        require(not self._is_generating, "An episode can await only one generate() at a time.")
        room = self.tokens_left
        if not room:
            raise self._budget_spent()
        sampling = self._turn_sampling(stop, min(max_new_tokens or room, room))
        context = np.concatenate((self._prompt.ids, np.array(self.progress.tokens, np.int32)))
        routed = len(self._prompt.ids) + len(self.progress.routes) if self.progress.routes else 0
        is_new_message = self._is_at_start_of_message()
        self._is_generating = True
        try:
            piece = await self._sample_turn(context, sampling, None, len(context) - routed)
        finally:
            self._is_generating = False
        with self._lock:
            self._require_running()
            self.progress.extend(piece, sampled=True)
            self._note_turn(piece, room)
        return written_text(self._shared.renderer.tokenizer, piece.tokens, is_new_message)

    def append(self, text: str) -> None:
        """Adds text that the model reads but is not trained on. What it sampled keeps its ids."""
        require(self._recorder is None, _ONE_FORM)
        renderer = self._shared.renderer
        ids = renderer.encode_after(self._last_added_token(), clipped(text, self.tokens_left, renderer.encode))
        with self._lock:
            self._require_running()
            self._note_cut(len(ids) > self.tokens_left)
            self.progress.extend(Piece.unsampled(ids[: self.tokens_left]), sampled=False)

    def append_messages(self, messages: Chat) -> None:
        """Closes the assistant's turn, adds `messages` as the chat template writes them, and opens the next turn."""
        progress, prompt = self.progress, self._prompt
        added = normalized_chat(messages, "append_messages")
        history = [{"role": "user", "content": "?"}] if isinstance(prompt.content, str) else prompt.content
        if not opens_turn(history):
            history = history[:-1]
        closed_with = self._last_added_token() if progress.sampled[-1:] == [True] else ""
        conversation = self._shared.renderer.read([*history, *added], prompt.template_row)
        start = len(progress.tokens)
        self.append(conversation.after_turn(len(history), closed_with))
        if len(progress.tokens) > start:
            self.record.appended.append((start, len(progress.tokens), list(map(as_appended, added))))

    def end(self) -> None:
        """From now on the sample stays as it is, whatever tasks or threads the function has left behind."""
        with self._lock:
            self._has_ended = True
            # Both are needed only for more turns. Dropping them frees the tree without the garbage collector.
            self._recorder = None
            self._sample_turn = _refuse_turn
        if self._api_key:
            self._shared.endpoint.close_key(self._api_key)

    def _require_running(self) -> None:
        require(not self._has_ended, _HAS_ENDED)

    def _check_tools(self, conversation: Conversation) -> None:
        try:
            self._shared.parser.check_tools(conversation, TOOL_TEMPLATE_ADVICE)
        except UsageError as error:
            # The agent may swallow the error.
            self.notices.say_once(f"Warning: a request with tools was refused. {error}")
            raise

    def _template_row(self, tools: Any, arguments: Mapping[str, Any] | None) -> dict[str, Any]:
        of_row = self._shared.renderer.template_arguments(self._prompt.template_row)
        return {"tools": list(tools or ()), "chat_template_kwargs": of_row | dict(arguments or {})}

    def _room_for_answer(self, request: Request) -> int:
        length, positions = len(request.context), self._shared.max_positions
        if length >= positions and not self.record.turns:
            size = token_count(length, positions)
            raise PromptTooLong(f"The episode's first request has {size}; the model has {positions} positions.")
        room = min(self.tokens_left - request.new_tokens, positions - length)
        if room <= 0:
            raise self._budget_spent()
        return room

    def _budget_spent(self) -> BudgetSpent:
        self._note_cut(True)
        return BudgetSpent()

    def _note_cut(self, is_cut: bool) -> None:
        self.was_cut = is_cut
        self.is_out_of_budget |= is_cut

    def _turn_sampling(self, stop: Sequence[str] | None, limit: int) -> SamplingConfig:
        return replace(self._sampling, max_new_tokens=limit, stop=self._sampling.stop if stop is None else stop)

    def _note_turn(self, piece: Piece, room: int) -> None:
        """A turn that ends at the agent's own limit, before it has filled `room`, is not cut."""
        self.record.turns += 1
        self._end_of_last_turn = len(self.progress.tokens) - 1
        self._note_cut(not piece.has_stopped and len(piece.tokens) == room)

    def _with_call_ids(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        # Some templates print the ids, so they must not be random. Mistral's want nine characters.
        calls = [{"id": f"call{next(self._call_numbers):05}", **call} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}

    def _is_at_start_of_message(self) -> bool:
        length = len(self.progress.tokens)
        if self.record.appended:
            _, end_of_messages, _ = self.record.appended[-1]
            return end_of_messages == length
        return length == 0 and opens_turn(self._prompt.content)

    def _last_added_token(self) -> str:
        tokens = self.progress.tokens
        return self._shared.renderer.added_token(tokens[-1]) if tokens else ""


async def _refuse_turn(*_: object) -> Piece:
    raise UsageError(_HAS_ENDED)
