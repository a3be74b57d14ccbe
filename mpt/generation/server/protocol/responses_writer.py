"""Translates the pieces of one chat choice into a reply of OpenAI's Responses API, whole or as a stream of events."""

import json
import time
from typing import Any, NamedTuple

from mpt.generation.server.protocol.choices import Usage, message_of, new_id
from mpt.generation.server.protocol.fields import Json
from mpt.generation.server.protocol.requests import ChatRequest
from mpt.generation.server.protocol.responses_request import ResponsesRequest


class _TextKind(NamedTuple):
    """How an item that holds one text is written."""

    id_prefix: str
    item: Json
    part: Json
    event: Json
    """What the events about its text have besides the text."""


_REASONING = _TextKind("rs_", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_MESSAGE = _TextKind(
    "msg_", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}, {"logprobs": []}
)


class ResponsesWriter:
    def __init__(self, model: str, request: ResponsesRequest, chat: ChatRequest) -> None:
        self.streams = chat.stream
        self.id = new_id("resp_")
        self._envelope: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "previous_response_id": request.previous_response_id,
            "parallel_tool_calls": chat.parallel_tool_calls,
            "tool_choice": chat.tool_choice,
            "tools": [{"type": "function", "strict": False, **tool["function"]} for tool in chat.tools],
            "text": {"format": {"type": "text"}},
        }
        self._output: list[Json] = []
        self._open_kind: _TextKind | None = None
        self._open_id = ""
        self._open_texts: list[str] = []
        self._has_message = False
        self._is_cut = False
        self._events: list[bytes] = []
        self._event_count = 0
        started: Json = self._envelope | {"status": "in_progress", "output": [], "usage": None}
        self._emit("created", response=started)
        self._emit("in_progress", response=started)

    def add(self, piece: Json) -> bytes:
        message = message_of(piece)
        if message.get("reasoning_content"):
            self._add_text(_REASONING, message["reasoning_content"])
        calls = message.get("tool_calls", [])
        # An answer that is empty is still an answer. One that was cut in its reasoning has none.
        is_empty_answer = piece["finish_reason"] == "stop" and not self._has_message
        if message["content"] or is_empty_answer:
            self._add_text(_MESSAGE, message["content"] or "")
            self._has_message = True
        for call in calls:
            self._add_call(call)
        self._is_cut = piece["finish_reason"] == "length"
        return self._take_events()

    def finish(self, usage: Usage) -> bytes:
        status = "incomplete" if self._is_cut else "completed"
        self._close_text(status)
        response = self._envelope | {"status": status, "output": self._output}
        if self._is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            # Clients require this field. Reasoning is counted with the other output tokens.
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if not self.streams:
            return json.dumps(response).encode()
        self._emit(status, response=response)
        return self._take_events()

    def _add_text(self, kind: _TextKind, text: str) -> None:
        if kind is not self._open_kind:
            self._close_text("completed")
            self._open_kind, self._open_id = kind, new_id(kind.id_prefix)
            self._open_item(kind.item | {"id": self._open_id, "content": []})
            self._emit("content_part.added", **self._text_place(), part=kind.part | {"text": ""})
        self._open_texts.append(text)
        self._emit(f"{kind.part['type']}.delta", **self._text_place(), **kind.event, delta=text)

    def _close_text(self, status: str) -> None:
        kind = self._open_kind
        if kind is None:
            return
        text = "".join(self._open_texts)
        part = kind.part | {"text": text}
        self._emit(f"{kind.part['type']}.done", **self._text_place(), **kind.event, text=text)
        self._emit("content_part.done", **self._text_place(), part=part)
        self._close_item(kind.item | {"id": self._open_id, "content": [part], "status": status})
        self._open_kind, self._open_texts = None, []

    def _add_call(self, call: Json) -> None:
        self._close_text("completed")
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        item = {"type": "function_call", "id": new_id("fc_"), "call_id": call["id"], "name": name}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        self._open_item(item | {"arguments": ""})
        self._emit("function_call_arguments.delta", **place, delta=arguments)
        self._emit("function_call_arguments.done", **place, name=name, arguments=arguments)
        self._close_item(item | {"arguments": arguments, "status": "completed"})

    def _open_item(self, item: Json) -> None:
        self._emit("output_item.added", output_index=len(self._output), item=item | {"status": "in_progress"})

    def _close_item(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _text_place(self) -> Json:
        return {"item_id": self._open_id, "output_index": len(self._output), "content_index": 0}

    def _emit(self, kind: str, /, **fields: Any) -> None:
        if self.streams:
            event = {"type": f"response.{kind}", "sequence_number": self._event_count, **fields}
            self._events.append(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
            self._event_count += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
