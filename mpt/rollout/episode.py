"""One sample in the making, as a multi-turn function sees it."""

import copy
import functools
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.chat.messages import Message, normalized_chat, opens_turn
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.long_text import clipped
from mpt.data.prompts import Prompt
from mpt.data.sample import Appended, Sample
from mpt.data.tokenizer import Chat
from mpt.errors import UsageError, require
from mpt.rewards.private_copies import lazy_dict
from mpt.rollout.chunks import Piece
from mpt.rollout.completion_text import written_text


class BudgetSpent(BaseException):
    """Ends an episode that asks for more than `max_new_tokens`. It passes through `except Exception`."""


@dataclass
class Progress:
    """A completion so far, as plain data."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    finish_reason: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    appended: list[Appended] = field(default_factory=list)

    @staticmethod
    def of(sample: Sample) -> "Progress":
        assert sample.versions is not None and sample.sampler_logprobs is not None
        arrays = sample.completion_ids, sample.sampler_logprobs, sample.versions, sample.loss_mask
        tokens, logprobs, versions, sampled = (array.tolist() for array in arrays)
        return Progress(tokens, logprobs, versions, sampled, sample.finish_reason, sample.columns, [*sample.appended])

    def snapshot(self) -> "Progress":
        """A copy that later tokens do not change."""
        return Progress(**{name: copy.copy(value) for name, value in vars(self).items()})

    def extend(self, piece: Piece, sampled: bool) -> None:
        self.tokens += piece.tokens
        self.logprobs += piece.logprobs
        self.versions += piece.versions
        self.sampled += [sampled] * len(piece.tokens)

    def sample(self, prompt_ids: np.ndarray, group: int) -> Sample:
        return Sample(
            prompt_ids,
            np.array(self.tokens, np.int32),
            np.array(self.sampled, bool),
            group,
            self.finish_reason or "length",
            np.array(self.versions, np.int32),
            np.array(self.logprobs, np.float32),
            columns=self.columns,
            appended=self.appended,
        )


@dataclass(eq=False)
class Episode:
    """All tokens after the prompt count toward `max_new_tokens`, appended ones too."""

    _prompt: Prompt
    _sampling: SamplingConfig
    _renderer: ChatRenderer | None
    _ask: Callable[[int, list[int], int, SamplingConfig], Awaitable[Piece]]
    progress: Progress
    was_cut: bool = False
    """Whether the budget, and not the model, ended the last thing that was added."""
    working_since: float | None = None
    _turns: int = 0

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
        require(self.working_since is not None, "An episode can await only one generate() at a time.")
        if not self.tokens_left:
            self.was_cut = True
            raise BudgetSpent
        start, self.working_since = len(self.progress.tokens), None
        try:
            await self.sample_turn(start, min(max_new_tokens or self.tokens_left, self.tokens_left), stop)
        finally:
            self.working_since = time.monotonic()
        appended = self.progress.appended
        is_new_message = appended[-1][1] == start if appended else start == 0 and opens_turn(self._prompt.content)
        return written_text(self._chats().tokenizer, self.progress.tokens[start:], is_new_message)

    async def sample_turn(self, start: int, limit: int, stop: Sequence[str] | None = None) -> None:
        """Samples the turn that began at completion token `start` to its end, a chunk at a time."""
        progress, prompt_ids = self.progress, self._prompt.ids.tolist()
        sampling = self._sampling if stop is None else replace(self._sampling, stop=stop)
        self.was_cut, self._turns = True, self._turns + 1
        while self.was_cut and (generated := len(progress.tokens) - start) < limit:
            rest = replace(sampling, max_new_tokens=limit - generated)
            piece = await self._ask(self._turns, prompt_ids + progress.tokens, generated, rest)
            progress.extend(piece, sampled=True)
            self.was_cut = not piece.has_stopped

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
