"""Moves bytes to and from clients, so that a slow one holds a bounded amount for a bounded time."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from aiohttp import web

from mpt.errors import UsageError
from mpt.generation.server.admission import Budget
from mpt.generation.server.protocol.choices import ReplyWriter, Usage
from mpt.generation.server.protocol.fields import Json

MAX_BODY_BYTES = 8 << 20
# A body of this size costs about as much as its connection. It is never refused, however many large ones are stalled.
SMALL_BODY_BYTES = 64 << 10
MAX_UNPARSED_BYTES = 256 << 20
WRITE_BYTES = 64 << 10


class Transport:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._unparsed = Budget(MAX_UNPARSED_BYTES, "bytes of requests that it has not parsed yet")

    @contextlib.asynccontextmanager
    async def body(self, request: web.Request) -> AsyncIterator[bytes]:
        """The body counts against the budget from its arrival to the end of the block."""
        with contextlib.ExitStack() as held:
            try:
                async with asyncio.timeout(self.timeout):
                    body = await self._receive(request, held)
            except TimeoutError:
                late = f"The body did not arrive within server.timeout={self.timeout:g} seconds."
                raise web.HTTPRequestTimeout(text=late) from None
            except web.RequestPayloadError as error:
                raise UsageError(f"The body cannot be read: {error}") from None
            yield body

    async def reply(
        self, request: web.Request, writer: ReplyWriter, pieces: AsyncGenerator[Json, None], usage: Callable[[], Usage]
    ) -> web.StreamResponse:
        """`usage` is asked after the last piece. `pieces` is closed however the reply ends."""
        response = web.StreamResponse()
        with contextlib.suppress(ConnectionError):
            async with contextlib.aclosing(pieces):
                if writer.streams:
                    response.headers.update({"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
                    await response.prepare(request)
                async for piece in pieces:
                    await self._send(request, response, writer.add(piece))
            rest = writer.finish(usage())
            if not writer.streams:
                response.content_type, response.content_length = "application/json", len(rest)
                await response.prepare(request)
            await self._send(request, response, rest)
        return response

    async def _send(self, request: web.Request, response: web.StreamResponse, data: bytes) -> None:
        """Raises ConnectionError if the client has gone or has stopped reading."""
        for start in range(0, len(data), WRITE_BYTES):
            try:
                async with asyncio.timeout(self.timeout):
                    await response.write(data[start : start + WRITE_BYTES])
            except TimeoutError:
                # Closing would wait for the client to read what is buffered.
                if request.transport:
                    request.transport.abort()
                raise ConnectionError("The client has stopped reading.") from None

    async def _receive(self, request: web.Request, held: contextlib.ExitStack) -> bytes:
        _check_size(request.content_length or 0)
        body, counted = bytearray(), 0
        async for chunk in request.content.iter_chunked(SMALL_BODY_BYTES):
            body += chunk
            _check_size(len(body))
            while counted + SMALL_BODY_BYTES < len(body):
                held.enter_context(self._unparsed.holding(SMALL_BODY_BYTES))
                counted += SMALL_BODY_BYTES
        return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The size of a request's body may be {MAX_BODY_BYTES >> 20} MiB at most."
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, size, text=message)
