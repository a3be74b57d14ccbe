"""The endpoints. They run on a thread of their own, so no client can hold up the engine."""

import asyncio
import contextlib
import hmac
import itertools
import json
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from mpt.config.generation import TOKEN_HEADER, SamplingConfig
from mpt.config.inference import ServerConfig
from mpt.data.prompt_encoder import PromptEncoder
from mpt.errors import UsageError, printable
from mpt.generation.scheduler import Generation
from mpt.generation.server.admission import Budget
from mpt.generation.server.fields import Fields
from mpt.generation.server.reply import Json, Reply
from mpt.generation.server.request import Job, read_job
from mpt.generation.server.scoring import Score
from mpt.generation.server.transport import SMALL_BODY_BYTES, Transport
from mpt.generation.server.worker import Progress, Worker

MAX_QUEUED_TOKENS = 1 << 24
MAX_ERROR_CHARACTERS = 600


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
        self._known_texts: dict[int, str] = {}

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors_as_json])
        app.router.add_get("/health", self.health)
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_post("/v1/chat/completions", self.complete)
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
            fields = Fields(body)
        path, version = fields.take("path", ..., str), fields.take("version", ..., int)
        fields.refuse_the_rest()
        await self._call(self.worker.reload, self.weights_dir, path, version)
        return web.json_response({"weight_version": version})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        job = await self._receive_job(request)
        with self._sequences.holding(job.choices), self._tokens.holding(job.prompt_tokens + job.repeated_tokens):
            reply = Reply(job, self.name, self.encoder.tokenizer, self._known_texts)
            if run := self.worker.health["weight_run"]:
                reply.envelope["system_fingerprint"] = run
            response = web.StreamResponse()
            answer = self._stream if job.stream else self._answer_whole
            with contextlib.suppress(ConnectionError):
                async with contextlib.aclosing(self._pieces(job, reply)) as pieces:
                    await answer(request, response, reply, pieces)
            return response

    async def _receive_job(self, request: web.Request) -> Job:
        is_chat = request.path.startswith("/v1/chat")
        async with self._transport.body(request) as body:
            # Tokenizing a long prompt takes a while, in which other clients are served.
            executor = self._large_parser if len(body) > SMALL_BODY_BYTES else None
            return await asyncio.get_running_loop().run_in_executor(executor, self._read, body, is_chat)

    def _read(self, body: bytes, is_chat: bool) -> Job:
        fields = Fields(body)
        if (name := fields.take("model", self.name, str)) != self.name:
            raise web.HTTPNotFound(text=f"The model {name!a:.100} is not served here, but {self.name!a} is.")
        return read_job(fields, is_chat, self.encoder, self.worker.engine)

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

    async def _answer_whole(
        self, request: web.Request, response: web.StreamResponse, reply: Reply, pieces: AsyncGenerator[Json, None]
    ) -> None:
        # As text, a choice takes a fraction of the memory, and encoding one at a time holds up no other client.
        choices = {piece["index"]: json.dumps(piece).encode() async for piece in pieces}
        envelope = json.dumps(reply.envelope | {"usage": reply.usage()}).encode().removesuffix(b"}")
        body = b'%b, "choices": [%b]}' % (envelope, b", ".join(choices.pop(index) for index in sorted(choices)))
        response.content_type, response.content_length = "application/json", len(body)
        await response.prepare(request)
        await self._transport.send(request, response, body)

    async def _stream(
        self, request: web.Request, response: web.StreamResponse, reply: Reply, pieces: AsyncGenerator[Json, None]
    ) -> None:
        async def send(event: Json) -> None:
            await self._transport.send(request, response, f"data: {json.dumps(reply.envelope | event)}\n\n".encode())

        response.headers.update({"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        await response.prepare(request)
        job = reply.job
        opening = {"prompt_token_ids": job.prompts[0].tolist()} if job.is_chat and job.return_token_ids else {}
        async for piece in pieces:
            await send({"choices": [piece], **opening})
            opening = {}
        if job.stream_usage:
            await send({"choices": [], "usage": reply.usage()})
        await self._transport.send(request, response, b"data: [DONE]\n\n")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except UsageError as error:
        return _error_response(400, "invalid_request_error", str(error))
    except web.HTTPTooManyRequests as error:
        response = _error_response(error.status, "rate_limit_error", str(error.text))
        response.headers["Retry-After"] = error.headers["Retry-After"]
        return response
    except web.HTTPClientError as error:
        return _error_response(error.status, "invalid_request_error", str(error.text))


def _error_response(status: int, kind: str, message: str) -> web.Response:
    details = {"message": printable(message, MAX_ERROR_CHARACTERS), "type": kind, "param": None, "code": None}
    return web.json_response({"error": details}, status=status)
