"""A request's JSON object, and the fields of OpenAI's and vLLM's APIs that mpt does not implement."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from mpt.errors import UsageError, require, suggestion

MAX_DEPTH = 64
# Each of these is accepted at the values that ask for what mpt does anyway.
NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "priority")},
    **{name: [1] for name in ("repetition_penalty", "length_penalty")},
    **{name: [False] for name in ("use_beam_search", "include_stop_str_in_output", "watermarking", "echo")},
    **{name: [False] for name in ("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text")},
    **{name: [True] for name in ("skip_special_tokens", "spaces_between_special_tokens", "include_reasoning")},
    **{name: [[]] for name in ("tools", "functions", "documents", "bad_words", "logits_processors")},
    **{name: [{}] for name in ("logit_bias", "vllm_xargs", "mm_processor_kwargs", "media_io_kwargs")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "routed_experts_prompt_start": [0],
    "suffix": [""],
    "thinking_token_budget": [-1],
    "verbosity": ["medium"],
}
# These label a request or tune a provider's caches. No value of them changes an answer.
WITHOUT_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "request_id", "session_id"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt", "prediction"),
    *("parallel_tool_calls", "stream_interval", "return_mm_kwargs"),
}
KINDS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_TOO_DEEP = f"The body's JSON may be nested {MAX_DEPTH} levels deep at most."


class Fields:
    """A JSON object whose fields are taken out one by one. Null counts as absent."""

    def __init__(self, body: bytes) -> None:
        try:
            values = json.loads(body)
        except ValueError as error:
            raise UsageError(f"The body is not valid JSON: {error}") from None
        except RecursionError:
            raise UsageError(_TOO_DEEP) from None
        require(isinstance(values, dict), "The body must be a JSON object.")
        if body.count(b"[") + body.count(b"{") > MAX_DEPTH:
            _check_depth(values)
        self.left = {name: value for name, value in values.items() if value is not None}
        self._known: list[str] = []

    def take(self, name: str, default: Any, *kinds: type) -> Any:
        """A default of `...` makes the field required."""
        self._known.append(name)
        if (value := self.left.pop(name, None)) is None:
            require(default is not ..., f"{name} is required.")
            return default
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            raise UsageError(f"{name} must be {' or '.join(KINDS[kind] for kind in kinds)}, not {_shown(value)}.")
        return value

    def count(self, name: str, default: int | None, low: int, high: int = 2**31) -> Any:
        value = self.take(name, default, int)
        if value is not None and not low <= value <= high:
            raise UsageError(f"{name} must be from {low} to {high}, not {_shown(value)}.")
        return value

    def refuse_the_rest(self, also_neutral: Mapping[str, list[Any]] | None = None) -> None:
        """`also_neutral` adds to `NEUTRAL` the fields whose neutral values depend on the request."""
        neutral = NEUTRAL | dict(also_neutral or {})
        for name, value in self.left.items():
            if name in WITHOUT_EFFECT or value in neutral.get(name, ()):
                continue
            name = name[:60]
            advice = suggestion(name, self._known)
            if name in neutral:
                advice = f" Here it can only be {' or '.join(map(json.dumps, neutral[name]))}."
            raise UsageError(f"mpt does not support {name!a}={_shown(value)}.{advice}")


def _check_depth(values: dict[str, Any]) -> None:
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in members for item in items if isinstance(item, dict | list)]
    require(not level, _TOO_DEEP)


def _shown(value: Any) -> str:
    return reprlib.repr(value)[:60]
