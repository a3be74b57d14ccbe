"""What a row means to SFT and to DPO: its texts, and the samples that their tokens become."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mpt.config.data import ExampleConfig
from mpt.data.chat.conversation import Conversation
from mpt.data.chat.encoding import Tokens
from mpt.data.chat.messages import is_blank, normalized_chat, with_roles, with_system
from mpt.data.chat.renderer import TEMPLATE_COLUMNS, ChatRenderer, Row
from mpt.data.chat.transcript import Transcript
from mpt.data.example_trees import join_sequences
from mpt.data.long_text import clipped, is_surely_over
from mpt.data.readers import is_unicode
from mpt.data.row_layouts import chat_in_layout, message_list
from mpt.data.sample import Sample
from mpt.data.tokenizer import Chat, common_length
from mpt.errors import UsageError, require

Side = list[Tokens]
"""The sequences of an SFT example, or of one answer of a pair. Only a chat can need more than one."""
# Below this many messages, finding a chat's turns costs little even if the chat is then dropped.
_LONG_CHAT = 32


class PlainText(NamedTuple):
    text: str
    prompt_length: int = 0
    """The characters at its start that are not trained."""


@dataclass
class Example:
    """A row as text."""

    sides: list[PlainText | list[Transcript]]
    columns: set[str]
    """Those that it was made from."""
    unused: set[str] = field(default_factory=set)


class ExampleFormat(ABC):
    """Errors leave it to the caller to name the row."""

    sides_per_row = 1
    without_prompt = 0
    """Pairs so far that have no prompt. That is allowed, but is also what a misnamed column looks like."""

    def __init__(self, renderer: ChatRenderer, config: ExampleConfig, max_tokens: int) -> None:
        """`max_tokens` is the model's context."""
        self.renderer, self.tokenizer, self.config = renderer, renderer.tokenizer, config
        self.limit = min(max_tokens, config.max_tokens or max_tokens)

    @abstractmethod
    def example(self, row: Row) -> Example: ...

    @abstractmethod
    def samples(self, sides: list[Side], group: int) -> list[Sample]: ...

    def framed(self, ids: list[int]) -> list[int]:
        """Plain text with its special tokens."""
        return self.tokenizer.as_document(ids)

    def _joined(self, *texts: str) -> str:
        require(all(map(is_unicode, texts)), "the text holds half of a surrogate pair, which is not valid Unicode.")
        return "".join(clipped(text, self.limit, self.tokenizer.encode_batch) for text in texts)

    def _as_asked(self, prompt: Any, answer: Any) -> tuple[Any, Any]:
        """Applies `data.as_chat` and `data.system` to two strings or two chats. Text with no prompt is no chat."""
        if isinstance(answer, str):
            if not (self.config.makes_chats and prompt):
                return prompt, answer
            prompt, answer = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": answer}]
        if self.config.system is None:
            return prompt, answer
        require(not is_blank(normalized_chat(prompt + answer if prompt else answer, "the chat")), "the chat is empty.")
        chat = with_system(prompt + answer, self.config.system)
        start = len(chat) - len(answer) if prompt else 0
        return chat[:start], chat[start:]

    def _plain_example(self, sides: list[PlainText | list[Transcript]], columns: set[str]) -> Example:
        key = "data.as_chat" if self.config.system is None else "data.system"
        unused = {f"{key}, since the row is plain text with no prompt"} if self.config.makes_chats else set()
        return Example(sides, columns, unused)

    def _transcripts(self, conversation: Conversation) -> list[Transcript]:
        if len(conversation.messages) > _LONG_CHAT and self.config.overlong in ("error", "drop"):
            whole = conversation.as_written()
            if is_surely_over(whole, self.limit, self.renderer.encode):
                return [Transcript.whole(whole)]
        transcripts = conversation.transcripts()
        require(transcripts, "the chat has no assistant turn to learn from.")
        return transcripts


class SFTFormat(ExampleFormat):
    def example(self, row: Row) -> Example:
        if row.get("completion") is not None:
            prompt, completion = _prompt_and_answer(row.get("prompt"), row["completion"], "completion")
            has_prompt = prompt or (row.get("prompt") and not isinstance(completion, str))
            require(
                has_prompt, "there is a completion, but no prompt. Choose its column with data.columns.prompt=NAME."
            )
            columns = {"completion", *_prompt_column(row, prompt, completion)}
            prompt, completion = self._as_asked(prompt, completion)
            if isinstance(completion, str):
                start = self._joined(prompt)
                return Example([PlainText(start + self._joined(completion), len(start))], columns)
            return self._chat_example(prompt + completion, len(prompt), row, columns)
        if row.get("messages") is not None:
            return self._whole_chat_example(message_list(row["messages"], "messages"), row, {"messages"})
        if isinstance(text := row.get("text"), str):
            require(text.strip(), "the text is empty.")
            return self._plain_example([PlainText(self._joined(text))], {"text"})
        if text is not None:
            return self._whole_chat_example(text, row, {"text"})
        if found := chat_in_layout(row):
            return self._whole_chat_example(found[0], row, found[1])
        raise _missing_column(
            row, "prompt and completion, messages or text", "completion" if "prompt" in row else "text"
        )

    def samples(self, sides: list[Side], group: int) -> list[Sample]:
        (sequences,) = sides
        if len(sequences) > 1:
            # A tree is never split between micro-batches, so it may take no more memory than the longest row allowed.
            return join_sequences(sequences, group, self.limit)
        ((ids, trained),) = sequences
        return [Sample(ids[:1], ids[1:], trained[1:], group)]

    def _whole_chat_example(self, chat: Any, row: Row, columns: set[str]) -> Example:
        _, chat = self._as_asked([], chat)
        return self._chat_example(chat, 0, row, columns)

    def _chat_example(self, chat: Any, prompt_length: int, row: Row, columns: set[str]) -> Example:
        conversation = self.renderer.read(chat, row, "the chat", prompt_length)
        return Example([self._transcripts(conversation)], {*columns, *TEMPLATE_COLUMNS}, conversation.unused)


class PairFormat(ExampleFormat):
    """For DPO. What both texts start with cancels in its loss, so all of that is the prompt, and is not scored."""

    sides_per_row = 2

    def example(self, row: Row) -> Example:
        for name in ("chosen", "rejected"):
            if row.get(name) is None:
                raise _missing_column(row, name, name)
        given, columns = _pair_prompt(row)
        self.without_prompt += not given
        sides = [_prompt_and_answer(given, row[name], name) for name in ("chosen", "rejected")]
        (prompt, chosen), (_, rejected) = sides
        require(type(chosen) is type(rejected), "chosen and rejected must both be strings, or both chats.")
        columns = {"chosen", "rejected", *(columns if prompt else _prompt_column(row, prompt, chosen))}
        sides = [self._as_asked(*side) for side in sides]
        if isinstance(sides[0][1], str):
            return self._plain_example([PlainText(self._joined(*side)) for side in sides], columns)

        example = self.chat_pair(sides, row)
        example.columns |= columns
        require(
            chosen == rejected or example.sides[0] != example.sides[1] or not example.unused,
            f"chosen and rejected differ only in what is unused: {'; '.join(sorted(example.unused))}.",
        )
        return example

    def chat_pair(self, sides: list[tuple[Chat, Chat]], row: Row) -> Example:
        """Each side is a prompt and an answer."""
        conversations = [self.renderer.read(prompt + answer, row, "the chat", len(prompt)) for prompt, answer in sides]
        chosen, rejected = conversations
        # The sides are compared from their first difference on, and always on their last answers.
        last_answers = [_last_answer(each.messages) for each in conversations]
        first = min(common_length(chosen.messages, rejected.messages), *last_answers)
        texts: list[Any] = [self._transcripts(replace(each, first_trained=first)) for each in conversations]
        return Example(texts, set(TEMPLATE_COLUMNS), chosen.unused | rejected.unused)

    def samples(self, sides: list[Side], group: int) -> list[Sample]:
        """Each side is one sample."""
        sequences = [tokens for side in sides for tokens in side]
        if len(sequences) == 2:
            start = max(1, shared_length(sequences))
            chosen, rejected = (Sample(ids[:start], ids[start:], trained[start:], group) for ids, trained in sequences)
        else:
            (chosen,), (rejected,) = (join_sequences(side, group) for side in sides)
        rejected.is_bound = rejected.is_rejected = True
        return [chosen, rejected]


def shared_length(sequences: Sequence[Tokens]) -> int:
    """How many tokens all start with, short of the last of any."""
    limit = min(len(each.ids) for each in sequences) - 1
    differs = np.any([each.ids[:limit] != sequences[0].ids[:limit] for each in sequences[1:]], axis=0)
    return int(np.append(differs, True).argmax())


def _last_answer(chat: Chat) -> int:
    return max((index for index, message in enumerate(chat) if message["role"] == "assistant"), default=0)


def _missing_column(row: Row, wanted: str, key: str) -> UsageError:
    return UsageError(
        f"the row has no {wanted}. Its columns: {[name for name, value in row.items() if value is not None]}. "
        f"Choose one with data.columns.{key}=NAME."
    )


def _pair_prompt(row: Row) -> tuple[Any, set[str]]:
    """The prompt, and the columns that hold it."""
    if row.get("prompt") is None and not _is_whole_chat(row["chosen"]) and (found := chat_in_layout(row)):
        return found
    return row.get("prompt"), {"prompt"}


def _prompt_column(row: Row, prompt: str | Chat, answer: str | Chat) -> set[str]:
    """The prompt column, if it is used or only repeats a question of the chat."""
    contents = [] if isinstance(answer, str) else [each.get("content") for each in answer if isinstance(each, Mapping)]
    return {"prompt"} if prompt or row.get("prompt") in contents else set()


def _is_whole_chat(answer: Any) -> bool:
    first = with_roles(answer[0]) if answer and isinstance(answer, list) else None
    return isinstance(first, Mapping) and first.get("role") != "assistant"


def _prompt_and_answer(prompt: Any, answer: Any, column: str) -> tuple[Any, Any]:
    """Two strings or two chats, which join into the whole example."""
    if isinstance(answer, str) and isinstance(prompt, str | None):
        require(answer.strip() or (prompt or "").strip(), f"{column} is empty.")
        return prompt or "", answer
    if isinstance(answer, str):
        answer = [{"role": "assistant", "content": answer}]
    elif isinstance(answer, Mapping):
        answer = [answer]
    if not (answer and isinstance(answer, list)):
        raise UsageError(f"{column} must be a string or a list of messages, not {answer!r:.60}.")
    # Many datasets have whole chats as their answers, and the prompt once more by itself.
    if prompt is None or (isinstance(prompt, str) and _is_whole_chat(answer)):
        return [], answer
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}], answer
    if not isinstance(prompt, list):
        raise UsageError(f"the prompt must be a string or a list of messages, not {prompt!r:.60}.")
    repeats_prompt = len(answer) > len(prompt) and answer[: len(prompt)] == prompt
    return prompt, answer[len(prompt) :] if repeats_prompt else answer
