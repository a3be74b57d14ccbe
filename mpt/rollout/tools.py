"""Tools in TRL's form: Python functions with type hints and a docstring, which the model calls by name."""

import asyncio
import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from mpt.data.chat.messages import Message
from mpt.errors import UsageError, printable, require
from mpt.rollout.notices import Notices
from mpt.rollout.user_code import call_without_blocking, is_async, traceback_of
from mpt.threads import CallThread

Tool = Callable[..., Any]


class ToolResult(NamedTuple):
    message: Message
    is_error: bool


def schemas_of(tools: Iterable[Tool]) -> list[dict[str, Any]]:
    """What the chat template shows the model of each tool."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        name = getattr(tool, "__name__", None)
        require(callable(tool) and name, f"A tool must be a function with a name, not {tool!r:.80}.")
        require(name not in schemas, f"Two tools are named {name}.")
        try:
            schemas[str(name)] = get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            advice = "needs type hints, and a docstring that describes each argument under 'Args:'"
            raise UsageError(f"The tool {name} {advice}. {error}") from None
    return list(schemas.values())


class Toolbox:
    def __init__(self, tools: Iterable[Tool], notices: Notices, thread: CallThread | None = None) -> None:
        """Plain tools run on `thread`, if there is one."""
        self._notices = notices
        self._thread = thread
        self._tools = {tool.__name__: tool for tool in tools}

    async def run(self, calls: list[dict[str, Any]]) -> list[ToolResult]:
        """Async tools run together. Plain ones run in order, since they may share an environment's state."""
        tools = [self._tools.get(call["function"]["name"]) for call in calls]
        if len(calls) > 1 and all(tool and is_async(tool) for tool in tools):
            return await asyncio.gather(*map(self._run_one, calls))
        return [await self._run_one(call) for call in calls]

    async def _run_one(self, call: dict[str, Any]) -> ToolResult:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        message = {"role": "tool", "name": name, "tool_call_id": call["id"]}
        if name not in self._tools:
            problem = f"There is no tool named {name!r:.80}. The tools are: {', '.join(self._tools)}."
            return ToolResult(message | {"content": error_text(problem)}, is_error=True)
        try:
            result = await call_without_blocking(partial(self._tools[name], **arguments), self._thread)
            return ToolResult(message | {"content": _as_content(result)}, is_error=False)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            notice = f"The tool {name} raised, and the model reads this: {problem:.300}"
            notice += f"\n{printable(traceback_of(error)).rstrip()}"
            self._notices.say_once(notice, topic=f"{name} {type(error).__name__}")
            return ToolResult(message | {"content": error_text(problem)}, is_error=True)


def error_text(problem: str) -> str:
    return _as_content(json.dumps({"error": problem}, ensure_ascii=False))


def _as_content(result: Any) -> Any:
    """As in TRL, a list of content parts stays as it is, and anything else becomes its `str`."""
    if isinstance(result, list) and result and all(_is_text_part(part) for part in result):
        return result
    # The output of a program can hold lone surrogates, which no tokenizer takes.
    return str(result).encode(errors="replace").decode()


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"
