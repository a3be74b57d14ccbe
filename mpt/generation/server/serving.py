"""Starts and stops the server: the engine on the main thread of every rank, HTTP on a thread of the first."""

import contextlib
import os
import signal
from collections.abc import Iterator

from mpt.config.generation import TOKEN_VARIABLE
from mpt.config.inference import ServerConfig
from mpt.data.prompt_encoder import PromptEncoder
from mpt.errors import UsageError
from mpt.generation.engine import Engine
from mpt.generation.server.listener import Listener
from mpt.generation.server.routes import Routes
from mpt.generation.server.worker import Worker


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
    try:
        listener = Listener(routes.application(), config.host, config.port, config.timeout)
    except OSError as error:
        raise UsageError(f"Cannot listen on server.host={config.host}, server.port={config.port}: {error}") from None
    routes.worker.report = lambda news: listener.loop.call_soon_threadsafe(routes.deliver, news)
    try:
        yield listener.url
    finally:
        listener.close()
