"""Checks messages and gives them one form, whichever file, client or library they came from."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from mpt.data.json_text import decode_json
from mpt.data.tokenizer import Chat
from mpt.errors import UsageError, require

Message = dict[str, Any]
MAX_MESSAGES = 10_000
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


def normalized_chat(messages: Any, what: str = "the prompt") -> Chat:
    """New messages, in which content is a string, a call's arguments are an object, and no field is None.

    Only a tool's result may be other JSON than a string.
    """
    if not isinstance(messages, list):
        raise UsageError(f"{what} must be a string or a list of messages, not {messages!r:.60}.")
    require(len(messages) <= MAX_MESSAGES, f"{what} has {len(messages):,} messages; the limit is {MAX_MESSAGES:,}.")
    chat = []
    for number, message in enumerate(messages, 1):
        try:
            chat.append(_normalized_message(message))
        except UsageError as error:
            raise UsageError(f"message {number} {error}") from None
    return chat


def is_blank(chat: Chat) -> bool:
    return not any(str(message["content"]).strip() or "tool_calls" in message for message in chat)


def opens_turn(prompt: str | Chat) -> bool:
    """Whether what is generated starts a message of its own, instead of continuing the prompt's text."""
    return not isinstance(prompt, str) and _normalized_message(prompt[-1])["role"] != "assistant"


def with_roles(message: Any) -> Any:
    """A ShareGPT message, which has `from` and `value`, with `role` and `content` instead. Others stay as they are."""
    if not isinstance(message, Mapping) or "role" in message or not isinstance(message.get("from"), str):
        return message
    speaker, value = message["from"], message.get("value")
    others = {name: field for name, field in message.items() if name not in ("from", "value")}
    if speaker == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": value, **others}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value, **others}


def with_system(chat: Any, system: str | None) -> Any:
    """The chat after this system message, unless it has one. What is no chat is left for later checks to refuse."""
    if system is None or not isinstance(chat, list):
        return chat
    roles = [message.get("role") for message in map(with_roles, chat) if isinstance(message, Mapping)]
    return chat if "system" in roles or "developer" in roles else [{"role": "system", "content": system}, *chat]


def with_reasoning(message: Message, reasoning: str | None) -> Message:
    """The message with this reasoning under the names that templates read, or with none."""
    others = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    if reasoning is None:
        return others
    return others | dict.fromkeys(REASONING_FIELDS, reasoning)


def is_continued(start: Message, rest: Message) -> bool:
    """Whether `rest` continues a turn that the assistant had started, as generation would."""
    return start["role"] == rest["role"] == "assistant" and "tool_calls" not in start


def joined_turn(start: Message, rest: Message) -> Message:
    return start | rest | {"content": start["content"] + rest["content"]}


def split_reasoning(message: Message) -> tuple[str, str]:
    """The reasoning and the answer, whether the reasoning has its own field or opens the content."""
    content = message["content"]
    if message.get("reasoning_content") or THINK_CLOSE not in content:
        return message.get("reasoning_content", ""), content
    reasoning, _, answer = content.partition(THINK_CLOSE)
    return re.sub(rf"^\s*{THINK_OPEN}", "", reasoning).strip("\n"), answer.lstrip("\n")


def parsed_json(value: Any, what: str) -> Any:
    """CSV files, and many others, hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return decode_json(value)
    except ValueError as error:
        raise UsageError(f"{what} is not valid JSON ({error}): {value!r:.60}.") from None


def _normalized_message(given: Any) -> Message:
    # The openai client returns pydantic models, which programs pass on as they are.
    fields = with_roles(given.model_dump() if hasattr(given, "model_dump") else given)
    if not isinstance(fields, Mapping) or not isinstance(fields.get("role"), str):
        raise UsageError(f"needs a 'role' and a 'content', but is {given!r:.80}.")
    message = {name: value for name, value in fields.items() if value is not None}

    calls = _normalized_calls(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    if calls:
        require(message["role"] == "assistant", f"has tool calls, but the role {message['role']!r:.40}.")
        message["tool_calls"] = calls

    reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), None)
    content = message.get("content", "" if calls or reasoning or "function_calls" in message else None)
    if isinstance(content, list) and (message["role"] != "tool" or _is_parts(content)):
        content, thought = _joined_parts(content)
        reasoning = reasoning or thought
    is_result = message["role"] == "tool" and isinstance(content, dict | list | int | float)
    if not (isinstance(content, str) or is_result):
        raise UsageError(f"needs text as its 'content', but is {given!r:.80}.")
    message["content"] = content

    if not isinstance(reasoning, str | None):
        raise UsageError(f"needs text as its reasoning, not {reasoning!r:.60}.")
    # Under a name that no template reads, a second reasoning is reported as unused.
    others = {
        f"second {name}": message[name] for name in REASONING_FIELDS if message.get(name) not in (None, "", reasoning)
    }
    return with_reasoning(message | others, reasoning or None)


def _is_parts(content: list[Any]) -> bool:
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return bool(content) and all(isinstance(part, Mapping) and part.get("type") in kinds for part in content)


def _joined_parts(parts: list[Any]) -> tuple[str, str]:
    """The text and the reasoning. Parts are joined with nothing between them, as templates that know parts do."""
    texts, thoughts = [], []
    for part in parts:
        fields = part if isinstance(part, Mapping) else {"text": part}
        kind = fields.get("type") or "text"
        if kind in _TEXT_PARTS and isinstance(fields.get("text"), str):
            texts.append(fields["text"])
        elif kind == "thinking" and isinstance(fields.get("thinking"), str):
            thoughts.append(fields["thinking"])
        else:
            raise UsageError(f"may have only text parts, but has one of type {kind!r:.40}: {part!r:.60}.")
    return "".join(texts), "".join(thoughts)


def _normalized_calls(given: Any) -> list[dict[str, Any]]:
    calls = parsed_json(given, "has a tool call that")
    return [_normalized_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _normalized_call(given: Any) -> dict[str, Any]:
    """OpenAI's form, with its keys in one order, because some templates print the function as it is."""
    call = {name: value for name, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UsageError(f"has a tool call without a name: {given!r:.80}.")
    name, arguments = function["name"], function.get("arguments") or {}
    # A trace may hold a call that the model got wrong, whose arguments then stay as they were written.
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = decode_json(arguments)
    others = {key: value for key, value in call.items() if key not in ("function", "name", "arguments")}
    return {"type": "function", **others, "function": {"name": name, "arguments": arguments}}
