"""Reads and checks a request, so that nothing in it can make the engine fail."""

import secrets
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.chat.messages import opens_turn
from mpt.data.prompt_encoder import PromptEncoder
from mpt.data.readers import is_unicode
from mpt.errors import require
from mpt.generation.engine import Engine
from mpt.generation.server.fields import Fields
from mpt.generation.text import encode_prompt

MAX_CHOICES, MAX_TOP_LOGPROBS, MAX_STOP_CHARACTERS, MAX_STOP_IDS = 1024, 20, 1024, 1024
MAX_SESSION_CHARACTERS = 256
# Each top log-prob counts as a token. A streamed answer is never held whole, so it has no such limit.
MAX_ANSWER_TOKENS = 1 << 24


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

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def repeated_tokens(self) -> int:
        """The prompt tokens and their top log-probs that the answer repeats, if it is held until it is whole."""
        if self.stream or self.is_chat:
            return 0
        copies = 1 + (self.logprobs or 0) if self.echo else int(self.return_token_ids)
        return self.n * self.prompt_tokens * copies


def read_job(fields: Fields, is_chat: bool, encoder: PromptEncoder, engine: Engine) -> Job:
    n = fields.count("n", 1, 1, MAX_CHOICES)
    if is_chat:
        messages = fields.take("messages", ..., list)
        prompts = [_chat_prompt(messages, fields, encoder, engine)]
        logprobs = _chat_logprobs(fields)
        new_tokens = _chat_new_tokens(fields, len(prompts[0]), bool(logprobs), engine)
        neutral = {
            "add_generation_prompt": [opens_turn(messages)],
            "continue_final_message": [not opens_turn(messages)],
        }
    else:
        prompts = _plain_prompts(fields, n, encoder, engine)
        logprobs = fields.count("logprobs", None, 0, MAX_TOP_LOGPROBS)
        new_tokens = fields.count("max_tokens", 16, 0)
        neutral = {}
    sampling = _sampling(fields, max(1, new_tokens), n)
    if is_chat and not sampling.ignore_eos:
        # A base model's EOS is often not the token that ends a turn.
        sampling = replace(sampling, stop_ids=[*sampling.stop_ids, *encoder.renderer.end_ids()])
    job = Job(
        is_chat=is_chat,
        prompts=prompts,
        n=n,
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
    _check_sizes(job, new_tokens, engine)
    fields.refuse_the_rest({**neutral, "best_of": sorted({1, n}), "add_special_tokens": [not is_chat]})
    return job


def _check_sizes(job: Job, new_tokens: int, engine: Engine) -> None:
    longest = max(job.prompts, key=len)
    engine.check(longest, new_tokens)
    if job.session:
        require(len(job.prompts) == 1, "session takes one prompt.")
        require(len(job.session) <= MAX_SESSION_CHARACTERS, f"session may have {MAX_SESSION_CHARACTERS} characters.")
    limit = engine.config.prefill_tokens
    require(
        not job.needs_scoring or len(longest) + new_tokens <= limit,
        f"With top log-probs or echoed ones, a prompt and max_tokens may come to {limit} tokens at most. "
        "Lower max_tokens, or raise the server's rollout.prefill_tokens.",
    )
    top_logprobs = 0 if job.stream else job.choices * new_tokens * (job.logprobs or 0)
    require(
        job.repeated_tokens + top_logprobs <= MAX_ANSWER_TOKENS,
        f"An answer may hold {MAX_ANSWER_TOKENS} top log-probs and repeated prompt tokens at most. "
        "Lower n or max_tokens, or set stream=true.",
    )


def _chat_logprobs(fields: Fields) -> int | None:
    top = fields.count("top_logprobs", 0, 0, MAX_TOP_LOGPROBS)
    is_wanted = fields.take("logprobs", False, bool)
    require(is_wanted or not top, "top_logprobs needs logprobs=true.")
    return top if is_wanted else None


def _chat_new_tokens(fields: Fields, prompt_length: int, is_scored: bool, engine: Engine) -> int:
    """By default, as many as this request can have."""
    max_length = min(engine.max_length, engine.config.prefill_tokens) if is_scored else engine.max_length
    max_tokens = fields.count("max_tokens", max(1, max_length - prompt_length), 0)
    return fields.count("max_completion_tokens", max_tokens, 0)


def _sampling(fields: Fields, new_tokens: int, n: int) -> SamplingConfig:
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
        n_samples_per_prompt=n,
        stop=stop,
        stop_ids=stop_ids,
        ignore_eos=fields.take("ignore_eos", False, bool),
    )


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


def _plain_prompts(fields: Fields, n: int, encoder: PromptEncoder, engine: Engine) -> list[np.ndarray]:
    given = fields.take("prompt", ..., str, list)
    prompts = [given] if isinstance(given, str) or _is_ids(given) else given
    require(len(prompts) * n <= MAX_CHOICES, f"Prompts times n may be {MAX_CHOICES} at most.")
    require(all(isinstance(each, str) or _is_ids(each) for each in prompts), "Each prompt must be text or token ids.")
    checked = []
    for prompt in prompts:
        ids = encode_prompt(encoder, prompt, max_tokens=engine.max_length) if isinstance(prompt, str) else prompt
        checked.append(_checked_ids(ids, engine))
    return checked


def _checked_ids(ids: list[int], engine: Engine) -> np.ndarray:
    engine.check(ids, 0)
    return np.array(ids, np.int64)


def _chat_prompt(messages: list[Any], fields: Fields, encoder: PromptEncoder, engine: Engine) -> np.ndarray:
    row = {"chat_template_kwargs": fields.take("chat_template_kwargs", {}, dict)}
    return _checked_ids(encode_prompt(encoder, messages, row, max_tokens=engine.max_length), engine)
