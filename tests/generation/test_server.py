import asyncio
import http.client
import json
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from mpt import Layout
from mpt.cli.main import build_app
from mpt.config.data import DataConfig
from mpt.config.inference import ServerConfig
from mpt.data.prompt_encoder import PromptEncoder
from mpt.generation import SamplingConfig
from mpt.generation.server.routes import Routes
from mpt.generation.server.worker import Worker
from mpt.parallel.axis import Axis
from tests.generation.oracle import make_engine, next_logprobs, token_logprobs
from tests.generation.serving import TOKEN, serving, wait_for
from tests.tiny import VOCAB, make_model, make_tokenizer, save_model

# The client marks the completions endpoint so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PAGES, PAGE_BYTES = 300, 6144
LONG = {"max_position_embeddings": 4096}
CHAT = [{"role": "user", "content": "hi"}]
IDS = {"return_token_ids": True, "logprobs": 0}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    for seed in (0, 1):
        save_model(folder / str(seed), seed=seed, **LONG)
    return folder


@pytest.fixture(scope="module")
def server(weights):
    budget = f"rollout.cache_gib={PAGES * PAGE_BYTES / 2**30}"
    with serving(weights / "0", budget, f"server.weights_dir={weights}") as server:
        yield server
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def engine(weights):
    return make_engine(weights / "0")


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture
def name(client):
    (model,) = client.models.list().data
    return model.id


def complete(server, **body):
    status, reply = server.call("/v1/completions", IDS | body)
    assert status == 200, reply
    return reply["choices"]


def reload(server, path, version=0, token=TOKEN):
    return server.call("/mpt/reload", {"path": str(path), "version": version}, token)


def open_request(server, **body):
    """A client that never reads its answer."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps({"ignore_eos": True} | body))
    return connection


def assert_equals_the_engine(server, engine):
    sampling = SamplingConfig(30, 0.8, 0.9, 40, 4, stop=["e"], stop_ids=[5, 6])
    fields = {"max_tokens": 30, "temperature": 0.8, "top_p": 0.9, "top_k": 40, "stop": "e", "stop_token_ids": [5, 6]}
    prompts = [[3, 4, 5], list(range(40))]
    expected = engine.generate(prompts, sampling, [11, 11])
    assert {each.finish_reason for each in expected} == {"stop", "length"}
    for choice, each in zip(complete(server, prompt=prompts, n=4, seed=11, **fields), expected, strict=True):
        assert (choice["token_ids"], choice["finish_reason"]) == (each.tokens, each.finish_reason)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(each.logprobs, abs=2e-5)
        assert choice["weight_versions"] == [0] * len(each.tokens)
        assert choice["text"] == "".join(
            VOCAB[token] for token in each.tokens[: -1 if each.finish_reason == "stop" else None]
        )


def test_choices_equal_the_engines(server, engine):
    assert_equals_the_engine(server, engine)


def test_a_sample_continues_in_chunks(server):
    prompt, fields = [3, 4, 5], {"seed": 2, "ignore_eos": True}
    whole = complete(server, prompt=prompt, max_tokens=20, n=3, **fields)[2]["token_ids"]
    fields |= {"max_tokens": 4, "sample_index": 2, "session": "s", "stop": [make_tokenizer().decode(whole[10:14])]}
    tokens, reason = [], "length"
    while reason == "length" and len(tokens) < 20:
        (choice,) = complete(server, prompt=prompt + tokens, generated=len(tokens), **fields)
        tokens, reason = tokens + choice["token_ids"], choice["finish_reason"]
    assert (tokens, reason) == (whole[:14], "stop")


def test_openai_completions_stream_what_they_return(client, name):
    options = {"model": name, "prompt": ["the dog", "a"], "n": 2, "seed": 1, "max_tokens": 25, "stop": ["a", "xy"]}
    for extra in ({"logprobs": 0}, {"logprobs": 0, "echo": True}, {"logprobs": 2}):
        whole = client.completions.create(**options, **extra, frequency_penalty=0, user="someone")
        *chunks, last = client.completions.create(
            **options, **extra, stream=True, stream_options={"include_usage": True}
        )
        # The second request finds more in the cache.
        counts = {"prompt_tokens", "completion_tokens", "total_tokens"}
        assert last.usage.model_dump(include=counts) == whole.usage.model_dump(include=counts)
        assert whole.usage.prompt_tokens == 8
        assert (len(chunks) > 4) == (extra == {"logprobs": 0})
        for choice in whole.choices:
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            assert "".join(each.text for each in own) == choice.text
            assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
            assert [at for each in own for at in each.logprobs.text_offset] == choice.logprobs.text_offset


def test_openai_chat(client, name):
    options = {"model": name, "max_completion_tokens": 9, "seed": 4, "extra_body": {"return_token_ids": True}}
    whole = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=3, **options)
    (choice,), prompt = whole.choices, make_tokenizer().encode("u:hi<eos>a:")
    assert whole.prompt_token_ids == prompt
    assert choice.message.role == "assistant"
    assert choice.message.content == make_tokenizer().decode(choice.token_ids, skip_special_tokens=True)
    rows = next_logprobs(make_model(**LONG), prompt + choice.token_ids)[len(prompt) - 1 : -1]
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert (entry.token, entry.logprob) == (VOCAB[token], pytest.approx(float(row[token]), abs=2e-5))
        assert [rival.token for rival in entry.top_logprobs] == [VOCAB[best] for best in row.topk(3).indices]
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    with client.chat.completions.stream(messages=parts, **options) as events:
        assert events.until_done().current_completion_snapshot.choices[0].message.content == choice.message.content
    with pytest.raises(openai.BadRequestError, match="tools"):
        client.chat.completions.create(
            messages=CHAT, tools=[{"type": "function", "function": {"name": "f"}}], **options
        )


@pytest.mark.parametrize("new_tokens", [0, 2])
def test_echo_scores_the_prompt(client, name, new_tokens):
    prompts = [[9], list(range(1, 101)) * 2]
    reply = client.completions.create(
        model=name, prompt=prompts, max_tokens=new_tokens, echo=True, logprobs=2, temperature=0
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        logprobs, ids = choice.logprobs, [VOCAB.index(token) for token in choice.logprobs.tokens]
        assert (ids[: len(prompt)], len(ids)) == (prompt, len(prompt) + new_tokens)
        assert choice.text == "".join(logprobs.tokens)
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        rows = next_logprobs(make_model(**LONG), ids)[:-1]
        assert logprobs.token_logprobs[1:] == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=2e-5)
        for top, token, row in zip(logprobs.top_logprobs[1:], ids[1:], rows, strict=True):
            wanted = {VOCAB[each]: float(row[each]) for each in (*row.topk(2).indices, token)}
            assert top == pytest.approx(wanted, abs=2e-5)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "64 levels deep"),
        (b"[]", 400, "JSON object"),
        (b" " * (9 << 20), 413, "size"),
        ({"prompt": None}, 400, "prompt is required"),
        ({"prompt": []}, 400, "no tokens"),
        ({"prompt": [1, 101]}, 400, "Token ids"),
        ({"prompt": [10**30]}, 400, "Token ids"),
        ({"prompt": [1.5]}, 400, "text or token ids"),
        ({"prompt": "\ud800"}, 400, "Unicode"),
        ({"stop": ["\ud800"]}, 400, "stop"),
        ({"stop": [""]}, 400, "stop"),
        ({"stop_token_ids": [[1]]}, 400, "stop_token_ids"),
        ({"max_tokens": 4096}, 400, "4096 positions"),
        ({"max_tokens": "3"}, 400, "max_tokens must be an integer"),
        ({"temperature": 1e-40}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"top_p": 0}, 400, "top_p"),
        ({"n": 10**6}, 400, "n must"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"generated": 2}, 400, "generated"),
        ({"presence_penalty": 2.5}, 400, "presence_penalty must be from -2 to 2"),
        ({"min_p": "0"}, 400, "min_p must be a number"),
        ({"top_k": -2}, 400, "top_k must be from -1 to"),
        ({"stream": 1}, 400, "stream must be true or false"),
        ({"stop": 1}, 400, "stop must be a string or a list"),
        ({"cache_salt": "s" * 257}, 400, "cache_salt"),
        ({"logit_bias": {"1": 5}}, 400, "logit_bias"),
        ({"best_of": 3}, 400, "best_of"),
        ({"temprature": 1}, 400, "Did you mean temperature"),
        ({"model": "other"}, 404, "other"),
        ({"messages": []}, 400, "empty"),
        ({"messages": ["hi"]}, 400, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests_name_their_cause(server, body, status, cause):
    is_chat = isinstance(body, dict) and "messages" in body
    body = body if isinstance(body, bytes) or is_chat else {"prompt": [1]} | body
    found, reply = server.call("/v1/chat/completions" if is_chat else "/v1/completions", body)
    assert found == status
    assert cause in reply["error"]["message"]


def test_200_concurrent_requests_finish_within_the_cache_budget(server, engine):
    prompts, readings = [[1 + index % 100, 1 + index // 100] * 20 for index in range(200)], []

    async def crowd():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:

            async def ask(seed, prompt):
                body = IDS | {"prompt": prompt, "seed": seed, "max_tokens": 24}
                async with session.post("/v1/completions", json=body) as response:
                    return (await response.json())["choices"][0]["token_ids"]

            answers = asyncio.gather(*map(ask, range(200), prompts))
            while not answers.done():
                readings.append(await asyncio.to_thread(server.health))
                await asyncio.sleep(0.02)
            return await answers

    assert asyncio.run(crowd()) == [each.tokens for each in engine.generate(prompts, SamplingConfig(24), range(200))]
    assert max(reading["waiting"] for reading in readings) > 0
    assert all(reading["cache_pages"] == PAGES >= reading["free_pages"] >= 0 for reading in readings)
    assert server.health()["free_pages"] == PAGES


@pytest.mark.parametrize("streams", [False, True])
def test_a_dropped_client_frees_its_cache(server, streams):
    # Far more work than fits into the wait below, unless it is cancelled.
    connection = open_request(server, prompt=[1], max_tokens=4000, n=200, stream=streams, **IDS)
    wait_for(lambda: server.health()["running"])
    connection.close()
    wait_for(lambda: server.health()["free_pages"] == PAGES, 20)
    assert server.health()["running"] == server.health()["waiting"] == 0


def test_a_client_that_stops_reading_blocks_nobody(server, engine):
    # An answer of 30 MB, which no socket's buffer holds.
    connection = open_request(
        server, prompt=[100] * 4000, max_tokens=0, n=1024, echo=True, stream=True, return_token_ids=True
    )
    response = connection.getresponse()
    assert response.status == 200
    assert_equals_the_engine(server, engine)
    response.close()
    connection.close()
    wait_for(lambda: server.health()["free_pages"] == PAGES)


def assert_reloads_in_flight(server, count):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(complete, server, prompt=[1, 2], max_tokens=count, ignore_eos=True)
        wait_for(lambda: server.health()["running"])
        assert reload(server, "1", 5) == (200, {"weight_version": 5})
        assert server.health()["weight_version"] == 5
        (choice,) = answer.result()
    assert reload(server, "0")[0] == 200
    border = choice["weight_versions"].index(5)
    assert choice["weight_versions"] == [0] * border + [5] * (count - border)
    assert border > 0
    old, new = (token_logprobs(make_model(seed=seed, **LONG), [1, 2], choice["token_ids"]) for seed in (0, 1))
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(old[:border] + new[border:], abs=5e-5)


def test_a_request_in_flight_continues_on_reloaded_weights(server):
    assert_reloads_in_flight(server, 4000 if torch.cuda.is_available() else 400)


def test_a_refused_reload_leaves_the_old_weights_serving(server, engine, weights, tmp_path):
    outside = Path(save_model(tmp_path, seed=1, **LONG))
    tensors = load_file(outside / "model.safetensors")

    def without_weights(name):
        return shutil.copytree(outside, weights / name, ignore=shutil.ignore_patterns("*.safetensors"))

    (weights / "link").symlink_to(outside)
    (without_weights("linked_file") / "model.safetensors").symlink_to(outside / "model.safetensors")
    index = json.dumps({"weight_map": dict.fromkeys(tensors, str(outside / "model.safetensors"))})
    (without_weights("index") / "model.safetensors.index.json").write_text(index)
    torch.save(tensors, without_weights("pickle") / "pytorch_model.bin")
    index = json.dumps({"weight_map": dict.fromkeys(tensors, "../pickle/pytorch_model.bin")})
    (without_weights("pickle_index") / "model.safetensors.index.json").write_text(index)
    (without_weights("cut") / "model.safetensors").write_bytes((outside / "model.safetensors").read_bytes()[:-9])
    save_file(tensors | {"model.norm.weight": torch.ones(3)}, without_weights("shape") / "model.safetensors")
    save_model(weights / "other", num_hidden_layers=2, **LONG)
    causes = dict.fromkeys([outside, f"../{outside.name}", "link", "linked_file", "index"], "outside")
    causes |= {"absent": "no such folder", "pickle": "has no model.safetensors", "cut": "cannot be read"}
    causes |= {"pickle_index": "not a safetensors", "shape": "model.norm.weight", "other": "num_layers", "a\0": "null"}
    for path, cause in causes.items():
        status, reply = reload(server, path, 9)
        assert (status, cause in reply["error"]["message"]) == (400, True), reply
    assert [reload(server, "1", 9, token)[0] for token in (None, "wrong", "é")] == [401] * 3
    assert_equals_the_engine(server, engine)


@pytest.mark.parametrize(("folder", "token"), [(None, TOKEN), ("weights", "")])
def test_reloading_is_off_without_a_token_or_a_folder(engine, folder, token):
    encoder = PromptEncoder(engine.tokenizer, DataConfig())
    with pytest.raises(aiohttp.web.HTTPForbidden):
        asyncio.run(Routes(Worker(engine), encoder, "model", ServerConfig(weights_dir=folder), token).reload(None))


@pytest.mark.slow
def test_a_failing_engine_ends_the_process(tmp_path):
    tensors = load_file(Path(save_model(tmp_path), "model.safetensors"))
    tensors["model.norm.weight"] = torch.full((32,), torch.nan)
    save_file(tensors, tmp_path / "nan")
    (tmp_path / "nan").replace(tmp_path / "model.safetensors")
    with serving(tmp_path) as server:
        with pytest.raises(ConnectionError):
            complete(server, prompt=[1])
        assert server.process.wait(30) != 0
        assert "not finite" in server.log.read_text()


def test_data_parallel_ranks_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(Layout, "create", lambda _: Layout(dp=Axis(2), world=Axis(2)))
    result = CliRunner().invoke(build_app(), ["serve", f"model.path={tiny}", "server.port=0"])
    assert "2 processes, but parallel.tp x parallel.pp is 1" in str(result.exception)


@pytest.mark.slow
def test_tp_and_pp_serve_alike_and_outlast_the_time_out_when_idle(weights, engine):
    settings = "parallel.tp=2", "parallel.pp=2", "parallel.timeout=10", f"server.weights_dir={weights}"
    with serving(weights / "0", *settings, processes=4) as server:
        time.sleep(11)
        assert reload(server, "absent")[0] == 400
        assert_reloads_in_flight(server, 60)
        assert_equals_the_engine(server, engine)
        logprobs = complete(server, prompt=[3, 4, 5], max_tokens=0, echo=True)[0]["logprobs"]["token_logprobs"]
        assert logprobs[1:] == pytest.approx(token_logprobs(make_model(**LONG), [3], [4, 5]), abs=2e-5)
        server.process.terminate()
        server.process.wait(20)
        assert "mpt rank" not in server.log.read_text()
