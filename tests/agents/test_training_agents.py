"""Agents written for other libraries train unchanged, on exactly the tokens that they sampled."""

import asyncio
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from mpt import GRPOConfig, GRPOTrainer, PPOTrainer, load_config
from mpt.data.sample import Sample
from mpt.rollout.runner import EpisodeRunner
from mpt.training.round_journal import RoundJournal
from tests.agents.scripted import contexts_of
from tests.agents.tool_model import ADD_SCHEMA, QUESTIONS, add
from tests.daily.commands import mpt
from tests.daily.test_eval import assert_reproduces, journalled
from tests.ranks import run_ranks
from tests.tiny import read_rows
from tests.training.recording import assert_gradients_close, record_run
from tests.training.test_ppo_oracle import by_transformers_names


@functools.cache
def blocking_client():
    return openai.OpenAI(base_url="http://127.0.0.1:1", api_key="none")


def plain_agent(episode):
    """It streams, and drops the reasoning, as most loops around this client do."""
    client = blocking_client().with_options(base_url=episode.base_url, api_key=episode.api_key)
    messages = episode.prompt
    for _ in range(3):
        with client.chat.completions.stream(model="gpt-5", messages=messages, tools=[STRICT_ADD]) as stream:
            message = stream.get_final_completion().choices[0].message
        if not message.tool_calls:
            break
        messages.append({"role": "assistant", "content": message.content, "tool_calls": message.tool_calls})
        for call in message.tool_calls:
            result = json.loads(call.function.arguments).get("a")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


STRICT_ADD = {"type": "function", "function": ADD_SCHEMA["function"] | {"strict": True}}


async def sdk_agent(episode):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="counter", instructions="Use the tool.", tools=[agents.function_tool(add)])
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        settings = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        result = await agents.Runner.run(agent, episode.prompt, run_config=settings)
    return {"final": result.final_output}


class Tally:
    def reset(self, **_) -> str:
        self.total = 0
        return ""

    def add(self, a: int) -> int:
        """Adds one.

        Args:
            a: A number.
        """
        self.total += a
        return a + 1

    def get_reward(self) -> float:
        return self.total


def twice_the_tally(environments, **_):
    return [2 * environment.total for environment in environments]


async def branching_agent(episode):
    """Dropped reasoning, parallel calls, a sub-agent and a summary."""
    lead = [{"role": "system", "content": "You lead, and others help."}, *episode.prompt]
    first = await episode.chat(lead)
    episode.reward(len(first.token_ids) % 3)
    later = [*lead, first.message | {"reasoning_content": None, "thinking": None, "reasoning": None}]
    later.append({"role": "tool", "content": "2"})
    await asyncio.gather(episode.chat(later), episode.chat(later))
    await episode.chat([{"role": "user", "content": "What now?"}], max_new_tokens=5)
    await episode.chat([lead[0], {"role": "user", "content": "Count, in short."}], max_new_tokens=5)


def digits(completions, **_):
    """Differs between most samples."""
    return [sum(int(each) for each in json.dumps(completion) if each in "1234") % 7 for completion in completions]


def agent_config(model, folder, schema=GRPOConfig, **changes):
    folder.mkdir(exist_ok=True)
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "output": folder / "output",
        "model.path": model,
        "data.train": str(folder / "prompts.jsonl"),
        "reward.function": f"{__name__}:digits",
        "rollout.prompts_per_step": 2,
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 300,
        "rollout.temperature": 0.8,
        "rollout.max_failure_share": 0,
        "optim.clip_norm": None,
        "train.steps": 1,
        "train.precision": "fp32",
    }
    return load_config(None, settings | {key.replace("__", "."): value for key, value in changes.items()}, schema)


def gradients_of_separate_paths(config, rows):
    """GRPO's first gradient, from transformers run on each turn's own context."""
    model = AutoModelForCausalLM.from_pretrained(config.model.path)
    rewards = torch.tensor([float(row["reward"]) for row in rows]).view(-1, config.rollout.samples_per_prompt)
    advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    loss = tokens = 0
    for row, advantage in zip(rows, advantages, strict=True):
        mask = np.array(row.get("loss_mask", [1] * len(row["completion_ids"])), bool)
        sample = Sample(np.array(row["prompt_ids"]), np.array(row["completion_ids"]), mask, 0)
        sample.parents = np.array(row["parents"]) if "parents" in row else None
        turns = []
        for context, token in contexts_of(sample):
            if turns and turns[-1][0] == context:
                turns[-1] = ([*context, token], turns[-1][1] + 1)
            else:
                turns.append(([*context, token], 1))
        logprobs = []
        for ids, count in turns:
            logits = model(torch.tensor([ids[:-1]])).logits[0, -count:] / config.rollout.temperature
            logprobs.append(logits.log_softmax(1)[range(count), ids[-count:]])
        logprobs = torch.cat(logprobs)
        torch.testing.assert_close(logprobs, torch.tensor(row["logprobs"])[mask], atol=1e-4, rtol=0)
        loss, tokens = loss - advantage * logprobs.sum(), tokens + len(logprobs)
    (loss / tokens).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_trains_as_transformers_would(config, run):
    actual = by_transformers_names(run["updates"]["actor"][0]["gradients"], config.model.path)
    assert_gradients_close(actual, gradients_of_separate_paths(config, run["rollouts"][0]))


@pytest.mark.parametrize(
    ("keys", "branches"),
    [
        ({"rollout__function": f"{__name__}:plain_agent"}, True),
        ({"rollout__function": f"{__name__}:sdk_agent"}, False),
        ({"rollout__tools": ["tests.agents.tool_model:add"]}, False),
        ({"rollout__environment": f"{__name__}:Tally", "reward__function": None}, False),
    ],
    ids=["openai", "openai-agents", "tools", "environment"],
)
def test_an_agent_calls_its_tool_and_is_trained_on_what_it_sampled(tool_model, tmp_path, keys, branches):
    config = agent_config(tool_model, tmp_path, **keys)
    run = record_run(config)
    (rows,), (metrics,) = run["rollouts"], run["metrics"]
    with_results = [row for row in rows if any(message["role"] == "tool" for message in row["messages"])]
    assert len(with_results) >= 6 and all(("parents" in row) == branches for row in with_results)
    turns = sum(message["role"] == "assistant" for row in rows for message in row["messages"])
    assert (metrics["rollout/turns"], metrics["rollout/failed"]) == (turns, 0)
    assert_trains_as_transformers_would(config, run)


def test_reward_functions_read_each_samples_environment(tool_model, tmp_path):
    config = agent_config(tool_model, tmp_path, reward__function=None, train__steps=2, lora__rank=2)
    run = record_run(config, environment_factory=Tally, reward_fn=twice_the_tally)
    for row in (row for rows in run["rollouts"] for row in rows):
        calls = [call["function"] for message in row["messages"] for call in message.get("tool_calls", ())]
        total = sum(call["arguments"]["a"] for call in calls)
        assert (row["rewards"], row["reward"]) == ({"twice_the_tally": 2 * total, "Tally": total}, 3 * total)


def interrupt_once_an_episode_has_ended(words):
    """Environments run in threads, so no count of engine steps says when that is."""
    ended = []
    saved_form, write = EpisodeRunner.saved_form, RoundJournal.write

    def write_and_interrupt(*arguments):
        write(*arguments)
        if ended:
            raise InterruptedError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(EpisodeRunner, "saved_form", lambda *arguments: ended.append(1) or saved_form(*arguments))
        patch.setattr(RoundJournal, "is_due", lambda *_: True)
        patch.setattr(RoundJournal, "write", write_and_interrupt)
        mpt("eval", *words)


@pytest.mark.slow
@pytest.mark.parametrize("reward", [None, f"{__name__}:twice_the_tally"])
def test_an_interrupted_mpt_eval_of_an_environment_repeats_the_runs_own(tool_model, tmp_path, reward):
    keys = {"rollout__environment": f"{__name__}:Tally", "reward__function": reward, "rollout__max_batch": 2}
    keys |= {"data__eval": str(tmp_path / "prompts.jsonl"), "eval__samples_per_prompt": 2, "eval__temperature": 0.8}
    config = agent_config(tool_model, tmp_path, **keys)
    record_run(config)
    words = config.output, f"output={tmp_path / 'evaluated'}"
    interrupt_once_an_episode_has_ended(words)
    # A function that reads the environment needs it alive, so its episodes are not kept.
    assert bool(journalled(tmp_path / "evaluated")) == (reward is None)
    mpt("eval", *words)
    assert_reproduces(tmp_path / "evaluated", Path(config.output), 1, exact=False)


def record_all(configs):
    return [record_run(config) for config in configs]


def branching_config(model, folder, **changes):
    return agent_config(model, folder, rollout__function=f"{__name__}:branching_agent", **changes)


def test_a_branching_episode_has_the_gradients_of_its_paths_with_or_without_the_prefix_cache(tool_model, tmp_path):
    configs = [branching_config(tool_model, tmp_path / str(on), rollout__prefix_cache=on) for on in (True, False)]
    cached, uncached = record_all(configs)
    assert_trains_as_transformers_would(configs[0], cached)
    assert [row["messages"] for row in cached["rollouts"][0]] == [row["messages"] for row in uncached["rollouts"][0]]
    # A branch that starts behind the model's short window is read again.
    assert cached["metrics"][0]["rollout/prefill_tokens"] < uncached["metrics"][0]["rollout/prefill_tokens"]


def test_with_full_attention_a_branching_episode_reads_no_token_twice(tool_model, tmp_path):
    model = shutil.copytree(tool_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"sliding_window": None}))
    configs = [branching_config(str(model), tmp_path / str(on), rollout__prefix_cache=on) for on in (True, False)]
    runs = record_all(configs)
    cached, uncached = (run["metrics"][0]["rollout/prefill_tokens"] for run in runs)
    (rows,) = runs[0]["rollouts"]
    prompts = {tuple(row["prompt_ids"]) for row in rows}
    unsampled = sum(map(len, prompts)) + sum(row["loss_mask"].count(0) for row in rows)
    assert cached <= unsampled < uncached


@pytest.mark.slow
def test_agents_train_on_any_layout(tool_model, tmp_path):
    environment = {"rollout__environment": f"{__name__}:Tally", "reward__function": f"{__name__}:twice_the_tally"}
    tool = "tests.agents.tool_model:add"
    configs = [
        branching_config(tool_model, tmp_path / "sharded", parallel__tp=2, parallel__pp=2),
        agent_config(tool_model, tmp_path / "replicas", parallel__tp=2, **environment),
        agent_config(tool_model, tmp_path / "apart", rollout__ranks=2, rollout__tp=2, rollout__tools=[tool]),
    ]
    for config, run in zip(configs, run_ranks(4, record_all, configs)[0], strict=True):
        assert_trains_as_transformers_would(config, run)


@pytest.mark.parametrize("agent", ["function", "environment"])
def test_partial_rollouts_of_agents_resume_and_train_each_group_once(tool_model, tmp_path, agent):
    keys = {"rollout__function": f"{__name__}:branching_agent"}
    if agent == "environment":
        keys = {"rollout__environment": f"{__name__}:Tally", "reward__function": f"{__name__}:twice_the_tally"}
    keys |= {"rollout__max_staleness": 1, "rollout__samples_per_prompt": 2, "train__precision": "bf16"}
    for steps in (1, 3):
        trainer = PPOTrainer(agent_config(tool_model, tmp_path, PPOTrainer.schema, train__steps=steps, **keys))
        assert all(row["actor/grad_norm"] > 0 for row in trainer.train())
        trainer.close()
    rows = [row for step in (1, 2, 3) for row in read_rows(tmp_path / "output" / "rollouts" / f"step_{step}.jsonl")]
    groups = [row["group"] for row in rows[::2]]
    assert len(set(groups)) == 6 and set(groups) >= set(range(4))
    assert all(row["messages"][-1]["role"] == "assistant" and row["reward"] is not None for row in rows)


def test_a_dry_run_shows_the_tools_and_an_environment_needs_no_data(tool_model, tmp_path):
    config = agent_config(tool_model, tmp_path, data__train=None, reward__function=None)
    assert '"name": "add"' in "".join(GRPOTrainer(config, environment_factory=Tally).preview())
