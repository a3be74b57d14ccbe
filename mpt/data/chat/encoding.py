"""Turns transcripts into tokens, so that each turn follows exactly the tokens that generation would put before it."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mpt.data.chat.escaping import encode_escaped
from mpt.data.chat.transcript import Round, Transcript
from mpt.data.long_text import clipped
from mpt.data.tokenizer import Tokenizer, common_length, token_pattern


class Tokens(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray


class _Pieces(NamedTuple):
    """A round's text, cut after special tokens. A tokenizer joins nothing across one, so pieces encode separately."""

    previous_end: str
    context: str
    opener: str
    """The last special token before the turn."""
    header: str
    """From there to the end of the generation prompt."""
    turn: str

    @property
    def texts(self) -> list[str]:
        context, prompt_end = self.previous_end + self.context, self.opener + self.header
        return [self.previous_end, context, self.opener, prompt_end, prompt_end + self.turn]


class TranscriptEncoder:
    def __init__(self, tokenizer: Tokenizer, frame_tokens: Iterable[str], limit: int) -> None:
        """Text that no cut to `limit` tokens could keep may be left out."""
        self.tokenizer, self.limit = tokenizer, limit
        self._frame_tokens = token_pattern(frame_tokens)

    def encode(self, transcripts: Sequence[Transcript]) -> list[list[Tokens]]:
        """Each transcript's sequences. There are several only if a turn's first token merges with its prompt's last."""
        pieces = [self._pieces(transcript) for transcript in transcripts]
        tails = [each.rounds[-1].turn.end_token + self._clip(each.tail) for each in transcripts]
        end_tokens = [each.rounds[-1].turn.end_token for each in transcripts]
        texts = list({*end_tokens, *tails, *(text for own in pieces for each in own for text in each.texts)})
        ids = dict(zip(texts, encode_escaped(self.tokenizer, texts), strict=True))
        return [
            self._sequences(transcript.rounds, own, ids, ids[tail][len(ids[end_token]) :])
            for transcript, own, tail, end_token in zip(transcripts, pieces, tails, end_tokens, strict=True)
        ]

    def _clip(self, text: str) -> str:
        return clipped(text, self.limit, functools.partial(encode_escaped, self.tokenizer))

    def _pieces(self, transcript: Transcript) -> list[_Pieces]:
        pieces, previous_end = [], ""
        for context, turn in transcript.rounds:
            context = self._clip(context)
            opener, cut = previous_end, 0
            for token in self._frame_tokens.finditer(context):
                opener, cut = token[0], token.end()
            pieces.append(_Pieces(previous_end, context[:cut], opener, context[cut:], self._clip(turn.text)))
            previous_end = turn.end_token
        return pieces

    def _sequences(
        self, rounds: list[Round], pieces: list[_Pieces], ids_of: dict[str, list[int]], tail: list[int]
    ) -> list[Tokens]:
        sequences: list[Tokens] = []
        ids: list[int] = []
        trained: list[bool] = []
        for (_, turn), own in zip(rounds, pieces, strict=True):
            previous_end, context, opener, prompt_end, joined = (ids_of[text] for text in own.texts)
            ids += context[len(previous_end) :]
            trained += [False] * (len(ids) - len(trained))
            header = prompt_end[len(opener) :]
            is_merged = joined[: len(prompt_end)] != prompt_end
            turn_ids = self._continuation(own.turn) if is_merged else joined[len(prompt_end) :]
            mask = [False] * len(header) + self._turn_mask(own.turn, turn_ids, turn.untagged)
            if is_merged and own is not pieces[-1]:
                # Later prompts have the merged token, which the model cannot have generated.
                sequences.append(_tokens(ids + header + turn_ids, [False] * len(ids) + mask))
                ids += joined[len(opener) :]
            else:
                ids += header + turn_ids
                trained += mask
        return [*sequences, _tokens(ids + tail, trained + [False] * len(tail))]

    def _continuation(self, text: str) -> list[int]:
        return encode_escaped(self.tokenizer, [text], continues=True)[0]

    def _turn_mask(self, text: str, ids: list[int], untagged: Iterable[tuple[int, int]]) -> list[bool]:
        mask = [True] * len(ids)
        for edges in untagged:
            start, stop = (common_length(self._continuation(text[:edge]), ids) for edge in edges)
            mask[start:stop] = [False] * (stop - start)
        return mask


def _tokens(ids: list[int], trained: list[bool]) -> Tokens:
    return Tokens(np.array(ids, np.int32), np.array(trained, bool))
