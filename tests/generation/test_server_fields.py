"""The fields that OpenAI's and vLLM's clients send."""

import inspect

import openai
import pytest

from mpt.generation import SamplingConfig
from tests.generation.oracle import make_engine
from tests.generation.serving import serving_here

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT = [{"role": "user", "content": "hi"}]
# The documented default of each of the client's parameters, or some value where none changes an answer.
OPENAI_DEFAULTS = {
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "logit_bias": {},
    "n": 1,
    "best_of": 1,
    "echo": False,
    "temperature": 1.0,
    "top_p": 1.0,
    "stream": False,
    "top_logprobs": 0,
    "suffix": "",
    "verbosity": "medium",
    "tools": [],
    "tool_choice": "none",
    "parallel_tool_calls": True,
    "functions": [],
    "function_call": "none",
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "prediction": {"type": "content", "content": "a"},
    "user": "u",
    "safety_identifier": "u",
    "metadata": {"a": "b"},
    "store": False,
    "service_tier": "auto",
    "prompt_cache_key": "k",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "explicit"},
}
# The defaults other than null in vLLM's CompletionRequest and ChatCompletionRequest, at commit 002032ee.
VLLM_SHARED = {
    "n": 1,
    "stop": [],
    "stream": False,
    "echo": False,
    "use_beam_search": False,
    "length_penalty": 1.0,
    "stop_token_ids": [],
    "include_stop_str_in_output": False,
    "ignore_eos": False,
    "min_tokens": 0,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "bad_words": [],
    "priority": 0,
    "request_id": "8a1f",
    "routed_experts_prompt_start": 0,
    "return_token_offsets": False,
    # These are null in the request, and then default to the following.
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "thinking_token_budget": -1,
}
VLLM_COMPLETION = VLLM_SHARED | {"add_special_tokens": True}
VLLM_CHAT = VLLM_SHARED | {
    "logprobs": False,
    "top_logprobs": 0,
    "tool_choice": "none",
    "parallel_tool_calls": True,
    "include_reasoning": True,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "add_special_tokens": False,
    "return_mm_kwargs": True,
}


@pytest.fixture(scope="module")
def client(tiny):
    with serving_here(make_engine(tiny, prefill_tokens=32)) as server, server.client() as client:
        yield client


@pytest.mark.parametrize("is_chat", [False, True])
def test_every_default_is_accepted_and_changes_nothing(client, is_chat):
    create = client.chat.completions.create if is_chat else client.completions.create
    asked = {"model": "tiny", "seed": 1, "max_tokens": 6} | ({"messages": CHAT} if is_chat else {"prompt": "hi"})
    names = inspect.signature(create).parameters.keys() - {"extra_headers", "extra_query", "extra_body", "timeout"}
    expected = create(**asked).choices
    assert create(**{name: OPENAI_DEFAULTS.get(name) for name in names} | asked).choices == expected
    assert create(**asked, extra_body=VLLM_CHAT if is_chat else VLLM_COMPLETION).choices == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True},
        {"skip_special_tokens": False},
        {"include_stop_str_in_output": True},
        {"add_special_tokens": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"truncate_prompt_tokens": 2},
        {"reasoning_effort": "low"},
        {"chat_template": "{{ 1 }}"},
        {"echo": True},
    ],
    ids=str,
)
def test_a_value_that_would_change_the_answer_is_refused_by_name(client, fields):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        client.chat.completions.create(model="tiny", messages=CHAT, extra_body=fields)


def test_top_logprobs_need_no_max_tokens(client):
    """The model's context is longer than rollout.prefill_tokens, as most are."""
    reply = client.chat.completions.create(
        model="tiny", messages=CHAT, logprobs=True, top_logprobs=2, extra_body={"ignore_eos": True}
    )
    (choice,) = reply.choices
    assert (reply.usage.total_tokens, choice.finish_reason) == (32, "length")
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * reply.usage.completion_tokens


@pytest.mark.parametrize(
    "setting",
    [{"min_p": 0.6}, {"presence_penalty": -2}, {"frequency_penalty": 2}, {"repetition_penalty": 0.3}],
    ids=str,
)
def test_each_sampling_setting_reaches_the_engine(client, tiny, setting):
    def sampled(**fields):
        fields |= {"ignore_eos": True, "return_token_ids": True}
        reply = client.completions.create(model="tiny", prompt=[3, 4], max_tokens=40, seed=5, extra_body=fields)
        return reply.choices[0].token_ids

    (expected,) = make_engine(tiny).generate([[3, 4]], SamplingConfig(40, ignore_eos=True, **setting), [5])
    assert sampled(**setting) == expected.tokens != sampled()


def test_usage_says_what_was_cached_and_a_salt_shares_nothing(client):
    def ask(salt):
        fields = {"cache_salt": salt, "return_token_ids": True}
        reply = client.completions.create(model="tiny", prompt=[7] * 49, max_tokens=1, n=2, extra_body=fields)
        return reply.usage.prompt_tokens_details.cached_tokens, sum(each.prefill_tokens for each in reply.choices)

    assert ask("a") == ask("b") == (0, 48)
    assert ask("a") == (48, 0)
