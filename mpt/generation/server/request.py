"""Turns a request into a job for the engine, and checks that nothing in it can make the engine fail."""

import functools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mpt.config.generation import SamplingConfig
from mpt.data.chat.conversation import Conversation
from mpt.data.chat.response_reader import ResponseReader
from mpt.data.chat.responses import ResponseParser
from mpt.data.long_text import token_count
from mpt.data.prompt_encoder import PromptEncoder
from mpt.errors import require
from mpt.generation.engine import Engine
from mpt.generation.server.protocol.requests import ChatRequest, CompletionRequest, SamplingRequest

DEFAULT_COMPLETION_TOKENS = 16
# Each top log-prob counts as a token. A streamed answer is never held whole, so it has no such limit.
MAX_ANSWER_TOKENS = 1 << 24


@dataclass
class Job:
    """It is sent to every rank."""

    is_chat: bool
    prompts: list[np.ndarray]
    n: int
    sampling: SamplingConfig | None
    """None when no token is to be sampled."""
    temperature: float
    seed: int
    sample_index: int
    generated: int
    cache_salt: str | None
    logprobs: int | None
    echo: bool
    stream: bool
    return_token_ids: bool
    routes_from: int | None = None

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


@dataclass(frozen=True)
class ChatReading:
    """How the tokens of a chat's choices become messages."""

    new_reader: Callable[[], ResponseReader]
    allows_parallel_calls: bool


class JobMaker:
    """Any thread may use it."""

    def __init__(self, encoder: PromptEncoder, engine: Engine) -> None:
        self.encoder, self.engine = encoder, engine
        self._parser = ResponseParser(encoder.renderer, skip_special_tokens=True)

    def completion(self, request: CompletionRequest) -> Job:
        prompts = []
        for prompt in request.prompts:
            ids = self.encoder.encode_within(prompt, {}, self.engine.max_length) if isinstance(prompt, str) else prompt
            prompts.append(self._checked_ids(ids))
        new_tokens = DEFAULT_COMPLETION_TOKENS if request.max_tokens is None else request.max_tokens
        job = self._job(request, prompts, new_tokens, request.logprobs)
        if request.routes_from is not None:
            self._check_routes(job, request.routes_from)
            job.routes_from = request.routes_from
        return job

    def chat(self, request: ChatRequest) -> tuple[Job, ChatReading]:
        conversation, ids = self._chat_prompt(request)
        new_tokens = request.token_limit
        if new_tokens is None:
            new_tokens = self._most_new_tokens(len(ids), is_scored=request.top_logprobs > 0)
        job = self._job(request, [ids], new_tokens, request.top_logprobs if request.logprobs else None)
        new_reader = functools.partial(self._parser.reader, conversation, ids, request.stop_strings)
        # The first reader of a template takes seconds to make, which must not happen on the event loop.
        new_reader()
        return job, ChatReading(new_reader, request.parallel_tool_calls)

    def _chat_prompt(self, request: ChatRequest) -> tuple[Conversation, np.ndarray]:
        limit = self.engine.max_length
        row = {"tools": request.offered_tools, "chat_template_kwargs": request.chat_template_kwargs}
        prompt = self.encoder.render(request.messages, row, limit)
        (ids,) = self.encoder.encode([prompt])
        require(len(ids) <= limit, f"The prompt has {token_count(len(ids), limit)}, over the limit of {limit}.")
        assert prompt.conversation
        if request.offered_tools:
            remedy = "Leave out tools, or start the server with another data.chat_template."
            self._parser.check_tools(prompt.conversation, remedy)
        return prompt.conversation, self._checked_ids(ids)

    def _check_routes(self, job: Job, routes_from: int) -> None:
        require(self.engine.cache.routes, "routes_from needs a mixture of experts, and this model has no router.")
        # A prompt's routes take hundreds of bytes per token, so a reply holds them only once.
        require(job.choices == 1, "routes_from needs one prompt and n=1.")
        last = job.prompt_tokens - 1
        require(routes_from <= last, f"routes_from must be from 0 to {last}, not {routes_from}.")

    def _most_new_tokens(self, prompt_length: int, is_scored: bool) -> int:
        engine = self.engine
        max_length = min(engine.max_length, engine.config.prefill_tokens) if is_scored else engine.max_length
        return max(1, max_length - prompt_length)

    def _checked_ids(self, ids: list[int]) -> np.ndarray:
        self.engine.check(ids, 0)
        return np.array(ids, np.int64)

    def _job(self, request: SamplingRequest, prompts: list[np.ndarray], new_tokens: int, logprobs: int | None) -> Job:
        is_chat = isinstance(request, ChatRequest)
        sampling = request.sampling(max(1, new_tokens))
        if is_chat and not sampling.ignore_eos:
            # A base model's EOS is often not the token that ends a turn.
            sampling = replace(sampling, stop_ids=[*sampling.stop_ids, *self.encoder.renderer.end_ids()])
        shortest = min(map(len, prompts))
        require(request.generated <= shortest, f"generated must be from 0 to {shortest}, not {request.generated}.")
        job = Job(
            is_chat=is_chat,
            prompts=prompts,
            n=request.n,
            sampling=sampling if new_tokens else None,
            temperature=sampling.temperature,
            seed=secrets.randbits(63) if request.seed is None else request.seed,
            sample_index=request.sample_index,
            generated=request.generated,
            cache_salt=request.cache_salt,
            logprobs=logprobs,
            echo=isinstance(request, CompletionRequest) and request.echo,
            stream=request.stream,
            return_token_ids=request.return_token_ids,
        )
        self._check_sizes(job, new_tokens)
        return job

    def _check_sizes(self, job: Job, new_tokens: int) -> None:
        longest = max(job.prompts, key=len)
        self.engine.check(longest, new_tokens)
        limit = self.engine.config.prefill_tokens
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
