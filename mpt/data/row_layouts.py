"""Reads the chats that ShareGPT and Alpaca files spread over their own columns."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from mpt.data.chat.messages import parsed_json, with_roles
from mpt.data.table import Table
from mpt.data.tokenizer import Chat
from mpt.errors import UsageError

Row = Mapping[str, Any]
_SHAREGPT_COLUMNS = ("conversations", "conversation")
LAYOUT_COLUMNS = {*_SHAREGPT_COLUMNS, "instruction"}
_ANSWER_COLUMNS = ("output", "response")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:.*\}\s*\]\s*$""", re.DOTALL)
CHAT_COLUMNS = ("prompt", "messages", "text", "completion", "chosen", "rejected", *_SHAREGPT_COLUMNS)


class NamingRow:
    """Puts the row's place before a UsageError. It runs for every row, where `contextmanager` is too slow."""

    def __init__(self, table: Table, row: int) -> None:
        self._table = table
        self._row = row

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, UsageError):
            raise UsageError(f"{self._table.where(self._row)}: {error}") from error.__cause__


def has_layout(columns: Collection[str]) -> bool:
    return not LAYOUT_COLUMNS.isdisjoint(columns)


def chat_in_layout(row: Row) -> tuple[Chat, set[str]] | None:
    """The row's chat and the columns that it came from, or None if the row has neither layout."""
    if column := _first_filled(row, _SHAREGPT_COLUMNS):
        chat = message_list(row[column], column)
        used = {column}
    elif row.get("instruction") is not None:
        chat, used = _alpaca_chat(row)
    else:
        return None
    has_system = any(isinstance(message, Mapping) and message.get("role") == "system" for message in chat)
    if row.get("system") and not has_system:
        return [{"role": "system", "content": row["system"]}, *chat], used | {"system"}
    return chat, used


def message_list(value: Any, column: str) -> Chat:
    """Reads a column that can only hold messages. Text in such a column is taken for their JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parsed_json(value, f"the {column} column")
    if not isinstance(value, list):
        raise UsageError(f"{column} must be a list of messages, not {value!r:.60}.")
    return list(map(with_roles, value))


def with_decoded_chats(table: Table) -> Table:
    """Prompts and answers that are the JSON text of a list of messages become that list."""
    columns = dict(table.columns)
    for name in ("prompt", "chosen", "rejected", "completion"):
        cells = columns.get(name, [])
        rows = [row for row, cell in enumerate(cells) if isinstance(cell, str) and _CHAT_AS_TEXT.match(cell)]
        if name == "completion":
            # After a plain prompt, such JSON is what the model is asked to write.
            rows = [row for row in rows if isinstance(columns.get("prompt", cells)[row], list)]
        if not rows:
            continue
        decoded = list(cells)
        for row in rows:
            with NamingRow(table, row):
                decoded[row] = parsed_json(cells[row], f"the {name} column looks like a chat, but")
        columns[name] = decoded
    return replace(table, columns=columns)


def _first_filled(row: Row, columns: tuple[str, ...]) -> str | None:
    return next((name for name in columns if row.get(name) is not None), None)


def _alpaca_chat(row: Row) -> tuple[Chat, set[str]]:
    history = parsed_json(row.get("history") or [], "the history column")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UsageError(f"history must be a list of [question, answer] pairs, not {history!r:.60}.")
    chat: Chat = []
    for question, answer in history:
        chat += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    # Dolly's rows call the input a context.
    extra = "input" if "input" in row else "context"
    texts = [row[name] for name in ("instruction", extra) if row.get(name) not in (None, "")]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"instruction and {extra} must be text, not {texts!r:.60}.")
    chat.append({"role": "user", "content": "\n\n".join(texts)})

    used = {"instruction", extra, "history"}
    if column := _first_filled(row, _ANSWER_COLUMNS):
        chat.append({"role": "assistant", "content": row[column]})
        used.add(column)
    return chat, used
