"""The prompts of a run: checked, tokenised and put in order before the first step."""

import functools
import hashlib
import json
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpt.data.config import DataConfig
from mpt.data.order import rows_at
from mpt.data.prompt_encoder import TEMPLATE_COLUMNS, PromptEncoder
from mpt.data.readers import read_tables
from mpt.data.table import Table
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.errors import UsageError

_BATCH_ROWS = 1024


@dataclass
class Prompt:
    content: str | Chat
    """As in the data, also when `ids` were cut."""
    ids: np.ndarray
    columns: dict[str, Any]


class PromptSet:
    def __init__(self, tables: list[Table], tokenizer: Tokenizer, config: DataConfig, max_tokens: int) -> None:
        if max_tokens < 1:
            raise UsageError("The model's context leaves no room for a prompt. Lower rollout.max_new_tokens.")
        self._as_chat = config.as_chat
        self.dropped = 0
        self.cut = 0
        self._asked_limit = config.max_prompt_tokens
        self._limit = min(max_tokens, config.max_prompt_tokens or max_tokens)
        self._contents: list[str | Chat] = []
        self._columns: dict[str, list[Any]] = {}
        # All ids lie in one array: a million small ones would cost more than their tokens.
        self._tokens, self._offsets = array("i"), array("q", [0])
        encoder = PromptEncoder(tokenizer, config)
        for table in filter(len, tables):
            self._add(table.renamed(config.columns), encoder)
        if not self._contents:
            cause = f"all {self.dropped} are over {self._limit} tokens" if self.dropped else "there are no rows"
            raise UsageError(f"No prompts in {', '.join(table.name for table in tables)}: {cause}.")

    def __len__(self) -> int:
        return len(self._contents)

    def __getitem__(self, index: int) -> Prompt:
        index = range(len(self))[index]
        ids = np.array(self._tokens[self._offsets[index] : self._offsets[index + 1]], dtype=np.int32)
        return Prompt(self._contents[index], ids, {name: values[index] for name, values in self._columns.items()})

    def indices(self, start: int, count: int, seed: int, shuffle: bool) -> list[int]:
        """Rows at positions `start` to `start + count` of the endless stream of epochs."""
        return rows_at(range(start, start + count), len(self), seed if shuffle else None)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with any prompt, token or column value, but not with the path, the format or the process."""
        digest = hashlib.sha256(self._tokens)
        digest.update(self._offsets)
        for name, values in [("", self._contents), *sorted(self._columns.items(), key=lambda item: str(item[0]))]:
            for start in range(0, len(self), _BATCH_ROWS):
                batch = [name, values[start : start + _BATCH_ROWS]]
                digest.update(json.dumps(batch, default=_stable_form, skipkeys=True).encode())
        return digest.hexdigest()

    def _add(self, table: Table, encoder: PromptEncoder) -> None:
        contents, columns = _split_off_prompts(table)
        if self._as_chat:
            contents = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in contents]
        kept = array("q")
        for row, ids in self._fitting_ids(table, contents, encoder):
            kept.append(row)
            self._tokens.extend(ids)
            self._offsets.append(len(self._tokens))
        self._columns |= {name: [None] * len(self) for name in columns if name not in self._columns}
        for name, values in self._columns.items():
            values += [columns[name][row] for row in kept] if name in columns else [None] * len(kept)
        self._contents += [contents[row] for row in kept]

    def _fitting_ids(
        self, table: Table, contents: list[Any], encoder: PromptEncoder
    ) -> Iterator[tuple[int, list[int]]]:
        extras = {name: values for name, values in table.columns.items() if name in TEMPLATE_COLUMNS}
        for start in range(0, len(table), _BATCH_ROWS):
            rows = range(start, min(start + _BATCH_ROWS, len(table)))
            options = {row: {name: values[row] for name, values in extras.items()} for row in rows}
            texts = []
            try:
                for row in rows:
                    texts.append(encoder.render(contents[row], options[row]))
                for row, ids in zip(rows, encoder.tokenizer.encode_batch(texts), strict=True):
                    if fitted := self._fit(ids, contents[row], options[row], encoder):
                        yield row, fitted
            except UsageError as error:
                raise UsageError(f"{table.where(row)}: {error}") from error.__cause__

    def _fit(
        self, ids: list[int], content: str | Chat, options: Mapping[str, Any], encoder: PromptEncoder
    ) -> list[int] | None:
        if not ids:
            raise UsageError("the prompt has no tokens.")
        if isinstance(content, str):
            ids = encoder.tokenizer.with_bos(ids)
        if len(ids) <= self._limit:
            return ids
        if encoder.config.overlong == "error":
            by_key = self._limit == self._asked_limit
            raise UsageError(
                f"the prompt has {len(ids)} tokens, over the limit of {self._limit}. "
                f"{'Raise data.max_prompt_tokens' if by_key else 'Lower rollout.max_new_tokens'}, "
                "or set data.overlong to drop, cut_left or cut_right."
            )
        if encoder.config.overlong == "drop":
            self.dropped += 1
            return None
        self.cut += 1
        return encoder.cut(ids, self._limit, content, options)


def load_prompts(source: Any, tokenizer: Tokenizer, config: DataConfig, max_tokens: int) -> PromptSet:
    """From a file, a glob, a hub id or a list of these. `max_tokens` is the room that the model's context leaves."""
    return PromptSet(read_tables(source), tokenizer, config, max_tokens)


def make_prompts(rows: Iterable[Any], tokenizer: Tokenizer, config: DataConfig, max_tokens: int) -> PromptSet:
    """From Python data: strings, message lists or dict rows, or a `datasets.Dataset`."""
    return PromptSet([Table.from_python("prompts", rows, "prompt")], tokenizer, config, max_tokens)


def _split_off_prompts(table: Table) -> tuple[list[Any], dict[str, list[Any]]]:
    columns = dict(table.columns)
    for name in ("prompt", "text"):
        if name in columns:
            return columns.pop(name), columns
    if "messages" not in columns:
        raise UsageError(
            f"{table.name} has no prompt, text or messages column. Its columns: {list(columns)}. "
            "Choose one with data.columns.prompt=NAME."
        )
    # The column itself stays, so that a reward function can see the answer that is left out.
    prompts = []
    for row, chat in enumerate(columns["messages"]):
        if isinstance(chat, str):
            raise UsageError(f"{table.where(row)}: messages must be a list of messages, not the text {chat!r:.60}.")
        last = chat[-1] if chat and isinstance(chat, list) else None
        prompts.append(chat[:-1] if isinstance(last, dict) and last.get("role") == "assistant" else chat)
    return prompts, columns


def _stable_form(value: Any) -> Any:
    """What stands for a value that JSON lacks. Set order and addresses differ between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x[0-9a-f]+", "", repr(value))
