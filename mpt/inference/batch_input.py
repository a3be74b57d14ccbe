"""The rows of `data.input` as prompts. The file is streamed, so memory does not grow with its length."""

import base64
import datetime
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mpt import heartbeat
from mpt.config.data import source_names
from mpt.config.inference import GenerateConfig
from mpt.data.chat.messages import opens_turn
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompt_encoder import read_chat_template
from mpt.data.prompts import PromptSet
from mpt.data.readers import stream_tables
from mpt.data.table import Renames, Table
from mpt.data.tokenizer import Tokenizer
from mpt.errors import require
from mpt.models.pretrained import Pretrained
from mpt.parallel.axis import Axis
from mpt.parallel.nodes import sharing_errors

TABLE_ROWS = 256


class InputRow(NamedTuple):
    number: int
    """Its place in the input, from 0."""
    columns: dict[str, Any]
    """In the types that JSON has."""
    ids: np.ndarray | None
    """None if `data.overlong=drop` leaves it out."""
    is_chat: bool
    opens_turn: bool


class Survey(NamedTuple):
    """What a first pass over the input finds."""

    rows: int = 0
    checksum: int = 0
    """The sum of each row's hash, which covers its place, its columns and its tokens."""
    longest: int = 0
    overlong: int = 0
    end_ids: frozenset[int] = frozenset()
    """The tokens that end the assistant's turn in its chats."""

    def joined(self, other: "Survey") -> "Survey":
        return Survey(
            self.rows + other.rows,
            self.checksum + other.checksum,
            max(self.longest, other.longest),
            self.overlong + other.overlong,
            self.end_ids | other.end_ids,
        )


class BatchInput:
    def __init__(self, config: GenerateConfig, origin: Pretrained, tokenizer: Tokenizer, date: datetime.date) -> None:
        """`date` is for a chat template that writes it."""
        data = config.prompt_keys()
        self._source = config.data.input
        for name in source_names(self._source, "data.input"):
            path = Path(name).expanduser()
            is_pipe = path.is_fifo() or path.is_char_device()
            require(not is_pipe, f"data.input={name} is read twice, so it cannot be a pipe. Save it to a file.")
        self._is_multimodal = origin.is_multimodal
        self._renderer = ChatRenderer(tokenizer, read_chat_template(data), data.chat_template_kwargs, date)
        self._room = origin.config.max_positions - (config.rollout.max_new_tokens or 1)
        require(self._room > 0, "The model's context leaves no room for a prompt. Lower rollout.max_new_tokens.")
        self._limit = min(self._room, data.max_prompt_tokens or self._room)
        if data.overlong == "drop":
            # Every row must stay in the output. So a long one is cut to one token too many, and known by that.
            self._room = self._limit + 1
            data = replace(data, overlong="cut_right", max_prompt_tokens=None)
        self._data = data
        self._cut = 0

    def survey(self, ranks: Axis) -> Survey:
        """Checks every row, so that no mistake shows only after hours. All ranks call this, and share the work."""
        rows = checksum = longest = 0
        self._cut = 0
        with sharing_errors(ranks):
            for row in self.rows(lambda number: number // TABLE_ROWS % ranks.size == ranks.rank):
                ids = np.empty(0, np.int32) if row.ids is None else row.ids
                text = json.dumps([row.number, row.columns])
                checksum += xxhash.xxh3_128_intdigest(text.encode() + ids.tobytes())
                longest = max(longest, len(ids))
                rows += 1
        end_ids = frozenset(self._renderer.end_ids())
        found = Survey()
        for share in ranks.gather_objects(Survey(rows, checksum, longest, self._cut, end_ids)):
            found = found.joined(share)
        require(found.rows, f"data.input={self._source} has no rows.")
        return found

    def rows(self, is_wanted: Callable[[int], bool]) -> Iterator[InputRow]:
        """`is_wanted` is asked about each row's number once, in order. Only the wanted rows are tokenised."""
        renames = Renames(self._data.columns, self._is_multimodal)
        first = 0
        for table in filter(len, stream_tables(self._source, TABLE_ROWS)):
            heartbeat.beat()
            renamed = renames.apply(table)
            if places := [place for place in range(len(table)) if is_wanted(first + place)]:
                yield from self._prompts_of(table, _some_rows(renamed, places), places, first)
            first += len(table)
        renames.require_all_used()

    def _prompts_of(self, table: Table, renamed: Table, places: Sequence[int], first: int) -> Iterator[InputRow]:
        prompts = PromptSet([renamed], self._renderer.tokenizer, self._data, self._room, self._renderer)
        is_dropped = prompts.lengths > self._limit
        self._cut += max(prompts.cut, int(is_dropped.sum()))
        for index, place in enumerate(places):
            prompt = prompts[index]
            columns = _as_json(table.row_as_given(place))
            ids = None if is_dropped[index] else prompt.ids
            yield InputRow(first + place, columns, ids, not isinstance(prompt.content, str), opens_turn(prompt.content))


def _as_json(value: Any) -> Any:
    """What JSON lacks becomes text, such as Parquet's dates, bytes and NaN."""
    if isinstance(value, dict):
        return {_as_json(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _some_rows(table: Table, places: Sequence[int]) -> Table:
    columns = {name: [values[place] for place in places] for name, values in table.columns.items()}
    return replace(table, columns=columns, numbers=[table.numbers[place] for place in places])
