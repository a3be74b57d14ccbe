"""The episode function behind `rollout.tools` and `rollout.environment`: answer, run the calls, and go on."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from mpt.config.rollout import RolloutConfig
from mpt.data.chat.messages import normalized_chat
from mpt.data.chat.probes import ANSWER, QUESTION, RESULT
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.chat.responses import ResponseParser
from mpt.data.prompts import ENVIRONMENT_COLUMN
from mpt.data.tokenizer import Chat
from mpt.errors import UsageError, require, suggestion
from mpt.plugins import load_callable
from mpt.rollout.answer import BudgetSpent
from mpt.rollout.environments import EnvironmentFactory, EnvironmentPool
from mpt.rollout.episode import TOOL_TEMPLATE_ADVICE, Episode
from mpt.rollout.tools import Tool, Toolbox, error_text, schemas_of
from mpt.rollout.user_code import call_without_blocking

Environments = EnvironmentFactory | Mapping[str, EnvironmentFactory]


class ToolAgent:
    def __init__(self, tools: Sequence[Tool], environments: Environments | None, max_turns: int | None) -> None:
        """With a mapping of environments, each row names its own."""
        self.keeps_environments = True
        """Whether an episode's instance waits for the reward functions before another episode may reset it."""
        self._tools = list(tools)
        self._max_turns = max_turns
        self._is_chosen_by_row = isinstance(environments, Mapping)
        factories = environments if isinstance(environments, Mapping) else {"": environments} if environments else {}
        self._pools = {name: EnvironmentPool(factory) for name, factory in factories.items()}
        self._schemas = {
            name: schemas_of([*tools, *pool.tools_of(pool.example)]) for name, pool in self._pools.items()
        } or {"": schemas_of(tools)}
        self._role_of_complaints = "tool"

    @staticmethod
    def of(config: RolloutConfig, tools: Sequence[Tool], environments: Environments | None) -> "ToolAgent | None":
        """From the keys and from what Python code has passed. None if there are no tools and no environment."""
        require(isinstance(tools, Sequence), f"tools must be a list of functions, not {tools!r:.80}.")
        tools = [*map(load_callable, config.tools), *tools]
        if config.environment:
            require(environments is None, "Give rollout.environment or environment_factory, not both.")
            environments = _load_environments(config.environment)
        if not (tools or environments):
            require(config.max_turns is None, "rollout.max_turns has no effect without tools or an environment.")
            return None
        require(
            not config.function,
            "rollout.function runs its own tools, so it cannot be combined with tools or an environment. To use it, "
            "set 'rollout.tools=[]' rollout.environment=null rollout.max_turns=null, and pass none from Python.",
        )
        return ToolAgent(tools, environments, config.max_turns)

    @property
    def has_environments(self) -> bool:
        return bool(self._pools)

    @property
    def code(self) -> list[Any]:
        """The functions and classes whose change a resumed run reports."""
        return [*self._tools, *(type(pool.example) for pool in self._pools.values())]

    @property
    def description(self) -> list[Any]:
        """All of it that decides the prompts' tokens."""
        return [self._schemas, self.has_environments, self._is_chosen_by_row]

    @property
    def reward_names(self) -> list[str]:
        return [pool.name for pool in self._pools.values() if pool.has_reward]

    def schemas_for(self, environment: Any) -> list[dict[str, Any]]:
        """The tools that the episodes of a row with this `environment` column may call."""
        return self._schemas[self._checked_name(environment)]

    def fit_to(self, renderer: ChatRenderer) -> None:
        """Refuses a chat template through which the tools could never be called."""
        for schemas in filter(None, self._schemas.values()):
            conversation = renderer.read([QUESTION], {"tools": schemas})
            conversation.prompt()
            ResponseParser(renderer).check_tools(conversation, TOOL_TEMPLATE_ADVICE)
            # Some templates take a tool's message only after a call.
            template = conversation.template
            if RESULT["content"] not in template.attempt(template.dialect.translate([QUESTION, ANSWER, RESULT])):
                self._role_of_complaints = "user"

    async def __call__(self, episode: Episode) -> None:
        messages = episode.prompt
        assert not isinstance(messages, str)
        name = self._checked_name(episode.columns.get(ENVIRONMENT_COLUMN))
        pool = self._pools.get(name)
        if pool is None:
            await self._converse(episode, messages, Toolbox(self._tools, episode.notices), self._schemas[name])
            return

        lease = await pool.lease()
        row = {"prompt": messages, **episode.columns}
        if self._is_chosen_by_row:
            del row[ENVIRONMENT_COLUMN]
        observation = await call_without_blocking(partial(lease.instance.reset, **row), lease.thread)
        messages = _with_observation(messages, observation)
        episode.record.prompt = messages
        toolbox = Toolbox([*self._tools, *pool.tools_of(lease.instance)], episode.notices, lease.thread)
        await self._converse(episode, messages, toolbox, self._schemas[name])
        if pool.has_reward:
            # What goes wrong from here on is a failure, and not the budget's doing.
            episode.is_out_of_budget = False
            reward = await call_without_blocking(lease.instance.get_reward, lease.thread)
            episode.record.rewards[pool.name] = _checked_reward(reward, pool.name)
        if self.keeps_environments:
            episode.record.lease = lease
        else:
            lease.release()

    async def _converse(self, episode: Episode, prompt: Chat, toolbox: Toolbox, schemas: list[dict[str, Any]]) -> None:
        messages = list(prompt)
        with contextlib.suppress(BudgetSpent):
            for turn in itertools.count(1):
                answer = await episode.chat(messages, schemas)
                messages.append(answer.message)
                if answer.finish_reason == "length":
                    return
                if calls := answer.message.get("tool_calls"):
                    results = await toolbox.run(calls)
                    messages += [result.message for result in results]
                    episode.record.tool_calls += len(results)
                    episode.record.tool_errors += sum(result.is_error for result in results)
                elif answer.problem:
                    messages.append({"role": self._role_of_complaints, "content": error_text(answer.problem)})
                    episode.record.tool_calls += 1
                    episode.record.tool_errors += 1
                else:
                    return
                # The last turn's calls have run, since one may submit an answer. Nothing reads their results.
                if turn == self._max_turns:
                    return

    def _checked_name(self, name: Any) -> str:
        if not self._is_chosen_by_row:
            return ""
        if not (isinstance(name, str) and name in self._pools):
            raise UsageError(
                f"the column {ENVIRONMENT_COLUMN} must be one of {', '.join(self._pools)}, not {name!r:.60}."
                + suggestion(str(name), self._pools)
            )
        return name


def _load_environments(specs: str | Mapping[str, str]) -> Environments:
    if isinstance(specs, str):
        return load_callable(specs)
    return {name: load_callable(spec) for name, spec in specs.items()}


def _with_observation(prompt: Chat, observation: Any) -> Chat:
    """What `reset` returns continues the last message."""
    chat = normalized_chat(prompt)
    if observation is None:
        return chat
    require(isinstance(observation, str | list), f"reset must return text or None, not {observation!r:.60}.")
    (observed,) = normalized_chat([{"role": "user", "content": observation}], "what reset returned")
    return [*chat[:-1], chat[-1] | {"content": chat[-1]["content"] + observed["content"]}]


def _checked_reward(reward: Any, name: str) -> float | None:
    if reward is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(reward, str) and math.isfinite(number := float(reward)):
            return number
    raise UsageError(f"{name}.get_reward must return a finite number or None, not {reward!r:.60}.")
