"""The endpoints. They run on a thread of their own, so no client can hold up the engine."""

import asyncio
import contextlib
import hmac
import itertools
import json
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from mpt.data.prompt_encoder import PromptEncoder
from mpt.errors import UsageError
from mpt.generation.config import SamplingConfig
from mpt.generation.scheduler import Generation, Prefix
from mpt.generation.server.reply import Json, Reply
from mpt.generation.server.request import Fields, Job, read_job
from mpt.generation.server.scoring import Score
from mpt.generation.server.worker import Progress, Worker

MAX_BODY_BYTES = 8 << 20


class Routes:
    def __init__(self, worker: Worker, encoder: PromptEncoder, name: str, weights_dir: str | None, token: str) -> None:
        self.worker, self.encoder, self.name, self.weights_dir, self._token = worker, encoder, name, weights_dir, token
        self._started, self._tickets = int(time.time()), itertools.count()
        self._queues: dict[int, asyncio.Queue[Progress]] = {}
        self._known_texts: dict[int, str] = {}

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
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
        given, wanted = request.headers.get("Authorization", ""), f"Bearer {self._token}"
        if not hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (given, wanted))):
            raise web.HTTPUnauthorized(text="Reloading needs the header Authorization: Bearer MPT_SERVER_TOKEN.")
        fields = Fields(await request.read())
        path, version = fields.take("path", ..., str), fields.take("version", ..., int)
        fields.refuse_the_rest()
        await self._call(self.worker.reload, self.weights_dir, path, version)
        return web.json_response({"weight_version": version})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        # Tokenizing a long prompt takes a while, in which other clients are served.
        job = await asyncio.to_thread(self._read, await request.read(), request.path.startswith("/v1/chat"))
        reply = Reply(job, self.name, self.encoder.tokenizer, self._known_texts)
        async with contextlib.aclosing(self._pieces(job, reply)) as pieces:
            if job.stream:
                return await _stream(request, reply, pieces)
            choices = sorted([piece async for piece in pieces], key=lambda choice: choice["index"])
        return web.json_response(reply.envelope | {"choices": choices, "usage": reply.usage()})

    def _read(self, body: bytes, is_chat: bool) -> Job:
        fields = Fields(body)
        if (name := fields.take("model", self.name, str)) != self.name:
            raise web.HTTPNotFound(text=f"The model {name!a:.100} is not served here, but {self.name!a} is.")
        return read_job(fields, is_chat, self.encoder, self.worker.engine)

    async def _pieces(self, job: Job, reply: Reply) -> AsyncGenerator[Json, None]:
        ticket, unfinished = next(self._tickets), len(job.prompts) * job.n
        queue = self._queues[ticket] = asyncio.Queue()
        try:
            if job.sampling:
                await self._call(self.worker.add, ticket, job)
            else:
                for choice in range(unfinished):
                    prompt = job.prompts[choice // job.n]
                    empty = Generation(prompt, SamplingConfig(1), 0, frozenset(), Prefix(prompt))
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


async def _stream(request: web.Request, reply: Reply, pieces: AsyncGenerator[Json, None]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(event: Json) -> None:
        await response.write(f"data: {json.dumps(reply.envelope | event)}\n\n".encode())

    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        job = reply.job
        opening = {"prompt_token_ids": job.prompts[0].tolist()} if job.is_chat and job.return_token_ids else {}
        async for piece in pieces:
            await send({"choices": [piece], **opening})
            opening = {}
        if job.stream_usage:
            await send({"choices": [], "usage": reply.usage()})
        await response.write(b"data: [DONE]\n\n")
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except UsageError as error:
        status, message = 400, str(error)
    except web.HTTPClientError as error:
        status, message = error.status, str(error.text)
    details = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    return web.json_response({"error": details}, status=status)
