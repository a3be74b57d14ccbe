"""The prompts of a run: checked, tokenised and put in order before the first step."""

import functools
import hashlib
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mpt.config.data import DataConfig
from mpt.data.chat.messages import is_blank, normalized_chat, with_roles, with_system
from mpt.data.chat.renderer import TEMPLATE_COLUMNS, ChatRenderer
from mpt.data.long_text import BATCH_CHARACTERS, token_count
from mpt.data.prompt_encoder import PromptEncoder, RenderedPrompt
from mpt.data.readers import read_tables
from mpt.data.row_layouts import CHAT_COLUMNS, NamingRow, chat_in_layout, has_layout, message_list
from mpt.data.sources import SourceCollector, Sources
from mpt.data.stored_rows import has_rows, read_row, store_rows
from mpt.data.table import Renames, Table
from mpt.data.token_cache import TokenisedSet
from mpt.data.tokenizer import Chat, Tokenizer
from mpt.errors import UsageError, require

ENVIRONMENT_COLUMN = "environment"
_BATCH_ROWS = 1024
# An environment completes an empty prompt only when an episode starts. Until then, this is rendered in its place.
_FROM_ENVIRONMENT = "(what the environment's reset returns)"


@dataclass
class Prompt:
    content: str | Chat
    """As in the data, also when `ids` were cut."""
    ids: np.ndarray
    columns: dict[str, Any]
    template_row: Mapping[str, Any] = field(default_factory=dict)
    """The tools and arguments with which a chat was rendered."""
    source: str = ""
    """The name of the data source that the row belongs to, or nothing."""


class ToolUser(Protocol):
    """What the prompts must know about a run's tools and environments."""

    @property
    def has_environments(self) -> bool: ...

    def schemas_for(self, environment: Any) -> list[dict[str, Any]]: ...


class PromptSet:
    def __init__(
        self,
        tables: list[Table],
        tokenizer: Tokenizer,
        config: DataConfig,
        max_tokens: int,
        renderer: ChatRenderer | None = None,
        agent: ToolUser | None = None,
        tokenised: TokenisedSet | None = None,
    ) -> None:
        """The tables have had `data.columns` applied. With an `agent`, each prompt is a chat that shows its tools.

        `tokenised` spares the tokenising. It is from a set that was made with the same arguments. If it has the
        rows too, no tables are needed.
        """
        if max_tokens < 1:
            raise UsageError("The model's context leaves no room for a prompt. Lower rollout.max_new_tokens.")
        is_cut = config.overlong.startswith("cut")
        require(not (agent and is_cut), "Tools need whole messages, so set data.overlong to error or drop.")
        self._agent = agent
        self._has_environments = bool(agent and agent.has_environments)
        self._as_chat = config.makes_chats or agent is not None
        self._system = config.system
        self.dropped = 0
        self.cut = 0
        self.unused: Counter[str] = Counter()
        """What the model never reads, with the number of rows that have it."""
        self._asked_limit = config.max_prompt_tokens
        self._limit = min(max_tokens, config.max_prompt_tokens or max_tokens)
        self._contents: list[str | Chat] = []
        self._columns: dict[str, list[Any]] = {}
        self._prompt_columns = set(TEMPLATE_COLUMNS)
        self._template_rows: dict[int, dict[str, Any]] = {}
        encoder = PromptEncoder(tokenizer, config, renderer)
        decoded = [encoder.renderer.with_decoded_chats(table) for table in tables if len(table)]
        # Reward functions get the rows as they were read, and only the template gets them without padding.
        unpadded = [encoder.renderer.without_padding(table, *CHAT_COLUMNS) for table in decoded]
        self._arrays = tokenised.arrays if tokenised else self._tokenise(unpadded, encoder)
        self._tokens, self._offsets = self._arrays["tokens"], self._arrays["offsets"]
        sources = SourceCollector()
        for number, table in enumerate(decoded):
            kept = self._arrays[f"rows of table {number}"].tolist()
            self._add(table, unpadded[number], kept)
            sources.add(table, kept)
        self.sources = sources.result()
        if tokenised:
            facts = tokenised.facts
            self.dropped, self.cut, self.unused = facts["dropped"], facts["cut"], Counter(facts["unused"])
            self.fingerprint = facts["fingerprint"]
            self.sources, self.other_columns = Sources.of(tokenised), facts["other_columns"]
        if not len(self):
            cause = f"all {self.dropped} are over {self._limit} tokens" if self.dropped else "there are no rows"
            raise UsageError(f"No prompts in {', '.join(table.name for table in tables)}: {cause}.")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Prompt:
        index = range(len(self))[index]
        ids = np.array(self._tokens[self._offsets[index] : self._offsets[index + 1]], dtype=np.int32)
        content, columns, template_row = read_row(self._arrays, index) if has_rows(self._arrays) else self._row(index)
        return Prompt(content, ids, columns, template_row, self.sources.name_of(index))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._offsets)

    @functools.cached_property
    def other_columns(self) -> list[str]:
        """Those that have no part in any prompt."""
        return [str(name) for name in self._columns if name not in self._prompt_columns]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with any prompt, token or column value, but not with the path, the format or the process."""
        digest = hashlib.sha256(self._tokens.data)
        digest.update(self._offsets.data)
        for name, values in [("", self._contents), *sorted(self._columns.items(), key=lambda item: str(item[0]))]:
            for start in range(0, len(self), _BATCH_ROWS):
                batch = [name, values[start : start + _BATCH_ROWS]]
                digest.update(json.dumps(batch, default=_stable_form, skipkeys=True).encode())
        return digest.hexdigest()

    def tokenised(self, with_rows: bool = False) -> TokenisedSet:
        facts = {"dropped": self.dropped, "cut": self.cut, "unused": dict(self.unused), "fingerprint": self.fingerprint}
        rows = store_rows(map(self._row, range(len(self)))) if with_rows else {}
        return self.sources.added_to(TokenisedSet(self._arrays | rows, facts | {"other_columns": self.other_columns}))

    def _row(self, index: int) -> tuple[str | Chat, dict[str, Any], dict[str, Any]]:
        columns = {name: values[index] for name, values in self._columns.items()}
        return self._contents[index], columns, self._template_rows.get(index, {})

    def _tokenise(self, tables: list[Table], encoder: PromptEncoder) -> dict[str, np.ndarray]:
        """The tokens, where each prompt starts in them, and the rows of each table that are kept."""
        # All ids lie in one array: a million small ones would cost more than their tokens.
        tokens, offsets = array("i"), array("q", [0])
        arrays = {"tokens": tokens, "offsets": offsets}
        for number, table in enumerate(tables):
            kept = arrays[f"rows of table {number}"] = array("q")
            for row, ids in self._fitting_ids(table, encoder):
                kept.append(row)
                tokens.extend(ids)
                offsets.append(len(tokens))
        return {name: np.frombuffer(values, values.typecode) for name, values in arrays.items()}

    def _add(self, table: Table, unpadded: Table, kept: list[int]) -> None:
        contents, columns = self._split_off_prompts(table)
        first = len(self._contents)
        if unpadded.columns.keys() & set(TEMPLATE_COLUMNS):
            self._template_rows |= {index: _template_row(unpadded, row) for index, row in enumerate(kept, first)}
        self._columns |= {name: [None] * first for name in columns if name not in self._columns}
        for name, values in self._columns.items():
            values += [columns[name][row] for row in kept] if name in columns else [None] * len(kept)
        self._contents += [with_system(contents[row], self._system) for row in kept]

    def _split_off_prompts(self, table: Table) -> tuple[list[Any], dict[str, list[Any]]]:
        columns = dict(table.columns)
        name = next((name for name in ("prompt", "text") if name in columns), None)
        # The columns of a whole chat stay, so that a reward function can see the answer that is left out.
        sources: set[str] = set()
        if name:
            contents = columns.pop(name)
        elif self._has_environments and "messages" not in columns and not has_layout(columns):
            contents = [""] * len(table)
        else:
            contents, sources = _questions_of_chats(table)
        if self._has_environments:
            contents = ["" if each is None else each for each in contents]
        self._prompt_columns |= sources
        if self._as_chat:
            contents = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in contents]
        return [list(map(with_roles, each)) if isinstance(each, list) else each for each in contents], columns

    def _fitting_ids(self, table: Table, encoder: PromptEncoder) -> Iterator[tuple[int, list[int]]]:
        for batch in self._batches(table, encoder):
            for (row, prompt), ids in zip(batch.items(), encoder.encode(list(batch.values())), strict=True):
                with NamingRow(table, row):
                    fitted = self._fit(ids, prompt, encoder)
                if fitted:
                    yield row, fitted

    def _batches(self, table: Table, encoder: PromptEncoder) -> Iterator[dict[int, RenderedPrompt]]:
        batch: dict[int, RenderedPrompt] = {}
        characters = 0
        for row, content in enumerate(self._split_off_prompts(table)[0]):
            with NamingRow(table, row):
                require(not isinstance(content, str) or content.strip(), "the prompt is empty.")
                if self._has_environments and is_blank(chat := normalized_chat(content)):
                    content = [*chat[:-1], {"role": "user", "content": _FROM_ENVIRONMENT}]
                if self._system:
                    require(content is not None and not is_blank(normalized_chat(content)), "the prompt is empty.")
                    content = with_system(content, self._system)
                prompt = batch[row] = encoder.render(content, self._row_with_tools(table, row), self._limit)
            if prompt.conversation:
                self.unused.update(prompt.conversation.unused)
            characters += len(prompt.text)
            if len(batch) == _BATCH_ROWS or characters > BATCH_CHARACTERS or row == len(table) - 1:
                yield batch
                batch, characters = {}, 0

    def _row_with_tools(self, table: Table, row: int) -> dict[str, Any]:
        template_row = _template_row(table, row)
        if self._agent is None:
            return template_row
        if template_row.get("tools"):
            self.unused["the column 'tools', since the model is shown the tools that it can run"] += 1
        environment = table.columns[ENVIRONMENT_COLUMN][row] if ENVIRONMENT_COLUMN in table.columns else None
        return template_row | {"tools": self._agent.schemas_for(environment)}

    def _fit(self, ids: list[int], prompt: RenderedPrompt, encoder: PromptEncoder) -> list[int] | None:
        opening = [] if prompt.conversation else encoder.tokenizer.frame[0]
        require(ids != opening or prompt.text == encoder.tokenizer.ids_to_text(ids), "the prompt has no tokens.")
        if len(ids) <= self._limit:
            return ids
        if encoder.config.overlong == "error":
            by_key = self._limit == self._asked_limit
            raise UsageError(
                f"the prompt has {token_count(len(ids), self._limit)}, over the limit of {self._limit}. "
                f"{'Raise data.max_prompt_tokens' if by_key else 'Lower rollout.max_new_tokens'}, "
                "or set data.overlong to drop, cut_left or cut_right."
            )
        if encoder.config.overlong == "drop":
            self.dropped += 1
            return None
        self.cut += 1
        return encoder.cut(ids, self._limit, prompt)


def load_prompts(source: Any, tokenizer: Tokenizer, config: DataConfig, max_tokens: int) -> PromptSet:
    """From a file, a glob, a hub id or a list of these. `max_tokens` is the room that the model's context leaves."""
    return _lone_set(read_tables(source), tokenizer, config, max_tokens)


def make_prompts(rows: Iterable[Any], tokenizer: Tokenizer, config: DataConfig, max_tokens: int) -> PromptSet:
    """From Python data: strings, message lists or dict rows, or a `datasets.Dataset`."""
    return _lone_set([Table.from_python("prompts", rows, "prompt")], tokenizer, config, max_tokens)


def _lone_set(tables: list[Table], tokenizer: Tokenizer, config: DataConfig, max_tokens: int) -> PromptSet:
    return PromptSet(renamed_tables({"": tables}, config.columns)[""], tokenizer, config, max_tokens)


def renamed_tables(
    sets: Mapping[str, list[Table]],
    columns: Mapping[str, str],
    refuses_media: bool = False,
    others: Iterable[Table] = (),
) -> dict[str, list[Table]]:
    """Applies `data.columns` to the tables of each set. A name is refused if neither they nor `others` have it."""
    renames = Renames(columns, refuses_media)
    renamed = {key: [renames.apply(table) for table in tables] for key, tables in sets.items()}
    if any(len(table) for tables in sets.values() for table in tables):
        renames.require_all_used(others)
    return renamed


def _template_row(table: Table, row: int) -> dict[str, Any]:
    return {name: table.columns[name][row] for name in TEMPLATE_COLUMNS if name in table.columns}


def _questions_of_chats(table: Table) -> tuple[list[Chat], set[str]]:
    """Each row's chat without a last message from the assistant, and the columns that the chats came from."""
    if "messages" not in table.columns and not has_layout(table.columns):
        raise UsageError(
            f"{table.name} has no prompt, text or messages column. Its columns: {list(table.columns)}. "
            "Choose one with data.columns.prompt=NAME."
        )
    questions, sources = [], set[str]()
    for row in range(len(table)):
        cells = {name: values[row] for name, values in table.columns.items()}
        with NamingRow(table, row):
            if cells.get("messages") is not None:
                chat, used = message_list(cells["messages"], "messages"), {"messages"}
            else:
                chat, used = chat_in_layout(cells) or ([], set())
        sources |= used
        is_answered = chat and isinstance(chat[-1], Mapping) and chat[-1].get("role") == "assistant"
        questions.append(chat[:-1] if is_answered else chat)
    return questions, sources


def _stable_form(value: Any) -> Any:
    """What stands for a value that JSON lacks. Set order and addresses differ between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x[0-9a-f]+", "", repr(value))
