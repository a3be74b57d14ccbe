"""One sample in the making, as a multi-turn function sees it."""

import copy
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.chat.messages import Message, normalized_chat, opens_turn
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.long_text import clipped
from mpt.data.prompts import Prompt
from mpt.data.tokenizer import Chat
from mpt.errors import UsageError, require
from mpt.rewards.private_copies import lazy_dict
from mpt.rollout.completion_text import written_text
from mpt.rollout.turn import Piece, Progress


class BudgetSpent(BaseException):
    """Ends an episode that asks for more than `max_new_tokens`. It passes through `except Exception`."""


@dataclass(eq=False)
class Episode:
    """All tokens after the prompt count toward `max_new_tokens`, appended ones too."""

    _prompt: Prompt
    _sampling: SamplingConfig
    _renderer: ChatRenderer | None
    _sample_turn: Callable[[np.ndarray, SamplingConfig], Awaitable[Piece]]
    """Samples one turn after the given ids."""
    progress: Progress
    was_cut: bool = False
    """Whether the budget, and not the model, ended the last thing that was added."""
    _is_generating: bool = False

    @functools.cached_property
    def prompt(self) -> str | Chat:
        """The episode's own copy, as is `columns`: the row is shared by its group and by later epochs."""
        return copy.deepcopy(self._prompt.content)

    @functools.cached_property
    def columns(self) -> dict[str, Any]:
        return lazy_dict(self._prompt.columns)

    @property
    def tokens_left(self) -> int:
        return self._sampling.max_new_tokens - len(self.progress.tokens)

    async def generate(self, stop: Sequence[str] | None = None, max_new_tokens: int | None = None) -> str:
        """Samples until EOS, a stop string or the limit, and returns the new text, stop string included."""
        require(not self._is_generating, "An episode can await only one generate() at a time.")
        self.was_cut = True
        if not self.tokens_left:
            raise BudgetSpent
        limit = min(max_new_tokens or self.tokens_left, self.tokens_left)
        sampling = replace(self._sampling, max_new_tokens=limit, stop=self._sampling.stop if stop is None else stop)
        context = np.concatenate((self._prompt.ids, np.array(self.progress.tokens, np.int32)))
        is_new_message = self._is_at_start_of_message()
        self._is_generating = True
        try:
            piece = await self._sample_turn(context, sampling)
        finally:
            self._is_generating = False
        self.progress.extend(piece, sampled=True)
        self.was_cut = not piece.has_stopped
        return written_text(self._chats().tokenizer, piece.tokens, is_new_message)

    def append(self, text: str) -> None:
        """Adds text that the model reads but is not trained on. What it sampled keeps its ids."""
        renderer = self._chats()
        text = clipped(text, self.tokens_left, renderer.encode)
        if last_token := self._last_added_token():
            # Some such tokens swallow the whitespace after them.
            lead, joined = renderer.encode([last_token, last_token + text])
            ids = joined[len(lead) :]
        else:
            (ids,) = renderer.encode([text], continues=True)
        self.was_cut = len(ids) > self.tokens_left
        ids = ids[: self.tokens_left]
        self.progress.extend(Piece(ids, [0.0] * len(ids), [-1] * len(ids), False), sampled=False)

    def append_messages(self, messages: Chat) -> None:
        """Closes the assistant's turn, adds `messages` as the chat template writes them, and opens the next turn."""
        renderer, progress, prompt = self._chats(), self.progress, self._prompt
        added = normalized_chat(messages, "append_messages")
        history = [{"role": "user", "content": "?"}] if isinstance(prompt.content, str) else prompt.content
        if not opens_turn(history):
            history = history[:-1]
        closed_with = self._last_added_token() if progress.sampled[-1:] == [True] else ""
        conversation = renderer.read([*history, *added], prompt.template_row)
        start = len(progress.tokens)
        self.append(conversation.after_turn(len(history), closed_with))
        if len(progress.tokens) > start:
            progress.appended.append((start, len(progress.tokens), list(map(_as_appended, added))))

    def _is_at_start_of_message(self) -> bool:
        length = len(self.progress.tokens)
        if self.progress.appended:
            _, end_of_messages, _ = self.progress.appended[-1]
            return end_of_messages == length
        return length == 0 and opens_turn(self._prompt.content)

    def _last_added_token(self) -> str:
        """The completion's last token if it is one of the tokenizer's added ones, such as an end token."""
        tokenizer = self._chats().tokenizer
        text = tokenizer.ids_to_text(self.progress.tokens[-1:])
        return text if text in tokenizer.added_tokens else ""

    def _chats(self) -> ChatRenderer:
        if self._renderer is None:
            raise UsageError("An episode needs a tokenizer.")
        return self._renderer


def _as_appended(message: Message) -> Message:
    """As rewards and checkpoints get it: plain JSON, and never in the assistant's name, which is the policy's alone."""
    role = "tool" if message["role"] == "assistant" else message["role"]
    return json.loads(json.dumps(message | {"role": role}, default=str))
