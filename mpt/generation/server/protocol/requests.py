"""The requests of OpenAI's completions and chat APIs, with vLLM's and mpt's additions."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, create_model, field_validator

from mpt.config.generation import SamplingConfig
from mpt.data.chat.messages import normalized_chat, opens_turn
from mpt.data.readers import is_unicode
from mpt.data.tokenizer import Chat
from mpt.errors import require
from mpt.generation.server.protocol.fields import Fields, Json, unsupported

MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 20
MAX_STOP_CHARACTERS = 1024
MAX_STOP_IDS = 1024
MAX_SALT_CHARACTERS = 256
MAX_COUNT = 2**31
# mpt does not implement these. Each is accepted at the values that ask for what mpt does anyway.
NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("min_tokens", "priority", "routed_experts_prompt_start")},
    **{name: [False] for name in ("use_beam_search", "include_stop_str_in_output", "watermarking", "echo")},
    **{name: [False] for name in ("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text")},
    **{name: [True] for name in ("skip_special_tokens", "spaces_between_special_tokens", "include_reasoning")},
    **{name: [[]] for name in ("tools", "functions", "documents", "bad_words", "logits_processors")},
    **{name: [{}] for name in ("logit_bias", "vllm_xargs", "mm_processor_kwargs", "media_io_kwargs")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "length_penalty": [1],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "thinking_token_budget": [-1],
    "verbosity": ["medium"],
}
# These label a request or tune a provider's caches. No value of them changes an answer.
WITHOUT_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "request_id", "session_id", "session"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"),
    *("parallel_tool_calls", "stream_interval", "return_mm_kwargs"),
}
# A request has every other setting of `SamplingConfig` under the same name, and with the same type and default.
_OWN_FIELDS = ("max_new_tokens", "n_samples_per_prompt", "stop", "stop_ids")
_SETTINGS = [each for each in dataclasses.fields(SamplingConfig) if each.name not in _OWN_FIELDS]
SETTING_NAMES = tuple(each.name for each in _SETTINGS)


def _setting_field(setting: dataclasses.Field) -> Any:
    bounds: Json = {"ge": -1, "le": MAX_COUNT} if setting.type is int else {}
    return setting.type, Field(setting.default, **bounds)


if TYPE_CHECKING:
    SettingFields = Fields
else:
    SettingFields = create_model(
        "SettingFields", __base__=Fields, **{each.name: _setting_field(each) for each in _SETTINGS}
    )


def sampling_fields(sampling: SamplingConfig) -> Json:
    """The fields of a request that samples in this way, apart from the number and the length of its choices."""
    settings = {name: getattr(sampling, name) for name in SETTING_NAMES}
    return settings | {"stop": list(sampling.stop), "stop_token_ids": list(sampling.stop_ids)}


class SamplingRequest(SettingFields):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=0, le=MAX_COUNT)
    stop: str | list[Any] = Field(default_factory=list)
    stop_token_ids: list[Any] = Field(default_factory=list)
    seed: int | None = None
    sample_index: int = Field(0, ge=0, le=MAX_COUNT)
    generated: int = Field(0, ge=0, le=MAX_COUNT)
    cache_salt: str | None = None
    stream: bool = False
    stream_options: dict[Any, Any] = Field(default_factory=dict)
    return_token_ids: bool = False

    @classmethod
    def read_body(cls, values: Json) -> Self:
        request = cls.read(values)
        cls.refuse_others(values, NEUTRAL | request.neutral_values(), WITHOUT_EFFECT)
        return request

    def neutral_values(self) -> dict[str, list[Any]]:
        """Those that depend on the request."""
        return {"best_of": sorted({1, self.n})}

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options.get("include_usage"))

    def sampling(self, max_new_tokens: int) -> SamplingConfig:
        settings = {name: getattr(self, name) for name in SETTING_NAMES}
        return SamplingConfig(
            max_new_tokens,
            n_samples_per_prompt=self.n,
            stop=self.stop_strings,
            stop_ids=self.stop_token_ids,
            **settings,
        )

    @field_validator("stop")
    @classmethod
    def _check_stop(cls, stop: str | list[Any]) -> str | list[Any]:
        strings = [stop] if isinstance(stop, str) else stop
        is_text = all(isinstance(each, str) and is_unicode(each) for each in strings)
        require(is_text, "stop must hold only Unicode strings.")
        require(all(strings), "stop must be a list of strings that are not empty.")
        length = sum(map(len, strings))
        require(length <= MAX_STOP_CHARACTERS, f"stop may have {MAX_STOP_CHARACTERS} characters in all.")
        return stop

    @field_validator("stop_token_ids")
    @classmethod
    def _check_stop_ids(cls, ids: list[Any]) -> list[Any]:
        require(is_ids(ids), "stop_token_ids must hold only integers.")
        require(len(ids) <= MAX_STOP_IDS, f"stop_token_ids may list {MAX_STOP_IDS} ids at most.")
        return ids

    @field_validator("cache_salt")
    @classmethod
    def _check_salt(cls, salt: str) -> str:
        is_valid = len(salt) <= MAX_SALT_CHARACTERS and is_unicode(salt)
        require(is_valid, f"cache_salt may have {MAX_SALT_CHARACTERS} Unicode characters at most.")
        return salt


class CompletionRequest(SamplingRequest):
    prompt: str | list[Any]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    routes_from: int | None = Field(None, ge=0, le=MAX_COUNT)

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or is_ids(self.prompt) else self.prompt

    def neutral_values(self) -> dict[str, list[Any]]:
        return super().neutral_values() | {"add_special_tokens": [True]}

    def model_post_init(self, _: Any) -> None:
        prompts = self.prompts
        require(len(prompts) * self.n <= MAX_CHOICES, f"Prompts times n may be {MAX_CHOICES} at most.")
        is_valid = all(isinstance(each, str) or is_ids(each) for each in prompts)
        require(is_valid, "Each prompt must be text or token ids.")


class ChatRequest(SamplingRequest):
    messages: list[Any]
    """In normalized form."""
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[Any, Any] = Field(default_factory=dict)
    max_completion_tokens: int | None = Field(None, ge=0, le=MAX_COUNT)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def offered_tools(self) -> list[Json]:
        """A model that may call no tool is shown none."""
        return [] if self.tool_choice == "none" else self.tools

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def neutral_values(self) -> dict[str, list[Any]]:
        opens = opens_turn(self.messages)
        own = {"add_special_tokens": [False], "add_generation_prompt": [opens], "continue_final_message": [not opens]}
        return super().neutral_values() | own

    def model_post_init(self, _: Any) -> None:
        require(self.logprobs or not self.top_logprobs, "top_logprobs needs logprobs=true.")

    @field_validator("messages")
    @classmethod
    def _normalize_messages(cls, messages: list[Any]) -> Chat:
        require(messages, "the prompt is empty.")
        return normalized_chat(messages)

    @field_validator("tools")
    @classmethod
    def _normalize_tools(cls, tools: list[Any]) -> list[Json]:
        return [_function_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]

    @field_validator("tool_choice")
    @classmethod
    def _refuse_forced_calls(cls, choice: Any) -> Any:
        if choice not in NEUTRAL["tool_choice"]:
            raise unsupported("tool_choice", choice, NEUTRAL["tool_choice"])
        return choice


class ReloadRequest(Fields):
    path: str
    version: int


class Tool(Fields):
    type: str
    function: Any = None


class Function(Fields):
    """`strict` is left out: sampling is not constrained, so it would only lengthen the prompt."""

    name: str
    description: str | None = None
    parameters: dict[Any, Any] | None = None


def _function_tool(given: Any, where: str) -> Json:
    tool = Tool.read(given, where)
    if tool.type != "function":
        raise unsupported(f"{where}.type", tool.type, ["function"])
    function = Function.read(tool.function, f"{where}.function")
    return {"type": "function", "function": {name: value for name, value in function if value is not None}}


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)
