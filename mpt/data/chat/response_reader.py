"""Reads one answer as its tokens arrive. The pieces add up to the whole message, however the tokens are divided."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers.utils import chat_parsing

from mpt.data.chat.messages import REASONING_FIELDS, Message, normalized_chat, with_reasoning
from mpt.data.chat.response_format import CALLS, ResponseFormat
from mpt.data.chat.response_text import BREAK, ResponseDecoder, mended
from mpt.data.json_text import decode_json
from mpt.data.stop_strings import StopCutter

Event = dict[str, Any]
_MALFORMED = "it does not have the form that the instructions give"
_LONG_SPACE = re.compile(r"\s{64}(?=\s)")


@dataclass(frozen=True)
class ParsedResponse:
    message: Message
    """In normalized form, without the end token. Its tool calls have no ids."""
    problem: str | None = None
    """A sentence for the model that says why its tool call could not be read. The content then holds that text."""


class Delta(NamedTuple):
    reasoning: str
    content: str


class _UnreadableCall(Exception):
    """Its text completes "The tool call could not be read: "."""


class _TextField:
    """The content or the reasoning. What `take` has handed out is final."""

    def __init__(self, strips: bool, stop: Sequence[str]) -> None:
        self._strips = strips
        self._cutter = StopCutter(stop)
        self._pieces: list[str] = []
        self._taken = 0
        self._space = ""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> None:
        self._append(self._cutter.add(text))

    def finish(self) -> None:
        self._append(self._cutter.finish())

    def take(self) -> str:
        new = "".join(self._pieces[self._taken :])
        self._taken = len(self._pieces)
        return new

    def _append(self, text: str) -> None:
        if self._strips:
            spaced = self._space + text if self._pieces else text.lstrip()
            text = spaced.rstrip()
            self._space = spaced[len(text) :]
        if text:
            self._pieces.append(text)


class ResponseReader:
    """`ResponseParser.reader` makes one. Calls are read at the end, because one bad call turns them all into text."""

    def __init__(
        self,
        decoder: ResponseDecoder,
        form: ResponseFormat | None,
        hidden: re.Pattern[str],
        *,
        prefill: str = "",
        tools: Any = None,
        stop: Sequence[str] = (),
        opens_turn: bool = True,
    ) -> None:
        """Without a `form`, all text is content. `hidden` matches the tokens that the message leaves out."""
        self._decoder, self._form, self._hidden, self._tools = decoder, form, hidden, tools
        self._parser = form and chat_parsing.ResponseParser(form.up_to_calls, prefix=prefill)
        self._content = _TextField(bool(form and opens_turn and form.strips("content")), stop)
        self._reasoning = _TextField(True, stop)
        self._written: list[str] = []
        self._outside_calls: list[str] = []
        self._call_text = ""

    def add(self, ids: Sequence[int]) -> None:
        self._read(self._decoder.add(ids))

    def take(self) -> Delta:
        """The text that has become final since the last call."""
        return Delta(self._reasoning.take(), self._content.take())

    def finish(self) -> ParsedResponse:
        """After this, `take` gives the rest of the text."""
        self._read(self._decoder.flush())
        calls, problem = [], None
        if self._parser:
            self._route(self._parser.finalize()[1])
            try:
                calls = self._read_calls()
            except _UnreadableCall as error:
                problem = f"The tool call could not be read: {error}."
                self._content.add(self._shown(self._call_text))
            has_answer = calls or self._call_text or self._outside_calls
            if not has_answer and (problem or not self._reasoning.text):
                self._keep_unframed_text()
        self._content.finish()
        self._reasoning.finish()
        message: Message = {"role": "assistant", "content": self._content.text}
        if calls:
            message[CALLS] = calls
        return ParsedResponse(with_reasoning(message, self._reasoning.text or None), problem)

    def _read(self, text: str) -> None:
        if not self._parser:
            self._content.add(self._shown(text))
        elif text:
            self._written.append(text)
            self._route(self._parser.feed(text))

    def _route(self, events: Iterable[Event]) -> None:
        for event in events:
            if event["type"] != "region_chunk":
                if event["type"] == "region_close" and event["field"] == CALLS:
                    self._call_text = "".join(event["value"])
            elif event["field"] in REASONING_FIELDS:
                self._reasoning.add(self._shown(event["text"]))
            elif event["field"] == "content":
                self._outside_calls.append(event["text"])
                self._content.add(self._shown(event["text"]))

    def _keep_unframed_text(self) -> None:
        """A format in which even the content has an opening would drop all the text of a model that ignores it."""
        assert self._form
        if self._form.whole.implicit is None:
            self._content.add(self._shown("".join(self._written)))

    def _read_calls(self) -> list[dict[str, Any]]:
        assert self._form
        marker, end_token = self._form.call_marker, self._form.call_end_token
        if marker:
            self._start_calls_at(marker)
            if marker in "".join(self._outside_calls):
                raise _UnreadableCall(_MALFORMED)
        if not self._call_text:
            if end_token and self._written and self._written[-1].endswith(end_token):
                raise _UnreadableCall(_MALFORMED)
            return []
        events = self._call_events()
        values = [event["value"] for event in events if event["type"] == "region_close" and event["field"] == CALLS]
        calls = [_checked_call(call) for value in values for call in (value if isinstance(value, list) else [value])]
        others = [event for event in events if event["type"] == "region_chunk" and event["field"] != CALLS]
        if not calls or (marker and marker in "".join(event["text"] for event in others)):
            raise _UnreadableCall(_MALFORMED)
        self._route(others)
        return calls

    def _start_calls_at(self, marker: str) -> None:
        """The formats that write calls as Python does also take some ordinary text for the opening of one."""
        before, found, rest = self._call_text.partition(marker)
        if before.strip():
            self._outside_calls.append(before)
            self._content.add(self._shown(before))
            self._call_text = found + rest

    def _call_events(self) -> list[Event]:
        assert self._form
        text = self._call_text
        if self._form.has_tagged_arguments:
            # Some of those expressions take time cubic in a run of whitespace, and a model can write thousands.
            text = _LONG_SPACE.sub(rf"\g<0>{BREAK}", text)
        try:
            parser = chat_parsing.ResponseParser(self._form.whole, prefix="", tools=self._tools)
            # The parser closes whatever is open at the end. One more character shows whether that was a call.
            events = parser.feed(text + BREAK)
            events += parser.finalize()[1]
        except Exception as error:  # The text is the model's, and the parser can fail on it in any way.
            cause = error.__cause__ or error
            is_json = isinstance(cause, json.JSONDecodeError)
            raise _UnreadableCall(f"it is not complete, valid JSON ({cause})" if is_json else _MALFORMED) from None
        chunks = [event for event in events if event["type"] == "region_chunk"]
        if chunks and chunks[-1]["field"] == CALLS and chunks[-1]["text"].endswith(BREAK):
            raise _UnreadableCall("it is not closed")
        return events

    def _shown(self, text: str) -> str:
        return mended(self._hidden.sub("", text))


def _checked_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise _UnreadableCall("it does not name a tool")
    if "arguments" not in function and function.keys() - {"name", "type", "id"}:
        raise _UnreadableCall('its arguments must be under the key "arguments"')
    try:
        (message,) = normalized_chat([{"role": "assistant", CALLS: [{"function": mended(function)}]}])
        (checked,) = message[CALLS]
        # The call goes on to clients and templates, which take no NaN, no half characters and no endless nesting.
        decode_json(json.dumps(checked, ensure_ascii=False, allow_nan=False).encode().decode())
    except (ValueError, RecursionError):
        raise _UnreadableCall("its arguments are not valid JSON") from None
    if not isinstance(checked["function"]["arguments"], dict):
        raise _UnreadableCall("its arguments must be an object")
    return checked
