"""Tools and reasoning through the real clients. The model's weights are set so that it recites one Qwen3 turn."""

import asyncio
import itertools
import json

import agents
import openai
import pytest
import torch
from tokenizers import AddedToken

from tests.data.templates import hf_tokenizer, source_of
from tests.generation.oracle import make_engine
from tests.generation.serving import serving_here
from tests.tiny import make_model

agents.set_tracing_disabled(True)

QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]
ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": ADD}]
FIRST_CALL, SECOND_CALL = '\n{"name": "add", "arguments": {"a": 2}}\n', '\n{"name": "add", "arguments": {"a": 3}}\n'
# Each of these is one token, and the model follows each with the next. A token can therefore appear only once.
RECITAL = ["\n", "<think>", "\nTwo ", "and 3.\n", "</think>", "\n\nI will", " add.", "<tool_call>", FIRST_CALL]
RECITAL += ["</tool_call>", f"\n<tool_call>{SECOND_CALL}</tool_call>", "<|im_end|>"]
# In this one the model spells the tags of the second call, inside a token of its own.
SPELLED = RECITAL[-2]


@pytest.fixture(scope="module")
def tokenizer():
    hf = hf_tokenizer("qwen3")
    hf.add_tokens([AddedToken(piece, normalized=False) for piece in RECITAL[1:]])
    return hf


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 2048}
    model = make_model(**sizes, tie_word_embeddings=False, eos_token_id=tokenizer.eos_token_id)
    ids = [tokenizer.encode(piece)[0] for piece in RECITAL]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for place, (token, following) in enumerate(itertools.pairwise(ids)):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[following, place] = 10
    folder = tmp_path_factory.mktemp("reciting")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    # Each token then arrives by itself, which is the hardest case for the reader.
    with serving_here(make_engine(folder, burst=1, speculation="off")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client.with_options(_extra_kwargs={"_strict_response_validation": True})


def test_calls_and_reasoning_come_in_openais_form(client, tokenizer):
    reply = client.chat.completions.create(
        model="tiny", messages=QUESTION, tools=TOOLS, extra_body={"return_token_ids": True}
    )
    prompt = tokenizer.apply_chat_template(QUESTION, tools=TOOLS, add_generation_prompt=True, return_dict=False)
    assert reply.prompt_token_ids == prompt
    (choice,) = reply.choices
    assert choice.finish_reason == "tool_calls"
    assert choice.message.reasoning_content == choice.message.reasoning == "Two and 3."
    assert choice.message.content == f"I will add.{SPELLED.lstrip()}"
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2})

    result = {"role": "tool", "tool_call_id": call.id, "content": "5"}
    later = client.chat.completions.create(
        model="tiny", messages=[*QUESTION, choice.message, result], tools=TOOLS, extra_body={"return_token_ids": True}
    )
    text = tokenizer.decode(later.prompt_token_ids)
    assert "<think>\nTwo and 3.\n</think>" in text
    assert f"<tool_call>{FIRST_CALL}</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n5\n" in text


@pytest.mark.parametrize(
    ("fields", "content", "finish_reason"),
    [
        ({"tools": TOOLS, "max_tokens": 3}, "", "length"),
        ({"tools": TOOLS, "max_tokens": 8}, f"I will add.<tool_call>{FIRST_CALL}", "length"),
        ({"tools": TOOLS, "stop": "l ad"}, "I wil", "stop"),
        ({"tools": TOOLS, "stop": "</tool_call>"}, "I will add.", "tool_calls"),
        ({"tools": TOOLS, "tool_choice": "none"}, "".join(RECITAL[5:-1]).lstrip(), "stop"),
        ({}, "".join(RECITAL[5:-1]).lstrip(), "stop"),
    ],
    ids=["cut in reasoning", "cut in a call", "stop string", "stop at a call", "tool_choice", "no tools"],
)
def test_streamed_pieces_add_up_to_the_whole_answer(client, fields, content, finish_reason):
    asked = {"model": "tiny", "messages": QUESTION, **fields}
    (whole,) = client.chat.completions.create(**asked).choices
    assert (whole.message.content, whole.finish_reason) == (content, finish_reason)
    pieces = [chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [finish_reason]
    assert "".join(piece.delta.content or "" for piece in pieces) == content
    thoughts = [piece.delta.reasoning for piece in pieces if hasattr(piece.delta, "reasoning")]
    assert len(thoughts) > 1
    assert "".join(thoughts) == whole.message.reasoning
    functions = [call.function.to_dict() for piece in pieces for call in piece.delta.tool_calls or []]
    assert functions == [call.function.to_dict() for call in whole.message.tool_calls or []]


def test_the_responses_api_gives_what_the_chat_api_gives(client):
    (choice,) = client.chat.completions.create(model="tiny", messages=QUESTION, tools=TOOLS).choices
    asked = {"model": "tiny", "input": QUESTION, "tools": [{"type": "function", **ADD}]}
    with client.responses.stream(**asked) as events:
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        streamed = events.get_final_response()
    assert len(deltas) > 1
    for response in (streamed, client.responses.create(**asked)):
        reasoning, _, call = response.output
        assert reasoning.content[0].text == choice.message.reasoning
        assert response.output_text == "".join(deltas) == choice.message.content
        assert call.arguments == choice.message.tool_calls[0].function.arguments
        assert response.usage.output_tokens == len(RECITAL) - 1
    assert client.responses.create(**asked, max_output_tokens=3).incomplete_details.reason == "max_output_tokens"
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(**asked, previous_response_id=streamed.id)


@pytest.mark.parametrize("model_class", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_an_agent_of_the_sdk_has_its_tool_called(server, model_class):
    @agents.function_tool
    def add(a: int) -> str:
        """Adds three."""
        return str(a + 3)

    async def run():
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=http_client) as client:
            model = model_class("tiny", client)
            agent = agents.Agent(name="adder", model=model, tools=[add], tool_use_behavior="stop_on_first_tool")
            result = agents.Runner.run_streamed(agent, "What is 2 + 3?")
            assert [event async for event in result.stream_events()]
            return result.final_output

    assert asyncio.run(run()) == "5"


@pytest.mark.parametrize(("name", "cause"), [("smollm2", "does not show tools"), ("mistral_nemo", "response template")])
def test_tools_are_refused_where_they_could_not_work(folder, name, cause):
    with serving_here(make_engine(folder), source_of(name)) as server:
        status, reply = server.call("/v1/chat/completions", {"messages": QUESTION, "tools": TOOLS})
    assert (status, cause in reply["error"]["message"]) == (400, True)
