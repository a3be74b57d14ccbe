"""Handles long texts a piece at a time, since a tokenizer takes 100 bytes of memory per character that it is given."""

import itertools
import re
from collections.abc import Callable, Iterator

Encode = Callable[[list[str]], list[list[int]]]
BATCH_CHARACTERS = 1 << 21
"""How much text to tokenise in one call."""
_CHUNK_CHARACTERS = 1 << 15
# Cutting a text changes the tokens near the cut, so this many per chunk are not counted.
_UNSURE_TOKENS = 128
PIECE_CHARACTERS = 1 << 18
_CONTEXT_CHARACTERS = 1000
_WORD_END = re.compile(r"(?<=\S)\s")


def is_surely_over(text: str, limit: int, encode: Encode) -> bool:
    """True only if the text has more than `limit` tokens. A text for which it is false may still have more."""
    return _characters_over(text, limit, encode) < len(text)


def clipped(text: str, limit: int, encode: Encode) -> str:
    """The text without a middle that no cut to `limit` tokens, from either side, would keep."""
    head = _characters_over(text, limit, encode)
    if head >= len(text):
        return text
    tail = _characters_over(text, limit, encode, from_end=True)
    return text if head + tail >= len(text) else text[:head] + text[-tail:]


def token_count(count: int, limit: int) -> str:
    """Words for the length of a text in a message. If it may have been clipped, the count is only a lower bound."""
    may_be_clipped = count > 2 * (limit + _UNSURE_TOKENS)
    return f"{'at least ' if may_be_clipped else ''}{count} tokens"


def encode_long(text: str, encode: Encode) -> list[int]:
    """The ids of the whole text, with no special token added."""
    ids: list[int] = []
    for start, stop in itertools.pairwise([0, *_stable_cuts(text, encode), len(text)]):
        # What comes before is encoded too, so that the piece is not taken for the start of a text.
        context = text[max(0, start - _CONTEXT_CHARACTERS) : start]
        before, both = encode([context, context + text[start:stop]])
        ids += both[len(before) :]
    return ids


def _characters_over(text: str, limit: int, encode: Encode, from_end: bool = False) -> int:
    """How many characters at one end of the text hold more than `limit` tokens; all of them if in doubt."""
    if len(text) <= max(2 * _CHUNK_CHARACTERS, limit):
        return len(text)
    tokens = 0
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        stop = start + _CHUNK_CHARACTERS
        chunk = text[-stop : len(text) - start] if from_end else text[start:stop]
        tokens += max(0, len(encode([chunk])[0]) - _UNSURE_TOKENS)
        if tokens > limit:
            return stop
    return len(text)


def _stable_cuts(text: str, encode: Encode) -> Iterator[int]:
    """Yields about one end of a word per piece, at which the text that follows changes none of the tokens before."""
    position = PIECE_CHARACTERS
    while match := _WORD_END.search(text, position):
        cut = match.start()
        context = text[max(0, cut - _CONTEXT_CHARACTERS) : cut]
        before, both = encode([context, context + text[cut : cut + _CONTEXT_CHARACTERS]])
        if both[: len(before)] == before:
            yield cut
            position = cut + PIECE_CHARACTERS
        else:
            position = cut + _CONTEXT_CHARACTERS
