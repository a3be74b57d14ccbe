"""Starts and stops the server: the engine on the main thread of every rank, HTTP on a thread of the first."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from mpt.config.generation import TOKEN_VARIABLE
from mpt.config.inference import ServerConfig
from mpt.data.prompt_encoder import PromptEncoder
from mpt.errors import UsageError
from mpt.generation.connections import allow_many_connections
from mpt.generation.engine import Engine
from mpt.generation.server.routes import Routes
from mpt.generation.server.worker import Worker

BACKLOG = 2048


def serve(engine: Engine, encoder: PromptEncoder, name: str, config: ServerConfig) -> None:
    """Every rank calls this. It returns on all of them when one gets SIGINT or SIGTERM."""
    worker = Worker(engine)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: worker.stop())
    routes = Routes(worker, encoder, name, config, os.environ.get(TOKEN_VARIABLE, ""))
    worker.replica.barrier()
    with listening(routes, config) if worker.replica.is_first else contextlib.nullcontext() as url:
        if url:
            print(f"Serving on {url}", flush=True)
        worker.run()
    # NCCL cannot shut down while a graph holds its collectives, and the signal handlers keep the engine alive.
    engine.free_memory()


@contextlib.contextmanager
def listening(routes: Routes, config: ServerConfig) -> Iterator[str]:
    """Yields the server's URL."""
    family, host = (socket.AF_INET6, f"[{config.host}]") if ":" in config.host else (socket.AF_INET, config.host)
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise UsageError(f"Cannot listen on server.host={config.host}, server.port={config.port}: {error}") from None
    allow_many_connections()
    logging.getLogger("aiohttp.server").addFilter(_is_own_fault)
    loop = asyncio.new_event_loop()
    routes.worker.report = lambda news: loop.call_soon_threadsafe(routes.deliver, news)
    # Cancelling the handler of a client that has gone is what frees its cache.
    runner = web.AppRunner(
        routes.application(),
        handler_cancellation=True,
        keepalive_timeout=config.timeout,
        shutdown_timeout=0.1,
        access_log=None,
    )
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener, backlog=BACKLOG).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://{host}:{listener.getsockname()[1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def _is_own_fault(record: logging.LogRecord) -> bool:
    """A client that sends broken HTTP gets a 400. It should not also get to write tracebacks into the log."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
