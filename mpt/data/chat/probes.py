"""Messages with which a template is tried out. Their texts are marks, so each can be found in the result."""

from typing import Any

from mpt.data.chat.marks import mark
from mpt.data.chat.messages import Message

# Mistral's templates accept only ids of nine characters.
CALL_ID = "call00000"
TOOL_NAME = "probe_tool"
VALUE = mark("value")


def tool_call(value: str, call_id: str = CALL_ID) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": TOOL_NAME, "arguments": {"key": value}}}


SYSTEM: Message = {"role": "system", "content": mark("system")}
QUESTION: Message = {"role": "user", "content": mark("question")}
ANSWER: Message = {"role": "assistant", "content": mark("answer")}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [tool_call(VALUE)]}
RESULT: Message = {"role": "tool", "content": mark("result"), "name": TOOL_NAME, "tool_call_id": CALL_ID}
TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Does nothing.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "Any text."}},
            "required": ["key"],
        },
    },
}
