"""The form in which one template wants its messages, where that is not the normalized one."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from mpt.data.chat.messages import Message
from mpt.data.chat.probes import CALL, CALL_ID, QUESTION, RESULT, SYSTEM, TOOL, VALUE, tool_call
from mpt.data.tokenizer import Chat


@dataclass(frozen=True)
class Dialect:
    knows_developer: bool = False
    content_as_parts: bool = False
    arguments_as_text: bool = False
    omits_empty_content: bool = False
    """Beside tool calls."""
    calls_in_content: bool = False
    """The template asks the model for <tool_call> tags, but expects to find them written out."""
    results_as_objects: bool = False
    one_instruction: bool = False
    """The template takes only one system or developer message, so those that open a chat are joined."""
    short_call_ids: bool = False
    """Each call and each result needs an id of nine characters."""

    def translate(self, chat: Chat) -> Chat:
        if self.one_instruction:
            chat = _with_one_instruction(chat)
        if self.short_call_ids:
            chat = _with_short_call_ids(chat)
        return [self._translated(message) for message in chat]

    def _translated(self, message: Message) -> Message:
        message = dict(message)
        if message["role"] == "developer" and not self.knows_developer:
            message["role"] = "system"
        if not (isinstance(message["content"], str) or self.results_as_objects):
            message["content"] = _as_json(message["content"])
        if "tool_calls" in message:
            self._translate_calls(message)
        if self.content_as_parts and isinstance(message.get("content"), str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _translate_calls(self, message: Message) -> None:
        if self.calls_in_content:
            calls = [f"<tool_call>\n{_as_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if self.arguments_as_text:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": _as_text(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        if self.omits_empty_content and not message["content"]:
            del message["content"]


def find_dialect(source: str, attempt: Callable[..., str]) -> Dialect:
    """`attempt` renders messages as they are, and gives an empty text if the template refuses them."""

    def shows(dialect: Dialect, text: str, chat: Chat, **options: object) -> bool:
        return text in attempt(dialect.translate(chat), **options)

    dialect = Dialect(knows_developer=re.search(r"""["']developer["']""", source) is not None)

    with_parts = replace(dialect, content_as_parts=True)
    question = QUESTION["content"]
    if not shows(dialect, question, [QUESTION]) and shows(with_parts, question, [QUESTION]):
        dialect = with_parts

    instructions = [SYSTEM, {"role": "developer", "content": VALUE}, QUESTION]
    both = attempt(dialect.translate(instructions), add_generation_prompt=True)
    dialect = replace(dialect, one_instruction=not (SYSTEM["content"] in both and VALUE in both))

    call_forms = [
        dialect,
        replace(dialect, arguments_as_text=True),
        replace(dialect, omits_empty_content=True),
        replace(dialect, arguments_as_text=True, omits_empty_content=True),
        replace(dialect, calls_in_content="<tool_call>" in source),
    ]
    dialect = next((form for form in call_forms if shows(form, VALUE, [QUESTION, CALL], tools=[TOOL])), dialect)

    long_id = [QUESTION, CALL | {"tool_calls": [tool_call(VALUE, "call_with_a_long_id")]}]
    if shows(dialect, VALUE, [QUESTION, CALL], tools=[TOOL]) and not shows(dialect, VALUE, long_id, tools=[TOOL]):
        dialect = replace(dialect, short_call_ids=True)

    # Most templates would print an object as Python does, or not at all.
    result = {"result": RESULT["content"]}
    with_objects = replace(dialect, results_as_objects=True)
    if shows(with_objects, _as_json(result), [QUESTION, CALL, RESULT | {"content": result}], tools=[TOOL]):
        return with_objects
    return dialect


def _with_one_instruction(chat: Chat) -> Chat:
    opening = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), chat))
    if len(opening) < 2:
        return chat
    return [opening[0] | {"content": "\n\n".join(message["content"] for message in opening)}, *chat[len(opening) :]]


def _with_short_call_ids(chat: Chat) -> Chat:
    """Ids that fit stay. The others are numbered in order, and a result without one answers the oldest open call."""
    changed: Chat = []
    numbers, new_ids = itertools.count(), dict[str, str]()
    open_calls: list[str] = []

    def short_id(given: object) -> str:
        if isinstance(given, str) and len(given) == len(CALL_ID):
            return given
        new_ids[str(given)] = f"call{next(numbers):05}"
        return new_ids[str(given)]

    for message in chat:
        if "tool_calls" in message:
            calls = [call | {"id": short_id(call.get("id"))} for call in message["tool_calls"]]
            message, open_calls = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            oldest = open_calls.pop(0) if open_calls else None
            known = oldest if given is None else new_ids.get(str(given), given)
            message = message | {"tool_call_id": short_id(known)}
        changed.append(message)
    return changed


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else _as_json(value)


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
