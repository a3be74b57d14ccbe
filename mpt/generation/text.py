"""Prompts into token ids, and sampled ids into text as they arrive."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpt.data.prompt_encoder import PromptEncoder
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.generation.scheduler import Generation

# What a decoder shows for the first bytes of a character.
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def encode_prompt(
    encoder: PromptEncoder, prompt: str | Chat, row: Mapping[str, Any] | None = None, *, max_tokens: int = sys.maxsize
) -> list[int]:
    """A prompt far over `max_tokens` is refused before it is tokenised whole."""
    return encoder.encode_within(prompt, row or {}, max_tokens)


class TextStream:
    """One sample's text without special tokens, stop ids and stop strings. What it has handed out is final."""

    def __init__(self, tokenizer: Tokenizer, generation: Generation, is_chat: bool) -> None:
        self.tokenizer, self.generation = tokenizer, generation
        # Some tokenizers drop the space that a text opens with, which is right only for a chat's answer.
        self._context: list[int] = [] if is_chat else generation.prompt_ids[-1:].tolist()
        self._read, self._held = 0, ""

    def advance(self, count: int, finish_reason: str | None) -> str:
        """The new text, now that the sample has `count` tokens."""
        tokens, stops = self.generation.tokens, self.generation.sampling.stop
        count -= finish_reason == "stop" and tokens[count - 1] in self.generation.stop_ids
        new = tokens[self._read : count]
        known, text = self.tokenizer.decode_batch([self._context, self._context + new])
        if finish_reason or (len(text) > len(known) and not text.endswith(INCOMPLETE)):
            self._held += text[len(known) :]
            self._context, self._read = new, count
        held = self._held
        if finish_reason:
            ends = [held.index(stop) for stop in stops if stop in held and finish_reason == "stop"]
        else:
            ends = [_possible_start(held, stop) for stop in stops]
        end = min(ends, default=len(held))
        self._held = held[end:]
        return held[:end]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` begins that could still become `stop`."""
    return next(at for at in range(max(0, len(text) - len(stop)), len(text) + 1) if stop.startswith(text[at:]))


def token_texts(tokenizer: Tokenizer, ids: Sequence[int] | np.ndarray, known: dict[int, str]) -> list[str]:
    """Each token as it reads inside a text. `known` remembers them between calls."""
    known |= {token: tokenizer.continued_text([token]) for token in set(ids) - known.keys()}
    return [known[token] for token in ids]
