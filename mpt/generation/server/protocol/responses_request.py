"""Translates a request of OpenAI's Responses API into a chat request."""

from typing import Any

from pydantic import Field

from mpt.data.tokenizer import Chat
from mpt.errors import require
from mpt.generation.server.protocol.fields import Fields, Json, unsupported
from mpt.generation.server.protocol.requests import MAX_COUNT, Function, Tool

# mpt does not implement these. Each is accepted at the values that ask for what mpt does anyway.
_NEUTRAL: dict[str, list[Any]] = {
    "background": [False],
    "truncation": ["disabled"],
    "context_management": [[]],
    "top_logprobs": [0],
    "n": [1],
    "logprobs": [False],
    "return_token_ids": [False],
}
# The chat request has these under another name, or they would be mistaken for its own.
_CHAT_ONLY = ("messages", "max_tokens", "max_completion_tokens")
# Reasoning is always returned as plain text, which is all that a later request needs.
_INCLUDED_ANYWAY = "reasoning.encrypted_content"


class Item(Fields):
    type: str = "message"


class MessageItem(Fields):
    role: str
    content: str | list[Any]


class CallItem(Fields):
    call_id: str
    name: str
    arguments: str


class ResultItem(Fields):
    call_id: str
    output: str | list[Any]


class ReasoningItem(Fields):
    content: list[Any] = Field(default_factory=list)
    summary: list[Any] = Field(default_factory=list)


class TextPart(Fields):
    text: str


class ResponsesRequest(Fields):
    """The fields that need translating. All others go to the chat request as they are, which checks them."""

    input: str | list[Any] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Any] = Field(default_factory=list)
    max_output_tokens: int | None = Field(None, ge=1, le=MAX_COUNT)
    text: dict[Any, Any] = Field(default_factory=dict)
    reasoning: dict[Any, Any] = Field(default_factory=dict)
    include: list[Any] = Field(default_factory=list)

    def messages(self) -> Chat:
        """Those of `input`. The items that one turn of the assistant gave are one message again."""
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        chat: Chat = []
        for index, item in enumerate(self.input):
            _add_item(chat, item, f"input[{index}]")
        return chat

    def chat_body(self, values: Json, messages: Chat) -> Json:
        """`values` is the body that this was read from. `messages` is the whole chat, without the instructions."""
        require(messages, "input is required.")
        self._refuse_unsupported(values)
        translated = {*type(self).model_fields, *_NEUTRAL}
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return {
            "reasoning_effort": self.reasoning.get("effort"),
            "verbosity": self.text.get("verbosity"),
            **{name: value for name, value in values.items() if name not in translated},
            "messages": [*instructions, *messages],
            "tools": [_chat_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            "max_completion_tokens": self.max_output_tokens,
        }

    def _refuse_unsupported(self, values: Json) -> None:
        for name in (*_NEUTRAL, *_CHAT_ONLY):
            if values.get(name) not in (None, *_NEUTRAL.get(name, ())):
                raise unsupported(name, values[name], _NEUTRAL.get(name))
        if self.text.get("format") not in (None, {"type": "text"}):
            raise unsupported("text.format", self.text["format"], [{"type": "text"}])
        for included in self.include:
            if included != _INCLUDED_ANYWAY:
                raise unsupported("include", included, [_INCLUDED_ANYWAY])


def _chat_tool(given: Any, where: str) -> Json:
    kind = Tool.read(given, where).type
    return {"type": kind, "function": dict(Function.read(given, where)) if kind == "function" else None}


def _add_item(chat: Chat, item: Any, where: str) -> None:
    kind = Item.read(item, where).type
    if kind == "message":
        message = MessageItem.read(item, where)
        content = _text_of(message.content, f"{where}.content")
        if message.role == "assistant":
            _assistant_turn(chat, lacking="content")["content"] = content
        else:
            chat.append({"role": message.role, "content": content})
    elif kind == "function_call":
        call = CallItem.read(item, where)
        function = {"name": call.name, "arguments": call.arguments}
        calls = _assistant_turn(chat).setdefault("tool_calls", [])
        calls.append({"type": "function", "id": call.call_id, "function": function})
    elif kind == "function_call_output":
        result = ResultItem.read(item, where)
        content = _text_of(result.output, f"{where}.output")
        chat.append({"role": "tool", "tool_call_id": result.call_id, "content": content})
    elif kind == "reasoning":
        reasoning = ReasoningItem.read(item, where)
        if text := _text_of(reasoning.content or reasoning.summary, f"{where}.content"):
            chat.append({"role": "assistant", "content": "", "reasoning_content": text})
    else:
        raise unsupported(f"{where}.type", kind, ["message", "function_call", "function_call_output", "reasoning"])


def _assistant_turn(chat: Chat, lacking: str = "") -> Json:
    """The last message if it is the assistant's and has nothing in the field `lacking`, or else a new one."""
    if not (chat and chat[-1]["role"] == "assistant") or chat[-1].get(lacking):
        chat.append({"role": "assistant", "content": ""})
    return chat[-1]


def _text_of(content: str | list[Any], where: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        kind = Item.read(part, f"{where}[{index}]").type
        if not kind.endswith("text"):
            raise unsupported(f"{where}[{index}].type", kind, ["input_text", "output_text"])
        texts.append(TextPart.read(part, f"{where}[{index}]").text)
    return "".join(texts)
