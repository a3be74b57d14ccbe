"""Turns one row's prompt into text and token ids, and shortens it. Errors leave it to the caller to name the row."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpt.data.config import RowConfig, SourceConfig
from mpt.data.readers import is_unicode
from mpt.data.tokenizer import Chat, Tokenizer, without_none
from mpt.errors import UsageError

TEMPLATE_COLUMNS: tuple[str, ...] = ("tools", "chat_template_kwargs")


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, config: RowConfig) -> None:
        self.tokenizer = tokenizer
        self.config = config
        self.template = read_chat_template(config)

    def render(self, content: Any, row: Mapping[str, Any]) -> str:
        """The text that the model reads. `row` holds the row's `TEMPLATE_COLUMNS`."""
        if content is None or content == [] or (isinstance(content, str) and not content.strip()):
            raise UsageError("the prompt is empty.")
        text = content if isinstance(content, str) else self.render_chat(checked_chat(content), row)
        if not is_unicode(text):
            raise UsageError("the prompt holds half of a surrogate pair, which is not valid Unicode.")
        return text

    def cut(self, ids: list[int], limit: int, content: str | Chat, row: Mapping[str, Any]) -> list[int]:
        """Shortens `ids` to `limit`, keeping BOS and, in a chat, all that follows the last question."""
        if isinstance(content, str):
            head, tail = len(self.tokenizer.frame[0]), 0
        else:
            head, tail = len(self.tokenizer.chat_bos(ids)), self._closing_length(ids, content, row)
        if head + tail >= limit:
            raise UsageError(f"a limit of {limit} tokens leaves no room beside the {head + tail} that must be kept.")
        if self.config.overlong == "cut_left":
            return ids[:head] + ids[len(ids) - (limit - head) :]
        return ids[: limit - tail] + ids[len(ids) - tail :]

    def _closing_length(self, ids: list[int], chat: Chat, row: Mapping[str, Any]) -> int:
        """Templates are free-form, so the header is found as the ending that a different question leaves alone."""
        last = max((i for i, message in enumerate(chat) if message["role"] != "assistant"), default=len(chat) - 1)
        endings = []
        for stand_in in ("0", "a"):  # The real question cannot end like both.
            changed = [*chat[:last], chat[last] | {"content": stand_in}, *chat[last + 1 :]]
            other = self.tokenizer.text_to_ids(self.render_chat(changed, row))
            pairs = zip(reversed(ids), reversed(other), strict=False)
            endings.append(sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return min(endings)

    def render_chat(self, chat: Chat, row: Mapping[str, Any], **fixed: Any) -> str:
        """By default as a prompt: with the assistant's header, or with its last turn left open."""
        if not (self.template or self.tokenizer.hf.chat_template):
            raise UsageError("the prompt is a chat, but the tokenizer has no chat template. Set data.chat_template.")
        started = chat[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not started, "continue_final_message": started}
        options |= self.config.chat_template_kwargs
        options |= without_none(_structured(row, "chat_template_kwargs", dict))
        if tools := _structured(row, "tools", list):
            options["tools"] = tools
        try:
            return self.tokenizer.render_chat(chat, **{"chat_template": self.template} | options | fixed)
        except Exception as error:  # A template is a program, and can fail in any way on a row that it dislikes.
            raise UsageError(f"the chat template failed ({type(error).__name__}: {error}).") from error


def read_chat_template(config: SourceConfig) -> str | None:
    """The text of `data.chat_template`."""
    template = config.chat_template
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"data.chat_template is neither Jinja text nor a readable UTF-8 file: {error}") from None


def checked_chat(content: Any, what: str = "the prompt") -> Chat:
    if not isinstance(content, list):
        raise UsageError(f"{what} must be a string or a list of messages, not {content!r:.60}.")
    for number, message in enumerate(content, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise UsageError(f"message {number} needs a 'role' and a 'content', but is {message!r:.80}.")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise UsageError(f"message {number} needs text as its 'content', but is {message!r:.80}.")
    if not any(str(message.get("content") or "").strip() for message in content):
        raise UsageError(f"{what} is empty.")
    return content


def _structured(row: Mapping[str, Any], column: str, kind: type) -> Any:
    """A column of lists or dicts, which CSV and Parquet files often hold as JSON text."""
    value = row.get(column) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UsageError(f"the {column} column is not valid JSON ({error}).") from None
    if not isinstance(value, kind):
        raise UsageError(f"the {column} column must hold a {kind.__name__}, not {value!r:.60}.")
    return value
