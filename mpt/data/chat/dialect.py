"""The form in which one template wants its messages, where that is not the normalized one."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from mpt.data.chat.messages import Message
from mpt.data.chat.probes import CALL, QUESTION, RESULT, TOOL, VALUE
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

    def translate(self, chat: Chat) -> Chat:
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
                call | {"function": call["function"] | {"arguments": _as_json(call["function"]["arguments"])}}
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

    call_forms = [
        dialect,
        replace(dialect, arguments_as_text=True),
        replace(dialect, omits_empty_content=True),
        replace(dialect, arguments_as_text=True, omits_empty_content=True),
        replace(dialect, calls_in_content="<tool_call>" in source),
    ]
    dialect = next((form for form in call_forms if shows(form, VALUE, [QUESTION, CALL], tools=[TOOL])), dialect)

    # Most templates would print an object as Python does, or not at all.
    result = {"result": RESULT["content"]}
    with_objects = replace(dialect, results_as_objects=True)
    if shows(with_objects, _as_json(result), [QUESTION, CALL, RESULT | {"content": result}], tools=[TOOL]):
        return with_objects
    return dialect


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
