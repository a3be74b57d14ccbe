"""Serves an aiohttp application on a thread and an event loop of its own."""

import asyncio
import logging
import socket
import threading

from aiohttp import web
from aiohttp.http import HttpProcessingError

from mpt.generation.connections import allow_many_connections

# The system caps this at its own limit.
BACKLOG = 16384


class Listener:
    def __init__(self, application: web.Application, host: str, port: int, idle_seconds: float) -> None:
        """Raises OSError if the address cannot be used. Port 0 picks a free one."""
        is_ipv6 = ":" in host
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listening = socket.create_server((host, port), family=family, backlog=BACKLOG)
        self.url = f"http://{f'[{host}]' if is_ipv6 else host}:{listening.getsockname()[1]}"
        allow_many_connections()
        logging.getLogger("aiohttp.server").addFilter(_is_own_fault)
        # Cancelling the handler of a client that has gone is what stops its sampling.
        self._runner = web.AppRunner(
            application,
            handler_cancellation=True,
            keepalive_timeout=idle_seconds,
            shutdown_timeout=0.1,
            access_log=None,
        )
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="mpt http", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(listening), self.loop).result()

    def close(self) -> None:
        """Closes the connections of unfinished requests too."""
        if not self._thread.is_alive():
            return
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    async def _start(self, listening: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listening, backlog=BACKLOG).start()


def _is_own_fault(record: logging.LogRecord) -> bool:
    """A client that sends broken HTTP gets a 400. It should not also get to write tracebacks into the log."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
