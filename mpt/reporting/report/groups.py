"""Reads a file of samples into groups, in the form that the page shows."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from mpt.config.environment_text import map_text
from mpt.credentials import hide_credentials
from mpt.reporting.report.runs import complete_lines, is_finite_number, json_rows

Json = dict[str, Any]

MAX_TEXT_CHARACTERS = 30_000
# These arrays are most of a file. Inside a JSON string a quote is escaped, so a model's text never matches.
_TOKEN_ARRAY = re.compile(rb'"(prompt_ids|completion_ids|logprobs|loss_mask|parents)": \[([-+.,0-9e ]*+)\]')


def read_groups(path: Path) -> dict[str, list[list[Json]]]:
    """The rows of each group, by the name of their evaluation set. Each token array is replaced by its length."""
    sets: dict[str, dict[str, list[Json]]] = defaultdict(lambda: defaultdict(list))
    for row in json_rows(_TOKEN_ARRAY.sub(_as_length, line) for line in complete_lines(path)):
        if "prompt" in row and "completion" in row:
            sets[str(row.get("set", ""))][str(row.get("group"))].append(row)
    return {name: list(groups.values()) for name, groups in sets.items()}


def shown_group(rows: list[Json]) -> Json:
    """The messages and columns that all samples share are held once."""
    rows = _without_credentials(rows)
    chats = [_chat(row) for row in rows]
    shared = _shared_length(chats, _as_chat(rows[0]["prompt"]))
    columns = [_mapping(row.get("columns")) for row in rows]
    common = {name: text for name, text in columns[0].items() if all(each.get(name) == text for each in columns)}
    samples = []
    for row, chat, own_columns in zip(rows, chats, columns, strict=True):
        details = {name: text for name, text in own_columns.items() if name not in common}
        samples.append(
            {
                "messages": [_shown_message(message) for message in chat[shared:]],
                "reward": _number(row.get("reward")),
                "advantage": _number(row.get("advantage")),
                "terms": _numbers(row.get("rewards")),
                "metrics": _numbers(row.get("metrics")),
                "length": _number(row.get("completion_ids")),
                "end": _text(row.get("finish_reason")),
                "columns": _texts(details | _mapping(row.get("extras"))),
            }
        )
    prompt = [_shown_message(message) for message in chats[0][:shared]]
    names = {"group": _text(rows[0].get("group")), "dataSource": _text(rows[0].get("source"))}
    return names | {"prompt": prompt, "columns": _texts(common), "samples": samples}


def rewards_of(rows: list[Json]) -> list[float]:
    return [row["reward"] for row in rows if is_finite_number(row.get("reward"))]


def page_json(value: Any) -> str:
    """JSON without a `<`, so that no text can end the element that holds it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _without_credentials(rows: list[Json]) -> list[Json]:
    """A search reads the whole environment, so one over all texts first shows whether any has to change."""
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    map_text(rows, collect)
    joined = "\n".join(texts)
    return rows if hide_credentials(joined) == joined else map_text(rows, hide_credentials)


def _as_length(match: re.Match[bytes]) -> bytes:
    return b'"%s": %d' % (match[1], match[2].count(b",") + 1 if match[2] else 0)


def _as_chat(prompt: Any) -> list[Any]:
    return prompt if isinstance(prompt, list) else [{"role": "prompt", "content": prompt}]


def _chat(row: Json) -> list[Any]:
    """An episode's row has its whole chat."""
    if isinstance(row.get("messages"), list):
        return row["messages"]
    turns = row.get("turns")
    answer = turns if isinstance(turns, list) else [{"role": "assistant", "content": row["completion"]}]
    return [*_as_chat(row["prompt"]), *answer]


def _shared_length(chats: list[list[Any]], prompt: list[Any]) -> int:
    """How many messages all chats start with. An answer is not among them, even if all samples gave it."""
    for index, (message, *others) in enumerate(zip(*chats, strict=False)):
        is_answer = _mapping(message).get("role") == "assistant" and prompt[index : index + 1] != [message]
        if is_answer or any(other != message for other in others):
            return index
    return min(map(len, chats))


def _shown_message(message: Any) -> Json:
    fields = message if isinstance(message, dict) else {"content": message}
    shown: Json = {"role": _text(fields.get("role")), "text": _content(fields.get("content"))}
    if name := fields.get("name"):
        shown["name"] = _text(name)
    if reasoning := fields.get("reasoning_content") or fields.get("thinking"):
        shown["reasoning"] = _text(reasoning)
    if isinstance(fields.get("tool_calls"), list):
        functions = [_mapping(_mapping(call).get("function", call)) for call in fields["tool_calls"]]
        shown["calls"] = [f"{_text(each.get('name'))}({_text(each.get('arguments'))})" for each in functions]
    return shown


def _content(content: Any) -> str:
    if isinstance(content, list):
        return _text("".join(_text(_mapping(part).get("text", part)) for part in content))
    return _text(content)


def _text(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= MAX_TEXT_CHARACTERS:
        return text
    kept = MAX_TEXT_CHARACTERS // 2 - 100
    return f"{text[:kept]}\n[... the report leaves out {len(text) - 2 * kept:,} characters ...]\n{text[-kept:]}"


def _texts(values: Json) -> dict[str, str]:
    return {name: _text(value) for name, value in values.items() if value is not None}


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _number(value: Any) -> float | None:
    return float(f"{value:.7g}") if is_finite_number(value) else None


def _numbers(values: Any) -> dict[str, float | None]:
    return {name: _number(value) for name, value in _mapping(values).items()}
