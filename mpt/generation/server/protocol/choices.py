"""Writes the replies of the completions and chat APIs from their choices, whole or as a stream of events."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from mpt.data.chat.response_reader import Delta
from mpt.data.chat.response_text import INCOMPLETE
from mpt.generation.server.protocol.fields import Json


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


class ReplyWriter(Protocol):
    """Each method gives the next bytes of the reply. A reply that is not streamed comes whole from `finish`."""

    streams: bool

    def add(self, piece: Json) -> bytes:
        """`piece` is a choice, or in a stream what one has gained."""

    def finish(self, usage: Usage) -> bytes: ...


class ChoiceWriter:
    def __init__(
        self,
        model: str,
        *,
        is_chat: bool,
        streams: bool,
        streams_usage: bool,
        fingerprint: str | None = None,
        prompt_ids: list[int] | None = None,
    ) -> None:
        """`prompt_ids` are written once, beside the choices."""
        self.streams = streams
        self._streams_usage = streams_usage
        chat_kind = "chat.completion.chunk" if streams else "chat.completion"
        self._envelope: Json = {
            "id": new_id("chatcmpl-" if is_chat else "cmpl-"),
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        if fingerprint:
            self._envelope["system_fingerprint"] = fingerprint
        self._opening: Json = {} if prompt_ids is None else {"prompt_token_ids": prompt_ids}
        self._choices: dict[int, bytes] = {}

    def add(self, piece: Json) -> bytes:
        if self.streams:
            opening, self._opening = self._opening, {}
            return self._event({"choices": [piece], **opening})
        # As text, a choice takes a fraction of the memory, and encoding one at a time holds up no other client.
        self._choices[piece["index"]] = json.dumps(piece).encode()
        return b""

    def finish(self, usage: Usage) -> bytes:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if self.streams:
            last = self._event({"choices": [], "usage": counts}) if self._streams_usage else b""
            return last + b"data: [DONE]\n\n"
        envelope = json.dumps(self._envelope | self._opening | {"usage": counts}).encode().removesuffix(b"}")
        choices = b", ".join(self._choices.pop(index) for index in sorted(self._choices))
        return b'%b, "choices": [%b]}' % (envelope, choices)

    def _event(self, fields: Json) -> bytes:
        return f"data: {json.dumps(self._envelope | fields)}\n\n".encode()


def chat_choice(
    index: int, text: Delta, calls: Sequence[Json], finish_reason: str | None, *, streams: bool, is_first: bool = True
) -> Json:
    """`calls` are in normalized form. Those without an id get one."""
    message: Json = {"role": "assistant"} if is_first else {}
    has_no_content = not text.content and (calls or (streams and text.reasoning))
    message["content"] = None if has_no_content else text.content
    if text.reasoning:
        # DeepSeek's clients read the first name, and vLLM's the second.
        message |= {"reasoning_content": text.reasoning, "reasoning": text.reasoning}
    if calls:
        message["tool_calls"] = [
            {**({"index": place} if streams else {}), **_call_as_text(call)} for place, call in enumerate(calls)
        ]
    return {
        "index": index,
        "finish_reason": "tool_calls" if calls and finish_reason == "stop" else finish_reason,
        "logprobs": None,
        "delta" if streams else "message": message,
    }


def message_of(choice: Json) -> Json:
    """In a stream, this is what the message has gained."""
    return choice.get("delta") or choice["message"]


def chat_logprob(text: str, logprob: float | None) -> Json:
    return {"token": text, "logprob": logprob, "bytes": None if INCOMPLETE in text else list(text.encode())}


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def _call_as_text(call: Json) -> Json:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {
        "id": call.get("id") or new_id("call_"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
