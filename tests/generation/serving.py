"""Starts and stops a real server on loopback: an `mpt serve` process, or threads of this one."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai

from mpt.config.data import DataConfig
from mpt.config.inference import ServerConfig
from mpt.data.prompt_encoder import PromptEncoder
from mpt.generation.server.routes import Routes
from mpt.generation.server.serving import listening
from mpt.generation.server.worker import Worker

TOKEN = "test-token"


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None
    log: Path | None = None
    routes: Routes | None = None

    def call(self, path, body=None, token=None):
        """The status and JSON of a GET or, with a body, of a POST."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {token}"} if token else {})
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=100)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def health(self):
        return self.call("/health")[1]

    def client(self, max_retries=0):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=max_retries, http_client=http_client
        )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def serving(model, *settings, processes=1, token=TOKEN, threads=1):
    """An fp32 server on a free port, unless `settings` (`key=value`) say otherwise. Several processes use torchrun."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *(launcher if processes > 1 else []), "-m", "mpt", "serve", f"model.path={model}"]
    command += ["server.port=0", "train.precision=fp32", *settings]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
    environment["MPT_SERVER_TOKEN"] = token or ""
    if processes > 1:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        process = subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2], stdout=file, stderr=file)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving on (\S+)\n", log.read_text())

        try:
            yield Server(wait_for(address)[1], process, log)
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()


@contextlib.contextmanager
def serving_here(engine, chat_template=None, **keys):
    """Serves `engine` as "tiny" without the seconds that a process takes to start. `keys` are `ServerConfig`'s."""
    worker, config = Worker(engine), ServerConfig(port=0, **keys)
    encoder = PromptEncoder(engine.tokenizer, DataConfig(chat_template=chat_template))
    routes = Routes(worker, encoder, "tiny", config, TOKEN)
    thread = threading.Thread(target=worker.run, daemon=True)
    with listening(routes, config) as url:
        thread.start()
        try:
            yield Server(url, routes=routes)
        finally:
            worker.send(worker.stop)
            thread.join()
