"""mpt's own tool loop: every kind of trouble in a call goes back to the model."""

import asyncio
import json
import re
import sqlite3
import threading

import pytest

from mpt.cli.keyed import read_settings
from mpt.config.rl import GRPOConfig
from mpt.config.rollout import RolloutConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.errors import UsageError
from mpt.rollout.notices import Notices
from mpt.rollout.tool_agent import ToolAgent
from mpt.rollout.tools import Toolbox
from tests.agents.scripted import Script, assert_each_token_is_trained_once_in_its_context
from tests.data.templates import tokenizer_of
from tests.data.tiny import user


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: The numerator.
        b: The denominator.
    """
    return a / b


async def shout(text: str) -> str:
    """Shouts.

    Args:
        text: Any text.
    """
    return text.upper() + "\ud800"


class Counter:
    made = 0

    def __init__(self):
        Counter.made += 1

    @property
    def broken(self):
        raise AssertionError("A property is no tool.")

    def reset(self, start, **_):
        self.count = start
        return f" It is {start}."

    def step(self) -> int:
        """Counts one up."""
        self.count += 1
        return self.count

    async def get_reward(self):
        return self.count


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def play(agent, *turns, **options):
    script = Script(tokenizer_of("qwen2_5"), [f"{turn}<|im_end|>" for turn in turns], [user("Go.")], **options)
    agent.fit_to(script.renderer)
    asyncio.run(agent(script.episode))
    assert_each_token_is_trained_once_in_its_context(script)
    return script.sample()


class Database:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def reset(self, **_):
        self.connection.execute("SELECT 1")

    def query(self, sql: str) -> str:
        """Runs a query.

        Args:
            sql: The query.
        """
        return self.connection.execute(sql).fetchone()[0]

    def get_reward(self):
        return self.query("SELECT 2")


def test_an_environment_stays_on_one_thread():
    agent = ToolAgent([], Database, None)
    # The first episode keeps the first instance, so the second gets a new one.
    for _ in range(2):
        record = play(agent, call("query", sql="SELECT 7"), "Done.").episode
        assert (record.messages[1]["content"], record.rewards) == ("7", {"Database": 2})


def test_results_errors_and_malformed_calls_all_reach_the_model():
    sample = play(
        ToolAgent([divide, shout], None, None),
        f"{call('divide', a=6, b=3)}\n{call('shout', text='hi')}",
        call("divide", a=1, b=0),
        call("divide", c=1),
        call("multiply"),
        '<tool_call>\n{"name": "divide", \n</tool_call>',
        "Done.",
    )
    record = sample.episode
    results = [message["content"] for message in record.messages if message["role"] == "tool"]
    assert results[:2] == ["2.0", "HI?"]
    errors = [json.loads(result)["error"] for result in results[2:]]
    assert errors[0] == "ZeroDivisionError: division by zero" and "'c'" in errors[1] and "divide, shout" in errors[2]
    assert (len(errors), record.turns, record.tool_calls, record.tool_errors) == (4, 6, 6, 4)
    assert record.messages[-1] == {"role": "assistant", "content": "Done."} and sample.parents is None


def test_an_environment_is_reset_scored_and_used_again():
    agent, made = ToolAgent([], {"count": Counter}, 2), Counter.made
    for start in (3, 7):
        record = play(agent, call("step"), call("step"), columns={"start": start, "environment": "count"}).episode
        assert record.prompt == record.opening == [user(f"Go. It is {start}.")]
        # The last turn's call has run, but its result is no part of the completion.
        assert record.rewards == {"Counter": start + 2}
        assert [message["role"] for message in record.messages] == ["assistant", "tool", "assistant"]
        record.lease.release()
    assert Counter.made == made


def test_an_environment_is_scored_when_the_budget_ends_its_episode():
    record = play(ToolAgent([], Counter, None), call("step"), call("step"), budget=45, columns={"start": 0}).episode
    assert (record.turns, record.rewards) == (1, {"Counter": 1})


def test_the_console_shows_where_a_tool_raised():
    def divide():
        return 1 / 0

    said = []
    asyncio.run(
        Toolbox([divide], Notices(said.append)).run([{"id": "", "function": {"name": "divide", "arguments": {}}}])
    )
    (frame,) = [line for line in said[0].splitlines() if line.startswith('  File "')]
    assert frame.endswith("in divide")


def test_blocking_tools_all_run_at_once():
    barrier = threading.Barrier(100)

    def meet():
        return barrier.wait(timeout=60)

    async def run_all():
        calls = [{"id": "", "function": {"name": "meet", "arguments": {}}}]
        return await asyncio.gather(*(Toolbox([meet], Notices()).run(calls) for _ in range(100)))

    assert {result.message["content"] for (result,) in asyncio.run(run_all())} == set(map(str, range(100)))


@pytest.mark.parametrize(
    ("keys", "tools", "environment", "message"),
    [
        ({}, [lambda x: x], None, "needs type hints, and a docstring"),
        ({}, [divide, divide], None, "Two tools are named divide"),
        ({}, divide, None, "must be a list"),
        ({}, [], object, "has no reset method"),
        ({"function": "a.py:b"}, [divide], None, "runs its own tools"),
        ({"max_turns": 3}, [], None, "has no effect without tools"),
        ({"environment": f"{__name__}:Counter"}, [], Counter, "not both"),
        ({"tools": ["divide"]}, [], None, "file.py:name"),
    ],
)
def test_mistakes_are_named_at_the_start(keys, tools, environment, message):
    with pytest.raises(UsageError, match=message):
        ToolAgent.of(RolloutConfig(**keys), tools, environment)


def test_the_keys_that_the_refusal_names_turn_a_job_with_tools_into_one_with_an_agent():
    keys = ["tool_use", "rollout.function=agent.py:run"]
    with pytest.raises(UsageError, match="runs its own tools") as refusal:
        ToolAgent.of(read_settings(keys, GRPOConfig).rollout, [], None)
    remedy = re.findall(r"rollout\.\w+=(?:null|\[\])", str(refusal.value))
    assert ToolAgent.of(read_settings([*keys, *remedy], GRPOConfig).rollout, [], None) is None


def test_a_template_without_tools_is_refused():
    with pytest.raises(UsageError, match=r"does not show tools.*data\.chat_template"):
        ToolAgent([divide], None, None).fit_to(ChatRenderer(tokenizer_of("phi3")))
