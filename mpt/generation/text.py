"""Sampled ids into text, as they arrive."""

from collections.abc import Sequence

from mpt.data.chat.response_text import INCOMPLETE
from mpt.data.stop_strings import StopCutter
from mpt.data.tokenizer import Tokenizer
from mpt.generation.scheduler import Generation


class TextStream:
    """One sample's text without special tokens, stop ids and stop strings. What it has handed out is final."""

    def __init__(self, tokenizer: Tokenizer, generation: Generation, is_chat: bool) -> None:
        self.tokenizer, self.generation = tokenizer, generation
        # Some tokenizers drop the space that a text opens with, which is right only for a chat's answer.
        self._context: list[int] = [] if is_chat else generation.prompt_ids[-1:].tolist()
        self._read = 0
        self._cutter = StopCutter(generation.sampling.stop)

    def advance(self, count: int, finish_reason: str | None) -> str:
        """The new text, now that the sample has `count` tokens."""
        tokens = self.generation.tokens
        if finish_reason == "stop" and tokens[count - 1] in self.generation.stop_ids:
            count -= 1
        new = tokens[self._read : count]
        known, text = self.tokenizer.decode_batch([self._context, self._context + new])
        has_whole_characters = len(text) > len(known) and not text.endswith(INCOMPLETE)
        if not (finish_reason or has_whole_characters):
            return ""
        self._context, self._read = new, count
        final = self._cutter.add(text[len(known) :])
        return final + self._cutter.finish() if finish_reason else final


class TokenTexts:
    """Each token as it reads inside a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._known: dict[int, str] = {}

    def of(self, ids: Sequence[int]) -> list[str]:
        for token in ids:
            if token not in self._known:
                self._known[token] = self.tokenizer.continued_text([token])
        return [self._known[token] for token in ids]
