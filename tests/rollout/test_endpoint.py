"""The endpoint of episodes, through the real `openai` client and the real agents SDK. The model is a script."""

import asyncio
import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import agents
import aiohttp
import openai
import pytest

from mpt.data.chat.messages import normalized_chat
from mpt.data.chat.renderer import ChatRenderer
from mpt.errors import UsageError
from mpt.rollout.answer import Answer, BudgetSpent
from mpt.rollout.endpoint import EpisodeEndpoint
from tests.data.templates import tokenizer_of

agents.set_tracing_disabled(True)

QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]
ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": ADD}]
IDS = tokenizer_of("qwen3").text_to_ids("5<|im_end|>")


def call(call_id, name="add", **arguments):
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}


def answer(content="", calls=None, reasoning=None, finish_reason="stop"):
    (message,) = normalized_chat(
        [{"role": "assistant", "content": content, "tool_calls": calls, "reasoning": reasoning}]
    )
    return Answer(message, IDS, [-0.5, -0.25], 11, finish_reason)


CALLING = answer("Let me see.", [call("c1", a=2, b=3), call("c2", a=4, b=4)], "Ünits first.")


class Script:
    """Gives its answers in turn, and then the last one again. An exception among them is raised."""

    def __init__(self, *answers):
        self.answers, self.requests = answers, []

    async def chat(self, messages, tools=None, **options):
        self.requests.append({"messages": messages, "tools": tools, **options})
        given = self.answers[min(len(self.requests), len(self.answers)) - 1]
        if isinstance(given, BaseException):
            raise given
        return given


class Hanging:
    def __init__(self):
        self.started, self.cancelled = threading.Event(), threading.Event()

    async def chat(self, *_, **__):
        self.started.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


@pytest.fixture(scope="module")
def endpoint():
    endpoint = EpisodeEndpoint(ChatRenderer(tokenizer_of("qwen3")))
    yield endpoint
    endpoint.close()


@pytest.fixture(scope="module")
def connect(endpoint):
    """The client checks every reply against OpenAI's schema."""
    http_client = openai.DefaultHttpxClient(trust_env=False)
    options = {"base_url": endpoint.base_url, "api_key": "none", "_strict_response_validation": True}
    with openai.OpenAI(**options, http_client=http_client) as client:
        yield lambda agent: client.with_options(
            api_key=endpoint.open(agent), _extra_kwargs={"_strict_response_validation": True}
        )


def async_client(endpoint, agent):
    http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.open(agent), http_client=http_client)


def essence(message):
    calls = [(each["id"], each["function"]) for each in message.get("tool_calls", [])]
    return message["role"], message["content"], calls


def test_a_message_that_a_client_sends_back_is_the_one_that_was_sampled(connect):
    script = Script(CALLING, answer("5"))
    client = connect(script)
    options = {"stop": "END", "max_tokens": 7, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    first = client.chat.completions.create(model="any", messages=QUESTION, tools=TOOLS, **options)
    (choice,) = first.choices
    assert (choice.finish_reason, first.model) == ("tool_calls", "any")
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (11, 2)
    assert choice.message.reasoning_content == choice.message.reasoning == "Ünits first."
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"a": 2, "b": 3}
    assert script.requests[0] == {
        "messages": QUESTION,
        "tools": TOOLS,
        "stop": ["END"],
        "max_new_tokens": 7,
        "chat_template_kwargs": {"enable_thinking": True},
    }

    result = {"role": "tool", "tool_call_id": "c1", "content": "5"}
    second = client.chat.completions.create(model="any", messages=[*QUESTION, choice.message, result], logprobs=True)
    assert script.requests[1]["messages"] == [*QUESTION, CALLING.message, result]
    logprobs = [(entry.token, entry.logprob) for entry in second.choices[0].logprobs.content]
    assert logprobs == [("5", -0.5), ("<|im_end|>", -0.25)]


@pytest.mark.parametrize("given", [CALLING, answer(calls=[call("c1")]), answer(), answer("5", finish_reason="length")])
def test_streams_add_up_to_the_whole_reply(connect, given):
    client, asked = connect(Script(given)), {"model": "m", "messages": QUESTION, "n": 2}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
        streamed = events.until_done().current_completion_snapshot
    assert streamed.usage == whole.usage
    assert whole.usage.completion_tokens == 4
    for one, other in zip(streamed.choices, whole.choices, strict=True):
        assert one.finish_reason == other.finish_reason
        assert essence(normalized_chat([one.message])[0]) == essence(given.message)

    response = client.responses.create(model="m", input="hi")
    events = list(client.responses.create(model="m", input="hi", stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.status == response.status
    assert (response.status == "incomplete") == (given.finish_reason == "length")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    assert [item.model_dump(exclude={"id"}) for item in done] == [
        item.model_dump(exclude={"id"}) for item in response.output
    ]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text == given.message["content"]


@pytest.mark.parametrize("by_id", [False, True])
def test_the_responses_api_gives_the_chat_that_the_chat_api_gives(connect, by_id):
    script = Script(CALLING, answer("5"))
    client = connect(script)
    asked = {"model": "m", "instructions": "Be exact.", "tools": [{"type": "function", "strict": True, **ADD}]}
    with client.responses.stream(input=QUESTION[0]["content"], max_output_tokens=9, **asked) as events:
        first = events.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.usage.input_tokens, first.usage.output_tokens) == (11, 2)

    results = [{"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "5"}]}]
    if by_id:
        second = client.responses.create(input=results, previous_response_id=first.id, **asked)
    else:
        second = client.responses.create(input=[*QUESTION, *first.output, *results], **asked)
    assert second.output_text == "5"
    system, result = {"role": "system", "content": "Be exact."}, {"role": "tool", "tool_call_id": "c1", "content": "5"}
    assert script.requests[1]["messages"] == [system, *QUESTION, CALLING.message, result]
    assert (script.requests[0]["tools"], script.requests[0]["max_new_tokens"]) == (TOOLS, 9)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        connect(script).responses.create(input=results, previous_response_id=first.id, **asked)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("uses_responses", [False, True])
def test_an_agent_of_the_sdk_calls_tools_and_hands_off(endpoint, uses_responses, streams):
    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    handing_off = answer(calls=[call("c0", "transfer_to_adder")])
    script = Script(handing_off, CALLING, answer("It is 5.", reasoning="Done."))
    adder = agents.Agent(name="adder", instructions="Add.", tools=[add])
    triage = agents.Agent(name="triage", instructions="Choose.", handoffs=[adder])

    async def run():
        async with async_client(endpoint, script) as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=uses_responses)
            config = agents.RunConfig(model_provider=provider)
            if not streams:
                return await agents.Runner.run(triage, QUESTION[0]["content"], run_config=config)
            result = agents.Runner.run_streamed(triage, QUESTION[0]["content"], run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert (result.final_output, result.last_agent) == ("It is 5.", adder)
    assert result.context_wrapper.usage.requests == 3
    last = script.requests[-1]
    assert [tool["function"]["name"] for tool in last["tools"]] == ["add"]
    system, question, first, _, second, *results = last["messages"]
    assert (system["content"], question) == ("Add.", QUESTION[0])
    assert [essence(first), essence(second)] == [essence(handing_off.message), essence(CALLING.message)]
    assert [(each["tool_call_id"], each["content"]) for each in results] == [("c1", "5"), ("c2", "8")]


def test_sampling_settings_are_ignored_and_reported_once():
    ignored, script = [], Script(answer("5"))
    endpoint = EpisodeEndpoint(ChatRenderer(tokenizer_of("qwen3")), ignored.append)

    async def run():
        async with async_client(endpoint, script) as client:
            await client.chat.completions.create(model="m", messages=QUESTION, temperature=0, seed=1, top_p=None)
            await client.responses.create(model="m", input="hi", temperature=2, extra_body={"min_p": 0.1})

    asyncio.run(run())
    endpoint.close()
    endpoint.close()
    assert ignored == ["seed", "temperature", "min_p"]


def test_tool_choice_none_shows_no_tools_and_calls_can_be_limited_to_one(connect):
    script = Script(CALLING)
    asked = {"model": "m", "messages": QUESTION, "tools": TOOLS}
    reply = connect(script).chat.completions.create(**asked, parallel_tool_calls=False)
    assert [each.id for each in reply.choices[0].message.tool_calls] == ["c1"]
    connect(script).chat.completions.create(**asked, tool_choice="none")
    assert [request["tools"] for request in script.requests] == [TOOLS, None]


@pytest.mark.parametrize(
    ("api", "fields", "cause"),
    [
        ("chat", {"tool_choice": "required"}, "tool_choice"),
        ("chat", {"tool_choice": {"type": "function", "function": {"name": "add"}}}, "tool_choice"),
        ("chat", {"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ("chat", {"tools": [{"type": "custom"}]}, r"tools\[0\].type"),
        ("chat", {"tools": [{"type": "function", "function": {}}]}, r"tools\[0\].function.name is required"),
        ("chat", {"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
        ("chat", {"stop_token_ids": [1]}, "stop_token_ids"),
        ("chat", {"max_tokens": 0}, "max_tokens"),
        ("responses", {"tool_choice": "required"}, "tool_choice"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("responses", {"input": [{"type": "function_call", "name": "add"}]}, r"input\[0\].call_id is required"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"conversation": "c"}, "conversation"),
        ("responses", {"background": True}, "background"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_honoured_is_refused_by_name(connect, api, fields, cause):
    script = Script()
    client = connect(script)
    with pytest.raises(openai.BadRequestError, match=cause):
        if api == "chat":
            client.chat.completions.create(model="m", messages=QUESTION, extra_body=fields)
        else:
            client.responses.create(model="m", input="hi", extra_body=fields)
    assert not script.requests


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (BudgetSpent(), 400, "context_length_exceeded"),
        (UsageError("no template"), 400, None),
        (KeyError("a"), 500, "episode_failed"),
        (SystemExit(), 500, "episode_failed"),
        (asyncio.CancelledError(), 401, "invalid_api_key"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("streams", [False, True])
def test_a_failure_has_its_status_and_is_not_retried(connect, error, status, code, streams):
    script = Script(error)
    with pytest.raises(openai.APIStatusError) as raised:
        connect(script).chat.completions.create(model="m", messages=QUESTION, stream=streams)
    assert (raised.value.status_code, raised.value.code, len(script.requests)) == (status, code, 1)


def test_closing_a_key_cancels_its_requests_and_no_others(endpoint, connect):
    hanging = Hanging()
    client, other = connect(hanging), connect(Script(answer("5")))
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(client.chat.completions.create, model="m", messages=QUESTION, n=2)
        assert hanging.started.wait(60)
        endpoint.close_key(client.api_key)
        assert isinstance(in_flight.exception(), openai.AuthenticationError)
    assert hanging.cancelled.is_set()
    for key in (client.api_key, "wrong"):
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key=key).models.list()
    assert other.chat.completions.create(model="m", messages=QUESTION).choices[0].message.content == "5"


def test_a_client_that_leaves_cancels_its_call(endpoint):
    hanging = Hanging()

    async def run():
        async with async_client(endpoint, hanging) as client:
            request = asyncio.create_task(client.responses.create(model="m", input="hi"))
            assert await asyncio.to_thread(hanging.started.wait, 60)
            request.cancel()

    asyncio.run(run())
    assert hanging.cancelled.wait(60)


def test_concurrent_episodes_get_their_own_answers_and_leave_nothing_behind(endpoint):
    count = 500
    all_waiting, alive = asyncio.Barrier(count), weakref.WeakSet()

    class Echo:
        def __init__(self, number):
            self.number = number
            alive.add(self)

        async def chat(self, *_, **__):
            await all_waiting.wait()
            return answer(str(self.number))

    async def episode(session, number):
        key = endpoint.open(Echo(number))
        headers = {"Authorization": f"Bearer {key}"}
        async with session.post(f"{endpoint.base_url}/responses", json={"input": "hi"}, headers=headers) as response:
            reply = await response.json()
        endpoint.close_key(key)
        return reply["output"][0]["content"][0]["text"]

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            texts = await asyncio.gather(*(episode(session, number) for number in range(count)))
            # By the time of this answer, the endpoint's loop has dealt with every closed key.
            await session.get(f"{endpoint.base_url}/models")
            return texts

    assert asyncio.run(run()) == list(map(str, range(count)))
    gc.collect()
    assert not alive
