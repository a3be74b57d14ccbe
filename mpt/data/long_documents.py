"""Tokenises a long text in pieces. A tokenizer needs a few hundred bytes per token of what it is given at once."""

import itertools
import re
from collections.abc import Iterator

from mpt.data.tokenizer import Tokenizer

PIECE_CHARACTERS = 1 << 18
_CONTEXT_CHARACTERS = 1000
_WORD_END = re.compile(r"(?<=\S)\s")


def encode_long(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of the whole text, with no special token added."""
    ids: list[int] = []
    for start, stop in itertools.pairwise([0, *_cuts(tokenizer, text), len(text)]):
        # What comes before is encoded too, so that the piece is not taken for the start of a text.
        context = text[max(0, start - _CONTEXT_CHARACTERS) : start]
        before, both = tokenizer.encode_batch([context, context + text[start:stop]])
        ids += both[len(before) :]
    return ids


def _cuts(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Ends of words at which what follows changes none of the tokens before."""
    position = PIECE_CHARACTERS
    while match := _WORD_END.search(text, position):
        cut = match.start()
        context = text[max(0, cut - _CONTEXT_CHARACTERS) : cut]
        before, both = tokenizer.encode_batch([context, context + text[cut : cut + _CONTEXT_CHARACTERS]])
        is_stable = both[: len(before)] == before
        if is_stable:
            yield cut
        position = cut + (PIECE_CHARACTERS if is_stable else _CONTEXT_CHARACTERS)
