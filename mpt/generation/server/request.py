"""Reads and checks a request, so that nothing in it can make the engine fail."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpt.data.prompt_encoder import PromptEncoder
from mpt.data.readers import is_unicode
from mpt.errors import UsageError, require, suggestion
from mpt.generation.config import SamplingConfig
from mpt.generation.engine import Engine
from mpt.generation.text import encode_prompt

MAX_CHOICES, MAX_TOP_LOGPROBS, MAX_STOP_CHARACTERS, MAX_STOP_IDS = 1024, 20, 1024, 1024
# Parameters that mpt lacks, each with the values that ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "min_tokens")},
    **{name: [1] for name in ("best_of", "repetition_penalty")},
    "logit_bias": [{}],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "prompt_cache_key"}
KINDS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}


class Fields:
    """A JSON object whose fields are taken out one by one. Null counts as absent."""

    def __init__(self, body: bytes) -> None:
        try:
            values = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The body is not valid JSON: {error}") from None
        require(isinstance(values, dict), "The body must be a JSON object.")
        self.left = {name: value for name, value in values.items() if value is not None}
        self._known: list[str] = []

    def take(self, name: str, default: Any, *kinds: type) -> Any:
        self._known.append(name)
        if (value := self.left.pop(name, None)) is None:
            require(default is not ..., f"{name} is required.")
            return default
        fits = type(value) in kinds or (type(value) is int and float in kinds)
        require(fits, f"{name} must be {' or '.join(KINDS[kind] for kind in kinds)}, not {value!r:.60}.")
        return value

    def count(self, name: str, default: int | None, low: int, high: int = 2**31) -> Any:
        value = self.take(name, default, int)
        require(value is None or low <= value <= high, f"{name} must be from {low} to {high}, not {value}.")
        return value

    def refuse_the_rest(self) -> None:
        for name, value in self.left.items():
            is_harmless = name in WITHOUT_EFFECT or value in NEUTRAL.get(name, ())
            require(is_harmless, f"mpt does not support {name:.60}={value!r:.60}.{suggestion(name[:60], self._known)}")


@dataclass
class Job:
    is_chat: bool
    prompts: list[np.ndarray]
    n: int
    sampling: SamplingConfig | None
    """None when no token is to be sampled."""
    temperature: float
    seed: int
    sample_index: int
    generated: int
    session: str | None
    logprobs: int | None
    echo: bool
    stream: bool
    stream_usage: bool
    return_token_ids: bool

    @property
    def needs_scoring(self) -> bool:
        """Whether the sampler's own log-probs fall short."""
        return self.logprobs is not None and (self.echo or self.logprobs > 0)

    @property
    def is_incremental(self) -> bool:
        return self.stream and not self.needs_scoring


def read_job(fields: Fields, is_chat: bool, encoder: PromptEncoder, engine: Engine) -> Job:
    prompts = [_chat_prompt(fields, encoder)] if is_chat else _plain_prompts(fields, encoder)
    new_tokens = fields.count("max_tokens", max(1, engine.max_length - len(prompts[0])) if is_chat else 16, 0)
    if is_chat:
        new_tokens = fields.count("max_completion_tokens", new_tokens, 0)
        top, wanted = fields.count("top_logprobs", 0, 0, MAX_TOP_LOGPROBS), fields.take("logprobs", False, bool)
        require(wanted or not top, "top_logprobs needs logprobs=true.")
        logprobs = top if wanted else None
    else:
        logprobs = fields.count("logprobs", None, 0, MAX_TOP_LOGPROBS)
    sampling = _sampling(fields, max(1, new_tokens))
    require(
        len(prompts) * sampling.n_samples_per_prompt <= MAX_CHOICES, f"Prompts times n may be {MAX_CHOICES} at most."
    )
    for prompt in prompts:
        engine.check(prompt, new_tokens)
    job = Job(
        is_chat=is_chat,
        prompts=[np.array(prompt, np.int64) for prompt in prompts],
        n=sampling.n_samples_per_prompt,
        sampling=sampling if new_tokens else None,
        temperature=sampling.temperature,
        seed=fields.take("seed", secrets.randbits(63), int),
        sample_index=fields.count("sample_index", 0, 0),
        generated=fields.count("generated", 0, 0, min(map(len, prompts))),
        session=fields.take("session", None, str),
        logprobs=logprobs,
        echo=not is_chat and fields.take("echo", False, bool),
        stream=fields.take("stream", False, bool),
        stream_usage=bool(fields.take("stream_options", {}, dict).get("include_usage")),
        return_token_ids=fields.take("return_token_ids", False, bool),
    )
    require(
        not job.session or (len(prompts) == 1 and len(job.session) <= 256), "session takes one prompt and a short id."
    )
    limit = engine.config.prefill_tokens
    require(
        not job.needs_scoring or max(map(len, prompts)) + new_tokens <= limit,
        f"With top log-probs or echoed ones, a prompt and max_tokens may come to {limit} tokens at most. "
        "Lower max_tokens, or raise the server's rollout.prefill_tokens.",
    )
    fields.refuse_the_rest()
    return job


def _sampling(fields: Fields, new_tokens: int) -> SamplingConfig:
    stop, stop_ids = fields.take("stop", [], str, list), fields.take("stop_token_ids", [], list)
    stop = [stop] if isinstance(stop, str) else stop
    require(all(isinstance(each, str) and is_unicode(each) for each in stop), "stop must hold only Unicode strings.")
    require(sum(map(len, stop)) <= MAX_STOP_CHARACTERS, f"stop may have {MAX_STOP_CHARACTERS} characters in all.")
    require(_is_ids(stop_ids), "stop_token_ids must hold only integers.")
    require(len(stop_ids) <= MAX_STOP_IDS, f"stop_token_ids may list {MAX_STOP_IDS} ids at most.")
    return SamplingConfig(
        new_tokens,
        temperature=fields.take("temperature", 1.0, float),
        top_p=fields.take("top_p", 1.0, float),
        top_k=fields.count("top_k", -1, -1),
        n_samples_per_prompt=fields.count("n", 1, 1, MAX_CHOICES),
        stop=stop,
        stop_ids=stop_ids,
        ignore_eos=fields.take("ignore_eos", False, bool),
    )


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


def _plain_prompts(fields: Fields, encoder: PromptEncoder) -> list[list[int]]:
    given = fields.take("prompt", ..., str, list)
    prompts = [given] if isinstance(given, str) or _is_ids(given) else given
    require(len(prompts) <= MAX_CHOICES, f"prompt may list {MAX_CHOICES} prompts at most.")
    require(all(isinstance(each, str) or _is_ids(each) for each in prompts), "Each prompt must be text or token ids.")
    return [encode_prompt(encoder, each) if isinstance(each, str) else each for each in prompts]


def _chat_prompt(fields: Fields, encoder: PromptEncoder) -> list[int]:
    messages = fields.take("messages", ..., list)
    for message in messages:
        if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
            texts: Any = [part.get("text") if isinstance(part, dict) else None for part in parts]
            require(all(isinstance(text, str) for text in texts), "The content of messages may have only text parts.")
            message["content"] = "\n".join(texts)
    return encode_prompt(encoder, messages, {"chat_template_kwargs": fields.take("chat_template_kwargs", {}, dict)})
