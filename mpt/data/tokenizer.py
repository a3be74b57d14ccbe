"""A thin layer over transformers' tokenizers."""

import functools
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpt.data.tokenizer_files import load_tokenizer, save_tokenizer
from mpt.errors import UsageError

Chat = list[dict[str, Any]]
_IDS_ONLY = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}


class Tokenizer:
    def __init__(self, hf_tokenizer: Any) -> None:
        self.hf = hf_tokenizer
        self.end_ids: set[int] = set() if hf_tokenizer.eos_token_id is None else {hf_tokenizer.eos_token_id}
        """The tokens that end what a model writes: EOS, and a chat's end of turn once chats are in use."""
        self._spellings: dict[str, list[int]] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tokenizer":
        """Takes a hub id, a folder (vocab.json and merges.txt are enough) or a sentencepiece model file."""
        return cls(load_tokenizer(path))

    @property
    def vocab_size(self) -> int:
        """The number of tokens, including added ones."""
        return len(self.hf)

    @functools.cached_property
    def eos_id(self) -> int | None:
        return self.hf.eos_token_id

    @property
    def pad_id(self) -> int:
        """Masks come from lengths, so any id serves where the tokenizer names none."""
        return next(token for token in (self.hf.pad_token_id, self.eos_id, 0) if token is not None)

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that belong before and after plain text, such as BOS and EOS."""
        bare = self.text_to_ids("a")
        framed = self.hf.encode("a")
        start = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    @functools.cached_property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched in a text before anything else, special or not. Whitespace is left out."""
        added = {token.content: index for index, token in self.hf.added_tokens_decoder.items()}
        added |= dict(zip(self.hf.all_special_tokens, self.hf.all_special_ids, strict=True))
        return {text: index for text, index in added.items() if text.strip()}

    @functools.cached_property
    def special_tokens(self) -> frozenset[str]:
        flagged = {token.content for token in self.hf.added_tokens_decoder.values() if token.special}
        return frozenset(flagged.union(self.hf.all_special_tokens) & self.added_tokens.keys())

    def text_to_ids(self, text: str) -> list[int]:
        """Adds no special token."""
        return self.encode_batch([text])[0]

    def ids_to_text(self, ids: Sequence[int]) -> str:
        """Keeps special tokens."""
        return self._decode(ids, skip_special_tokens=False)

    def continuation_ids(self, text: str) -> list[int]:
        """Encodes text that follows other tokens, without the space that SentencePiece puts before a new text."""
        return self._continuation(text, self.text_to_ids)

    def continued_text(self, ids: Sequence[int]) -> str:
        """Decodes tokens that follow others. It keeps special tokens, and the space that the first token opens with."""
        lead, lead_text = self._lead
        return self.ids_to_text([*lead, *ids])[len(lead_text) :]

    def spell(self, token: str) -> list[int]:
        """Encodes the text of an added token as ordinary tokens."""
        if token not in self._spellings:
            ids = self._continuation(token, self._ordinary_ids)
            # A Unigram model has its special tokens in its own vocabulary.
            if self.added_tokens.get(token) in ids:
                ids = [each for character in token for each in self.continuation_ids(character)]
            self._spellings[token] = ids
        return self._spellings[token]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Adds no special token."""
        if not texts:
            return []
        if self._backend_has_default_options():
            # This spares the offsets and the bookkeeping that transformers adds to each text.
            return [each.ids for each in self.hf.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        return self.hf(texts, verbose=False, **_IDS_ONLY)["input_ids"]

    def encode_with_cuts(self, texts: list[str], cuts: list[list[int]]) -> list[tuple[list[int], list[int]]]:
        """Each text's ids, and how many of them lie wholly before each of its cuts, which count characters."""
        if self.hf.is_fast and any(map(any, cuts)):
            found = self.hf(texts, verbose=False, **_IDS_ONLY)
            ends = ([end for _, end in each.offsets] for each in found.encodings)
            counts = [[bisect_right(each, cut) for cut in own] for each, own in zip(ends, cuts, strict=True)]
            return list(zip(found["input_ids"], counts, strict=True))
        return [
            (ids, [self._tokens_before(cut, text, ids) for cut in own])
            for text, ids, own in zip(texts, self.encode_batch(texts), cuts, strict=True)
        ]

    def decode_batch(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Skips special tokens and leaves whitespace as it is."""
        return [self._decode(ids, skip_special_tokens=True) for ids in sequences]

    def with_bos(self, ids: list[int]) -> list[int]:
        """Opens plain text as the tokenizer intends, unless the text already spells that out."""
        opening = self.frame[0]
        return ids if ids[: len(opening)] == opening else opening + ids

    def as_document(self, ids: list[int]) -> list[int]:
        """Makes plain text a whole document: it opens as the tokenizer intends, and ends with one EOS."""
        if self.eos_id is None:
            raise UsageError("the tokenizer has no EOS token to end a text with.")
        return self.with_bos(ids if ids[-1:] == [self.eos_id] else [*ids, self.eos_id])

    def chat_bos(self, ids: Sequence[int]) -> list[int]:
        """The BOS that a rendered chat starts with, if any. Only the template decides whether there is one."""
        return [first for first in ids[:1] if first == self.hf.bos_token_id or first in self.frame[0]]

    def save(self, folder: str | os.PathLike[str]) -> None:
        save_tokenizer(self.hf, folder)

    def _backend_has_default_options(self) -> bool:
        """A file, or anyone's last call, may have left options in the backend that only transformers resets."""
        if not self.hf.is_fast:
            return False
        backend = self.hf.backend_tokenizer
        is_plain = backend.truncation is None and backend.padding is None
        return is_plain and backend.encode_special_tokens == self.hf.split_special_tokens

    def _tokens_before(self, cut: int, text: str, ids: list[int]) -> int:
        """Without offsets, the start of the text is encoded again, and compared with the `ids` of all of it."""
        if not cut:
            return 0
        return common_length(ids, self.text_to_ids(text[:cut]))

    def _continuation(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        if self._adds_space:
            lead = encode("\n")
            ids = encode(f"\n{text}")
            if self.ids_to_text(lead).endswith("\n") and ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return encode(text)

    def _ordinary_ids(self, text: str) -> list[int]:
        """Encodes text without matching any added token in it."""
        if not self.hf.is_fast:
            return self.hf.encode(text, add_special_tokens=False, split_special_tokens=True)
        # In a fast tokenizer that option is a switch, which would also act on other threads' texts.
        backend = self.hf.backend_tokenizer
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
        return [token.id for word in words for token in backend.model.tokenize(word)]

    @functools.cached_property
    def _lead(self) -> tuple[list[int], str]:
        """The ids and the text of a word that stands in for whatever came before a continuation."""
        ids = self.text_to_ids("a")
        return ids, self.ids_to_text(ids)

    @functools.cached_property
    def _adds_space(self) -> bool:
        lead, lead_text = self._lead
        return self.ids_to_text(lead + lead) != lead_text + lead_text

    def _decode(self, ids: Any, skip_special_tokens: bool) -> str:
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if type(self.hf).__name__ != "SentencePieceBackend":
            return self.hf.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
        # That class's own decoder would print byte pieces as <0xE2>.
        model = self.hf.sp_model
        special = set(self.hf.all_special_ids)
        size = self.hf.vocab_size
        text = ""
        start = 0
        for end, token in enumerate(ids):
            if token in special or token >= size:
                shown = not skip_special_tokens and token < len(self.hf)
                text += model.decode(ids[start:end]) + (self.hf.convert_ids_to_tokens(token) if shown else "")
                start = end + 1
        return text + model.decode(ids[start:])


def common_length(first: Any, second: Any) -> int:
    """The length of the prefix that two strings, or two lists, share."""
    if second[: len(first)] == first:
        return len(first)
    return next((i for i, (one, other) in enumerate(zip(first, second, strict=False)) if one != other), len(second))


def token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of these tokens at each place, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")
