"""How one chat template's answers are parsed: a response template of transformers, prepared for streaming."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from mpt.data.chat.messages import REASONING_FIELDS, THINK_CLOSE, THINK_OPEN

CALLS = "tool_calls"
# With this in its opening, a field is reasoning only if </think> follows, which is not known until it does.
_IF_CLOSED_LATER = rf"(?=[\s\S]*?{THINK_CLOSE})"

ResponseTemplate = Mapping[str, Any]


@dataclass(frozen=True)
class ResponseFormat:
    template: ResponseTemplate
    call_marker: str | None = None
    """The tag that opens a call. Text that has it was meant as one."""
    call_end_token: str | None = None
    """The token that ends a turn with calls, if the format has one for only that."""

    @property
    def has_calls(self) -> bool:
        return CALLS in self.template["fields"]

    @property
    def has_tagged_arguments(self) -> bool:
        """Whether a regular expression finds a call's arguments."""
        return self.template["fields"][CALLS].get("content") == "xml-inline"

    @property
    def has_reasoning(self) -> bool:
        return any(name in self.template["fields"] for name in REASONING_FIELDS)

    def without(self, *names: str) -> "ResponseFormat":
        fields = {name: field for name, field in self.template["fields"].items() if name not in names}
        template = {**self.template, "fields": fields}
        return ResponseFormat(template) if CALLS in names else replace(self, template=template)

    @functools.cached_property
    def without_calls(self) -> "ResponseFormat":
        return self.without(CALLS)

    def strips(self, *names: str) -> bool:
        """Whether whitespace around these fields belongs to the format."""
        fields = [field for name, field in self.template["fields"].items() if name in names]
        return any(field.get("content_args", {}).get("strip", True) for field in fields)

    @functools.cached_property
    def whole(self) -> Any:
        """The compiled template."""
        return load_response_template({**self.template, "fields": self._fields})

    @functools.cached_property
    def up_to_calls(self) -> Any:
        """The compiled template that cannot fail: from the first call on, it only keeps the text.

        The value of its calls is the opening and the rest.
        """
        fields = dict(self._fields)
        if self.has_calls:
            fields[CALLS] = {
                "open_pattern": f"(?P<call_opening>{self.whole.fields[CALLS].open_re.pattern})",
                "content_args": {"strip": False},
                "transform": ["{call_opening}", "{content}"],
            }
        return load_response_template({**self.template, "fields": fields})

    def prefill(self, context_end: str, frame_tokens: frozenset[str]) -> str:
        """The part of the answer that the generation prompt has written, such as an opened <think>."""
        if re.search(rf"{THINK_OPEN}\s*$", context_end):
            return THINK_OPEN if self.has_reasoning else ""
        anchors = list(self.whole.start_anchor_re.finditer(context_end))
        after = context_end[anchors[-1].end() :] if anchors else ""
        # The anchor can be that of an earlier turn. Reasoning that the prompt has closed is no part of the answer.
        is_open = self.has_reasoning and not any(token in after for token in (*frame_tokens, THINK_CLOSE))
        return after if is_open else ""

    @functools.cached_property
    def _fields(self) -> dict[str, Any]:
        """Reasoning opens at its tag, so that it can be streamed, and stays reasoning when it is cut short."""
        fields = dict(self.template["fields"])
        for name in REASONING_FIELDS:
            if _IF_CLOSED_LATER in fields.get(name, {}).get("open_pattern", ""):
                fields[name] = fields[name] | {"open_pattern": rf"\n?{THINK_OPEN}"}
        return fields
