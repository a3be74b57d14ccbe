"""Keeps a special token's text inside a message from becoming that token, which could forge a turn.

Before rendering, such text is replaced by a mark. Encoding turns the mark into ordinary tokens that spell the text.
"""

import re
from typing import Any

from mpt.data.chat.marks import ESCAPE, PREFIX, escape, unescape
from mpt.data.chat.messages import Message
from mpt.data.chat.template import ChatTemplate
from mpt.data.readers import is_unicode
from mpt.data.tokenizer import Tokenizer, token_pattern
from mpt.errors import require


class Escaper:
    def __init__(self, template: ChatTemplate) -> None:
        frame, results = template.frame_tokens, template.result_tokens
        control_tokens = frame | results | template.tokenizer.special_tokens
        self._from_outside = token_pattern(control_tokens)
        # The assistant writes tokens such as a call's tags itself, and a system message may explain any of them.
        self._by_role = {
            "system": token_pattern(frame),
            "developer": token_pattern(frame),
            "assistant": token_pattern(frame | results),
            "user": token_pattern(control_tokens - template.user_markers),
        }

    def message(self, message: Message) -> Message:
        return _escaped(message, self._by_role.get(message["role"], self._from_outside))

    def arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Of the template, the tools among them."""
        return _escaped(arguments, self._by_role["system"])


def encode_escaped(tokenizer: Tokenizer, texts: list[str], *, continues: bool = False) -> list[list[int]]:
    """The ids of rendered texts. `continues` says that other tokens come before them."""
    splits = [ESCAPE.split(text) if PREFIX in text else [text] for text in texts]
    openings = [pieces[0] for pieces in splits]
    encoded = list(map(tokenizer.continuation_ids, openings)) if continues else tokenizer.encode_batch(openings)
    for ids, pieces in zip(encoded, splits, strict=True):
        for digits, following in zip(pieces[1::2], pieces[2::2], strict=True):
            ids += tokenizer.spell(unescape(digits))
            ids += tokenizer.continuation_ids(following)
    return encoded


def _escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    """A copy with every string escaped, keys too."""
    if isinstance(value, str):
        require(is_unicode(value), "the text holds half of a surrogate pair, which is not valid Unicode.")
        return tokens.sub(lambda token: escape(token[0]), value)
    if isinstance(value, dict):
        return {_escaped(key, tokens): _escaped(item, tokens) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, tokens) for item in value]
    return value
