"""Handles text far over a token limit without tokenising all of it, which takes 100 bytes of memory per character."""

from collections.abc import Callable

Encode = Callable[[list[str]], list[list[int]]]
BATCH_CHARACTERS = 1 << 21
"""How much text to tokenise in one call."""
_CHUNK_CHARACTERS = 1 << 15
# Cutting a text changes the tokens near the cut, so this many per chunk are not counted.
_UNSURE_TOKENS = 128


def is_surely_over(text: str, limit: int, encode: Encode) -> bool:
    """Whether a long text has more than `limit` tokens. False says nothing."""
    return _characters_over(text, limit, encode) < len(text)


def clipped(text: str, limit: int, encode: Encode) -> str:
    """The text without a middle that no cut to `limit` tokens, from either side, would keep."""
    head = _characters_over(text, limit, encode)
    if head >= len(text):
        return text
    tail = _characters_over(text, limit, encode, from_end=True)
    return text if head + tail >= len(text) else text[:head] + text[-tail:]


def token_count(count: int, limit: int) -> str:
    """For a message about a text that may have been clipped."""
    may_be_clipped = count > 2 * (limit + _UNSURE_TOKENS)
    return f"{'at least ' if may_be_clipped else ''}{count} tokens"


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
