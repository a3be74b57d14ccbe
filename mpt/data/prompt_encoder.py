"""Turns one row's prompt into text and token ids, and shortens it. Errors leave it to the caller to name the row."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mpt.config.data import RowConfig, SourceConfig
from mpt.data.chat.conversation import Conversation
from mpt.data.chat.renderer import ChatRenderer, Row
from mpt.data.long_text import clipped, token_count
from mpt.data.readers import is_unicode
from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError, require


class RenderedPrompt(NamedTuple):
    text: str
    conversation: Conversation | None
    """None for plain text."""


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, config: RowConfig, renderer: ChatRenderer | None = None) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.renderer = renderer or ChatRenderer(tokenizer, read_chat_template(config), config.chat_template_kwargs)

    def render(self, content: Any, row: Row, limit: int) -> RenderedPrompt:
        """`row` holds the row's `TEMPLATE_COLUMNS`. Text that no cut to `limit` tokens could keep may be left out."""
        require(content is not None, "the prompt is empty.")
        if isinstance(content, str):
            require(is_unicode(content), "the prompt holds half of a surrogate pair, which is not valid Unicode.")
            return RenderedPrompt(clipped(content, limit, self.tokenizer.encode_batch), None)
        conversation = self.renderer.read(content, row)
        return RenderedPrompt(clipped(conversation.prompt(), limit, self.renderer.encode), conversation)

    def encode(self, prompts: list[RenderedPrompt]) -> list[list[int]]:
        encoded = self.renderer.encode([prompt.text for prompt in prompts])
        return [
            ids if prompt.conversation else self.tokenizer.with_bos(ids)
            for prompt, ids in zip(prompts, encoded, strict=True)
        ]

    def encode_within(self, content: Any, row: Row, limit: int) -> list[int]:
        """For one prompt that is never cut."""
        (ids,) = self.encode([self.render(content, row, limit)])
        require(len(ids) <= limit, f"The prompt has {token_count(len(ids), limit)}, over the limit of {limit}.")
        return ids

    def cut(self, ids: list[int], limit: int, prompt: RenderedPrompt) -> list[int]:
        """Shortens `ids` to `limit`, keeping BOS and, in a chat, all that follows the last question."""
        if prompt.conversation is None:
            head, tail = len(self.tokenizer.frame[0]), 0
        else:
            head, tail = len(self.tokenizer.chat_bos(ids)), self._closing_length(ids, limit, prompt.conversation)
        if head + tail >= limit:
            raise UsageError(f"a limit of {limit} tokens leaves no room beside the {head + tail} that must be kept.")
        if self.config.overlong == "cut_left":
            return ids[:head] + ids[len(ids) - (limit - head) :]
        return ids[: limit - tail] + ids[len(ids) - tail :]

    def _closing_length(self, ids: list[int], limit: int, conversation: Conversation) -> int:
        """Templates are free-form, so the header is found as the ending that a different question leaves alone."""
        chat = conversation.messages
        last = max((i for i, message in enumerate(chat) if message["role"] != "assistant"), default=len(chat) - 1)
        endings = []
        for stand_in in ("0", "a"):  # The real question cannot end like both.
            changed = [*chat[:last], chat[last] | {"content": stand_in}, *chat[last + 1 :]]
            text = replace(conversation, messages=changed).prompt()
            (other,) = self.renderer.encode([clipped(text, limit, self.renderer.encode)])
            pairs = zip(reversed(ids), reversed(other), strict=False)
            endings.append(sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return min(endings)


def read_chat_template(config: SourceConfig) -> str | None:
    """The text of `data.chat_template`."""
    template = config.chat_template
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"data.chat_template is neither Jinja text nor a readable UTF-8 file: {error}") from None
