"""Finds the parts of a chat that a template leaves out.

A chat's outline has its roles and fields, with a mark in the place of each text. A part is lost if its mark is missing
from the rendered outline. Most chats share their outline with many others, so this costs few renderings.
"""

import re
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import xxhash

from mpt.data.chat.marks import PREFIX, mark
from mpt.data.chat.messages import THINK_CLOSE, THINK_OPEN, Message, with_reasoning
from mpt.data.chat.probes import CALL_ID, TOOL_NAME, tool_call
from mpt.data.chat.template import Arguments, ChatTemplate, TemplateRefusal
from mpt.data.tokenizer import Chat

TEXT, REASONING, CALL_TEXT, TOOL_CALL = "text", "reasoning", "text beside tool calls", "tool call"
_THINK_TAGS = re.compile(f"({THINK_OPEN}|{THINK_CLOSE})")
_MARK = re.compile(rf"{PREFIX}part(\d+)z0z")
# Long chats seldom share an outline, and theirs would fill the memory.
_MAX_CACHED_MESSAGES = 64
_MAX_CACHED_OUTLINES = 4096


class Part(NamedTuple):
    message: int
    kind: str


class Coverage(NamedTuple):
    lost: tuple[Part, ...]
    untagged: frozenset[int]
    """The messages that the template writes wholly outside its generation tags."""


_known: WeakKeyDictionary[ChatTemplate, dict[bytes, Coverage]] = WeakKeyDictionary()


def coverage_of(template: ChatTemplate, chat: Chat, arguments: Arguments, *, as_prompt: bool = False) -> Coverage:
    """Of the chat with its last turn closed or, with `as_prompt`, with the generation prompt after it."""
    outline, parts = _outline_of(chat)
    if len(chat) > _MAX_CACHED_MESSAGES:
        return _rendered_coverage(template, outline, parts, arguments, as_prompt)
    switches = {name: name == "tools" or value for name, value in arguments.items()}
    key = xxhash.xxh3_128_digest(ascii((outline, switches, as_prompt)).encode())
    known = _known.setdefault(template, {})
    if (coverage := known.get(key)) is None:
        if len(known) >= _MAX_CACHED_OUTLINES:
            known.clear()
        coverage = known[key] = _rendered_coverage(template, outline, parts, arguments, as_prompt)
    return coverage


def _outline_of(chat: Chat) -> tuple[Chat, list[Part]]:
    """The outline, and the part that each of its marks stands for."""
    outline: Chat = []
    parts: list[Part] = []

    def new_mark(kind: str) -> str:
        parts.append(Part(len(outline), kind))
        return mark(f"part{len(parts) - 1}")

    for message in chat:
        outlined: Message = {"role": message["role"], "content": _outlined_content(message, new_mark)}
        if "reasoning_content" in message:
            outlined = with_reasoning(outlined, new_mark(REASONING))
        if "tool_calls" in message:
            outlined["tool_calls"] = [_outlined_call(call, new_mark(TOOL_CALL)) for call in message["tool_calls"]]
        if message["role"] == "tool":
            outlined |= {"name": TOOL_NAME, "tool_call_id": CALL_ID}
        outline.append(outlined)
    return outline, parts


def _outlined_call(call: Message, own_mark: str) -> Message:
    outlined = tool_call(own_mark)
    if not isinstance(call["function"]["arguments"], dict):
        outlined["function"]["arguments"] = own_mark
    return outlined


def _outlined_content(message: Message, new_mark: Callable[[str], str]) -> str:
    content = str(message["content"])
    kind = CALL_TEXT if "tool_calls" in message else TEXT
    if message["role"] != "assistant" or THINK_CLOSE not in content:
        return new_mark(kind) if content.strip() else ""
    # Templates cut the content at these tags, so the tags stay and each piece between them gets a mark.
    pieces = _THINK_TAGS.split(content)
    last_close = max(index for index, piece in enumerate(pieces) if piece == THINK_CLOSE)
    for index in range(0, len(pieces), 2):
        pieces[index] = new_mark(REASONING if index < last_close else kind) if pieces[index].strip() else ""
    return "".join(pieces)


def _rendered_coverage(
    template: ChatTemplate, outline: Chat, parts: list[Part], arguments: Arguments, as_prompt: bool
) -> Coverage:
    try:
        pieces = (
            [template.render_prompt(outline, arguments)] if as_prompt else template.render_tagged(outline, arguments)
        )
    except TemplateRefusal:
        # The chat itself is rendered too, which gives the template's objection with the user's own text.
        return Coverage((), frozenset())
    outside, inside = ({int(number) for number in _MARK.findall("".join(pieces[side::2]))} for side in (0, 1))
    lost = tuple(part for number, part in enumerate(parts) if number not in outside and number not in inside)
    untagged = {parts[number].message for number in outside} - {parts[number].message for number in inside}
    return Coverage(lost, frozenset(untagged if template.has_tags else ()))
