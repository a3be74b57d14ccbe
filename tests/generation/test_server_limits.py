"""What the server does with too much input, and with clients that are slow, broken or gone."""

import asyncio
import contextlib
import gzip
import json
import socket
import threading

import aiohttp
import openai
import pytest

from mpt.generation.server import routes, transport
from tests.generation.oracle import make_engine
from tests.generation.serving import serving_here, wait_for
from tests.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def server(long_model):
    with serving_here(make_engine(long_model)) as server:
        yield server


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=100)
    connection.sendall(data)
    return connection


def head(length, *headers):
    lines = ["POST /v1/completions HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *headers, "", ""]
    return "\r\n".join(lines).encode()


def post(**fields):
    body = json.dumps(fields).encode()
    return head(len(body)) + body


def status_of(connection):
    with connection, connection.makefile("rb") as answer:
        return int(answer.readline().split()[1])


@contextlib.contextmanager
def paused(server):
    """The engine takes no step in this block, so what is admitted stays in the queue."""
    worker, resume = server.routes.worker, threading.Event()
    worker.wait = resume.wait
    worker.send(resume.wait)
    try:
        yield
    finally:
        resume.set()


def test_500_requests_with_n_1024_fill_the_queue_and_the_rest_are_refused(server):
    async def flood():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            body = {"prompt": [1], "n": 1024, "max_tokens": 4000, "stream": True}
            responses = await asyncio.gather(*(session.post("/v1/completions", json=body) for _ in range(500)))
            refusals = [(await each.json(), each.headers) for each in responses if each.status == 429]
            for response in responses:
                response.close()
            return refusals

    with paused(server):
        refusals = asyncio.run(flood())
        wait_for(lambda: not server.routes._sequences.used)
    assert len(refusals) == 500 - 16384 // 1024
    assert all("server.max_sequences" in body["error"]["message"] for body, _ in refusals)
    assert all(int(headers["Retry-After"]) > 0 for _, headers in refusals)
    assert server.call("/v1/completions", {"prompt": [1], "max_tokens": 1})[0] == 200
    assert server.health()["running"] == server.health()["waiting"] == 0


def test_the_openai_client_retries_a_refusal(long_model, monkeypatch):
    monkeypatch.setattr("mpt.generation.server.admission.RETRY_AFTER_SECONDS", 0.01)
    with serving_here(make_engine(long_model), max_sequences=1) as server, contextlib.ExitStack() as full:
        full.enter_context(server.routes._sequences.holding(1))
        with server.client() as client, pytest.raises(openai.RateLimitError, match="max_sequences"):
            client.completions.create(model="tiny", prompt="a")
        with server.client(max_retries=1) as client:
            # The queue empties once the refusal has arrived. A request that is alone may then exceed the limit.
            client._client.event_hooks["response"].append(lambda _: full.close())
            assert len(client.completions.create(model="tiny", prompt="a", max_tokens=1, n=2).choices) == 2


def test_queued_prompt_tokens_are_bounded(long_model, monkeypatch):
    monkeypatch.setattr(routes, "MAX_QUEUED_TOKENS", 100)
    with serving_here(make_engine(long_model)) as server:
        with paused(server):
            first = connect(server, post(prompt=[1] * 60, max_tokens=1))
            wait_for(lambda: server.routes._tokens.used)
            status, reply = server.call("/v1/completions", {"prompt": [1] * 60})
        assert (status, status_of(first)) == (429, 200)
        assert "100 tokens" in reply["error"]["message"]


def nested(depth):
    return b'{"prompt": [1], "max_tokens": 1, "metadata": %b%b}' % (b"[" * (depth - 1), b"]" * (depth - 1))


def test_json_may_be_nested_64_deep(server):
    assert server.call("/v1/completions", nested(64))[0] == 200
    for depth in (65, 900, 100_000):
        status, reply = server.call("/v1/completions", nested(depth))
        assert (status, "64 levels" in reply["error"]["message"]) == (400, True)


def test_an_answer_that_would_not_fit_in_memory_is_refused(server):
    body = {"prompt": [1] * 4000, "n": 1024, "max_tokens": 0, "echo": True, "logprobs": 20}
    status, reply = server.call("/v1/completions", body)
    assert (status, "stream=true" in reply["error"]["message"]) == (400, True)


def test_a_compressed_body_counts_at_its_full_size(server):
    body = gzip.compress(b" " * (20 << 20), 1)
    assert status_of(connect(server, head(len(body), "Content-Encoding: gzip") + body)) == 413


ESCAPES = "\x1b]0;title\x07\u202e\ud800" + "x" * 50_000


@pytest.mark.parametrize(
    "fields",
    [
        {ESCAPES: 1},
        {"model": ESCAPES},
        {"n": ESCAPES},
        {"n": 10**4000},
        {"temperature": 10**4000},
        {"logit_bias": {ESCAPES: 1}},
        {"messages": [ESCAPES]},
        {"messages": [{"role": "user", "content": [{"type": ESCAPES}]}]},
    ],
    ids=lambda fields: ascii(fields)[:20],
)
def test_an_error_repeats_only_a_little_plain_text(server, fields):
    is_chat = "messages" in fields
    path, body = ("/v1/chat/completions", fields) if is_chat else ("/v1/completions", {"prompt": [1]} | fields)
    status, reply = server.call(path, body)
    message = reply["error"]["message"]
    assert status in (400, 404)
    assert message.isprintable()
    assert len(message) < 1000


def test_broken_http_is_refused_and_not_logged(server, caplog):
    assert status_of(connect(server, head(1, "\x1b[2J"))) == 400
    assert status_of(connect(server, head(9, "Content-Encoding: gzip") + b"not gzip!")) == 400
    assert server.call("/health")[0] == 200
    assert not caplog.records


def test_stalled_uploads_are_bounded_and_block_no_small_request(long_model, monkeypatch):
    monkeypatch.setattr(transport, "MAX_UNPARSED_BYTES", 1 << 20)
    with serving_here(make_engine(long_model)) as server:
        budget = server.routes._transport._unparsed
        idle = [connect(server, b"POST /v1/comp") for _ in range(200)]
        stalled = connect(server, head(2 << 20) + b" " * (budget.limit + 1))
        wait_for(lambda: budget.used == budget.limit)
        large = {"prompt": [1], "max_tokens": 1, "user": "x" * 100_000}
        assert server.call("/v1/completions", large)[0] == 429
        assert server.call("/v1/completions", {"prompt": [1], "max_tokens": 1})[0] == 200
        for connection in (stalled, *idle):
            connection.close()
        wait_for(lambda: not budget.used)
        assert server.call("/v1/completions", large)[0] == 200


def test_slow_clients_are_cut_off(long_model):
    with serving_here(make_engine(long_model), timeout=1) as server:
        silent, half_a_body = connect(server), connect(server, head(100) + b"{")
        # These answers are 30 MB each, which no socket's buffer holds.
        large = {"prompt": [100] * 4000, "max_tokens": 0, "n": 1024, "return_token_ids": True}
        deaf = [connect(server, post(**large, stream=stream)) for stream in (False, True)]
        assert all(connection.recv(12) == b"HTTP/1.1 200" for connection in deaf)
        wait_for(lambda: not server.routes._sequences.used)
        assert status_of(half_a_body) == 408
        assert silent.recv(1) == b""
        for connection in (silent, *deaf):
            connection.close()
