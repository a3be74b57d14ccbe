"""Decodes sampled ids for the response parser, so that only a real control token can act as a delimiter.

A model that quotes a tool's result spells such tokens out, and that must neither end its turn nor call a tool.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from mpt.data.chat.template import ChatTemplate
from mpt.data.tokenizer import token_pattern

# What a decoder shows for the first bytes of a character.
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# Unicode keeps this code point for internal use. No delimiter matches a text that has it inside.
BREAK = "\ufdd0"


class ControlTokens:
    """The special tokens, and the other added tokens that a chat template uses."""

    def __init__(self, template: ChatTemplate) -> None:
        self.tokenizer = tokenizer = template.tokenizer
        self.texts = {
            token_id: text
            for text, token_id in tokenizer.added_tokens.items()
            if text in tokenizer.special_tokens or text in template.source
        }
        self._pattern = token_pattern(self.texts.values())
        self._starts = {text[:length] for text in self.texts.values() for length in range(1, len(text))}
        self._longest_start = max(map(len, self._starts), default=0)

    def broken(self, text: str) -> str:
        return self._pattern.sub(lambda token: BREAK.join(token[0]), text)

    def may_be_starting(self, text: str) -> bool:
        """Whether more text could complete the spelling of a token."""
        return any(text[-length:] in self._starts for length in range(1, min(len(text), self._longest_start) + 1))


class ResponseDecoder:
    """Gives the same text however the ids are divided among the calls of `add`."""

    def __init__(self, controls: ControlTokens, opens_turn: bool) -> None:
        self._controls = controls
        self._is_at_start = opens_turn
        self._pending: list[int] = []

    def add(self, ids: Sequence[int]) -> str:
        texts = []
        for is_control, run in itertools.groupby(ids, self._controls.texts.__contains__):
            if is_control:
                texts.append(self.flush())
                texts.extend(self._controls.texts[token] for token in run)
                self._is_at_start = False
            else:
                self._pending.extend(run)
        text = self._pending_text()
        if text and not (text.endswith(INCOMPLETE) or self._controls.may_be_starting(text)):
            texts.append(self._release(text))
        return "".join(texts)

    def flush(self) -> str:
        return self._release(self._pending_text())

    def _pending_text(self) -> str:
        if not self._pending:
            return ""
        # Some tokenizers drop the space that a text opens with, which is right only at the start of a turn.
        tokenizer = self._controls.tokenizer
        return tokenizer.ids_to_text(self._pending) if self._is_at_start else tokenizer.continued_text(self._pending)

    def _release(self, text: str) -> str:
        if self._pending:
            self._is_at_start = False
        self._pending = []
        return self._controls.broken(text)


def mended(value: Any) -> Any:
    """A parsed value, with spelled tokens as the model wrote them."""
    if isinstance(value, str):
        return value.replace(BREAK, "")
    if isinstance(value, list):
        return [mended(item) for item in value]
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    return value
