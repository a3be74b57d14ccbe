"""The endpoints. They run on a thread of their own, so no client can hold up the engine."""

import asyncio
import functools
import hmac
import itertools
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from mpt.config.generation import TOKEN_HEADER, SamplingConfig
from mpt.config.inference import ServerConfig
from mpt.data.prompt_encoder import PromptEncoder
from mpt.generation.scheduler import Generation
from mpt.generation.server.admission import Budget
from mpt.generation.server.errors import errors_as_json
from mpt.generation.server.protocol.choices import ChoiceWriter, ReplyWriter
from mpt.generation.server.protocol.fields import Json, decode_body, unsupported
from mpt.generation.server.protocol.requests import (
    NEUTRAL,
    WITHOUT_EFFECT,
    ChatRequest,
    CompletionRequest,
    ReloadRequest,
    SamplingRequest,
)
from mpt.generation.server.protocol.responses_request import ResponsesRequest
from mpt.generation.server.protocol.responses_writer import ResponsesWriter
from mpt.generation.server.reply import Reply
from mpt.generation.server.request import Job, JobMaker
from mpt.generation.server.scoring import Score
from mpt.generation.server.transport import SMALL_BODY_BYTES, Transport
from mpt.generation.server.worker import Progress, Worker
from mpt.generation.text import TokenTexts

MAX_QUEUED_TOKENS = 1 << 24

Read = Callable[[Json], tuple[Reply, ReplyWriter]]


class Routes:
    def __init__(self, worker: Worker, encoder: PromptEncoder, name: str, config: ServerConfig, token: str) -> None:
        self.worker, self.encoder, self.name = worker, encoder, name
        self.weights_dir, self._token = config.weights_dir, token
        self._transport = Transport(config.timeout)
        self._sequences = Budget(config.max_sequences, "sequences (server.max_sequences)")
        self._tokens = Budget(MAX_QUEUED_TOKENS, "tokens of prompts")
        # Parsing takes many times a body's size in memory, so large bodies take turns. Small ones do not wait for them.
        self._large_parser = ThreadPoolExecutor(1, "large requests")
        self._started, self._tickets = int(time.time()), itertools.count()
        self._queues: dict[int, asyncio.Queue[Progress]] = {}
        self._jobs = JobMaker(encoder, worker.engine)
        self._token_texts = TokenTexts(encoder.tokenizer)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[errors_as_json])
        app.router.add_get("/health", self.health)
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/completions", functools.partial(self._answer, self._read_completion))
        app.router.add_post("/v1/chat/completions", functools.partial(self._answer, self._read_chat))
        app.router.add_post("/v1/responses", functools.partial(self._answer, self._read_responses))
        app.router.add_post("/mpt/reload", self.reload)
        return app

    def deliver(self, news: list[Progress]) -> None:
        for progress in news:
            if progress.ticket in self._queues:
                self._queues[progress.ticket].put_nowait(progress)

    async def health(self, _: web.Request) -> web.Response:
        return web.json_response(self.worker.health)

    async def models(self, _: web.Request) -> web.Response:
        model = {"id": self.name, "object": "model", "created": self._started, "owned_by": "mpt"}
        return web.json_response({"object": "list", "data": [model | {"max_model_len": self.worker.engine.max_length}]})

    async def reload(self, request: web.Request) -> web.Response:
        if not (self._token and self.weights_dir):
            raise web.HTTPForbidden(text="To allow reloading, start with MPT_SERVER_TOKEN and server.weights_dir set.")
        given = request.headers.get(TOKEN_HEADER) or request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (given, self._token))):
            raise web.HTTPUnauthorized(text="Reloading needs the header Authorization: Bearer MPT_SERVER_TOKEN.")
        async with self._transport.body(request) as body:
            values = decode_body(body)
        weights = ReloadRequest.read(values)
        ReloadRequest.refuse_others(values, NEUTRAL, WITHOUT_EFFECT)
        await self._call(self.worker.reload, self.weights_dir, weights.path, weights.version)
        return web.json_response({"weight_version": weights.version})

    async def _answer(self, read: Read, request: web.Request) -> web.StreamResponse:
        reply, writer = await self._receive(read, request)
        job = reply.job
        with self._sequences.holding(job.choices), self._tokens.holding(job.prompt_tokens + job.repeated_tokens):
            return await self._transport.reply(request, writer, self._pieces(job, reply), reply.usage)

    async def _receive(self, read: Read, request: web.Request) -> tuple[Reply, ReplyWriter]:
        async with self._transport.body(request) as body:
            # Tokenizing a long prompt takes a while, in which other clients are served.
            executor = self._large_parser if len(body) > SMALL_BODY_BYTES else None
            return await asyncio.get_running_loop().run_in_executor(executor, lambda: read(decode_body(body)))

    def _read_completion(self, values: Json) -> tuple[Reply, ReplyWriter]:
        request = CompletionRequest.read_body(values)
        self._check_model(request)
        job = self._jobs.completion(request)
        return Reply(job, None, self._token_texts), self._choice_writer(request, job)

    def _read_chat(self, values: Json) -> tuple[Reply, ReplyWriter]:
        request = ChatRequest.read_body(values)
        reply = self._chat_reply(request)
        return reply, self._choice_writer(request, reply.job)

    def _read_responses(self, values: Json) -> tuple[Reply, ReplyWriter]:
        request = ResponsesRequest.read(values)
        if request.previous_response_id is not None:
            raise unsupported("previous_response_id", request.previous_response_id, [None])
        chat = ChatRequest.read_body(request.chat_body(values, request.messages()))
        return self._chat_reply(chat), ResponsesWriter(self.name, request, chat)

    def _chat_reply(self, request: ChatRequest) -> Reply:
        self._check_model(request)
        job, reading = self._jobs.chat(request)
        return Reply(job, reading, self._token_texts)

    def _check_model(self, request: SamplingRequest) -> None:
        if request.model not in (None, self.name):
            raise web.HTTPNotFound(text=f"The model {request.model!a:.100} is not served here, but {self.name!a} is.")

    def _choice_writer(self, request: SamplingRequest, job: Job) -> ChoiceWriter:
        return ChoiceWriter(
            self.name,
            is_chat=job.is_chat,
            streams=job.stream,
            streams_usage=request.streams_usage,
            fingerprint=self.worker.health["weight_run"],
            prompt_ids=job.prompts[0].tolist() if job.is_chat and job.return_token_ids else None,
        )

    async def _pieces(self, job: Job, reply: Reply) -> AsyncGenerator[Json, None]:
        ticket, unfinished = next(self._tickets), job.choices
        queue = self._queues[ticket] = asyncio.Queue()
        try:
            if job.sampling:
                await self._call(self.worker.add, ticket, job)
            else:
                for choice in range(unfinished):
                    prompt = job.prompts[choice // job.n]
                    empty = Generation(prompt, SamplingConfig(1), 0, frozenset())
                    queue.put_nowait(Progress(ticket, choice, empty, 0, "length"))
            while unfinished:
                # `get` does not pause while the queue has items, and other clients need their turn.
                await asyncio.sleep(0)
                progress = await queue.get()
                unfinished -= bool(progress.finish_reason)
                yield reply.piece(progress, await self._scores(job, progress.generation) if job.needs_scoring else None)
        finally:
            del self._queues[ticket]
            self.worker.send(self.worker.drop, ticket)

    async def _scores(self, job: Job, generation: Generation) -> list[Score]:
        ids, start = generation.all_ids, 1 if job.echo else len(generation.prompt_ids)
        scores = [Score(None, [])] if job.echo else []
        if start < len(ids):
            scores += await self._call(self.worker.score, ids, start, job.logprobs, job.temperature)
        return scores

    async def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.worker.send(method, *arguments))
