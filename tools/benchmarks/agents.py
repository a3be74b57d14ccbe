"""What episodes cost: many turns against few, the tokens that prefill reads, and thousands of episodes that may fail.

python -m tools.benchmarks.agents turns
python -m tools.benchmarks.agents many
"""

import argparse
import asyncio
import functools
import json
import random
import resource
import statistics
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mpt import GRPOConfig, GRPOTrainer, load_config
from mpt.rollout import Episode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Describe, step by step and with reasons, how you would look for the cause of a failing test. " * 8
RAISING_SHARE = 0.05
HANGING_SHARE = 0.01


async def takes_turns(episode: Episode) -> None:
    """The row says into how many turns the same sampled and appended tokens are cut."""
    turns, tokens = episode.columns["turns"], episode.columns["tokens"]
    for turn in range(turns):
        await episode.generate(max_new_tokens=tokens // turns)
        if turn < turns - 1:
            episode.append(" ok" * (tokens // (turns - 1)))


async def may_fail(episode: Episode) -> None:
    """Two requests through the endpoint, with a tool between them that may raise or hang."""
    client = _client(episode.base_url).with_options(api_key=episode.api_key)
    messages: Any = episode.prompt
    for _ in range(2):
        reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens=4)
        messages += [{"role": "assistant", "content": reply.choices[0].message.content}, messages[0]]
        if len(messages) == 3 and (draw := random.random()) < RAISING_SHARE + HANGING_SHARE:
            if draw < RAISING_SHARE:
                raise ConnectionError("The sandbox has gone.")
            await asyncio.Event().wait()
    episode.reward(random.random())


@functools.cache
def _client(base_url: str) -> Any:
    import openai

    # The default transport scans all of its waiting requests at each event, which takes minutes with thousands.
    return openai.AsyncOpenAI(base_url=base_url, api_key="none", http_client=openai.DefaultAioHttpClient())


def make_trainer(model: str, function: str, rows: list[dict[str, Any]], keys: dict[str, Any]) -> GRPOTrainer:
    settings = {"model.path": model, "rollout.function": f"{__name__}:{function}", "train.precision": "fp32", **keys}
    config = load_config(None, settings, GRPOConfig)
    return GRPOTrainer(config, prompts=rows, reward_fn=lambda completions: [0.0] * len(completions))


def time_turns(model: str, turns: int, tokens: int, prompts: int, samples: int, repeats: int) -> dict[str, float]:
    chats = ([{"role": "user", "content": f"{row}. {QUESTION}"}] for row in range(prompts))
    rows = [{"prompt": chat, "turns": turns, "tokens": tokens} for chat in chats]
    keys = {"rollout.prompts_per_step": prompts, "rollout.samples_per_prompt": samples, "rollout.ignore_eos": True}
    trainer = make_trainer(model, "takes_turns", rows, keys | {"rollout.max_new_tokens": 8 * tokens})
    seconds = []
    for _ in range(repeats):
        experience = trainer.collect()
        times = trainer.stopwatch.take()
        seconds.append(times["time/generate"] + times["time/tools"])
    trainer.close()
    read = sum(int((~sample.loss_mask).sum()) for sample in experience.samples)
    read += sum(len(sample.prompt_ids) for sample in experience.samples[::samples])
    return {
        "turns": turns,
        "seconds": round(statistics.median(seconds), 2),
        "tokens": sum(len(sample.completion_ids) for sample in experience.samples),
        "distinct_unsampled_tokens": read,
        "prefill_tokens": experience.metrics["rollout/prefill_tokens"] or 0,
    }


def run_many(model: str, episodes: int, steps: int, timeout: float) -> None:
    """A tiny random model, so that the episodes' own costs are what is measured."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
        config = AutoConfig.from_pretrained(model, num_attention_heads=2, num_key_value_heads=2, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)
        rows = [{"prompt": [{"role": "user", "content": f"Task {row}."}]} for row in range(episodes)]
        keys = {"rollout.prompts_per_step": episodes // 4, "rollout.samples_per_prompt": 4, "rollout.timeout": timeout}
        trainer = make_trainer(folder, "may_fail", rows, keys | {"rollout.max_new_tokens": 256})
        for _ in range(steps):
            metrics = trainer.train_step()
            shown = {name: metrics[name] for name in ("rollout/failed", "rollout/turns", "time/generate", "time/tools")}
            print(json.dumps({"step": trainer.step, **shown, "resident_mib": _resident_mib()}), flush=True)
        trainer.close()


def _resident_mib() -> int:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() >> 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=("turns", "many"))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, nargs="+", default=[2, 20])
    parser.add_argument("--tokens", type=int, default=200, help="sampled in an episode; about as many are appended")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--episodes", type=int, default=5000)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=60)
    options = parser.parse_args()
    if options.workload == "many":
        run_many(options.model, options.episodes, options.steps, options.timeout)
        return
    for turns in options.turns:
        result = time_turns(options.model, turns, options.tokens, options.prompts, options.samples, options.repeats)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
