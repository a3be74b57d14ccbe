"""Times each kind of work at a small size and at ten times that: python -m tools.benchmarks.growth [NAME ...]

The models are random, with 3 layers of width 160, so mpt's own overheads weigh much. A trainer's time is that of its
second step. A command's time includes its start.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpt
from tests.tiny import MOE_ARCHITECTURES, MORE_ARCHITECTURES, save_model
from tools.benchmarks.model_shapes import even_share
from tools.benchmarks.parts import quietly, sentences, timed
from tools.benchmarks.step.workloads import SMOL

SIZES = {"hidden_size": 160, "intermediate_size": 416, "max_position_embeddings": 4096}
ROLLOUT = {"prompts_per_step": 5, "samples_per_prompt": 6, "max_new_tokens": 56, "ignore_eos": True}
SCHEMAS = {
    mpt.GRPOTrainer: mpt.GRPOConfig,
    mpt.DistillTrainer: mpt.DistillConfig,
    mpt.RewardTrainer: mpt.RewardModelConfig,
    mpt.DPOTrainer: mpt.DPOConfig,
    mpt.PretrainTrainer: mpt.PretrainConfig,
}
Case = Callable[[Path, int], float]
"""From a scratch folder and a factor for the size to seconds."""


def model_in(folder: Path, family: str = "llama", seed: int = 0) -> str:
    # The tests give Phi-3 rotary factors for a smaller head.
    fields = {"rope_parameters": None} if family == "phi3" else {}
    return save_model(folder / f"{family}{seed}", family, seed, **SIZES | fields)


def chats(count: int, words: int = 12) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": text}] for text in sentences(count, words)]


def second_step(kind: Any, keys: dict[str, Any], **data: Any) -> float:
    trainer = quietly(kind, mpt.load_config(None, keys, SCHEMAS[kind]), **data)
    quietly(trainer.train_step)
    seconds = timed(trainer.train_step)
    trainer.close()
    return seconds


def rl_step(folder: Path, family: str = "llama", keys: dict[str, Any] | None = None, **rollout: Any) -> float:
    rollout = ROLLOUT | rollout
    keys = {"model.path": model_in(folder, family), "rollout": rollout} | (keys or {})
    prompts = chats(2 * rollout["prompts_per_step"])
    if "teacher.path" in keys:
        return second_step(mpt.DistillTrainer, keys, prompts=prompts)
    return second_step(mpt.GRPOTrainer, keys, prompts=prompts, reward_fn=even_share)


def grpo(folder: Path, factor: int, family: str = "llama", **options: Any) -> float:
    return rl_step(folder, family, prompts_per_step=5 * factor, **options)


def long_answers(folder: Path, factor: int) -> float:
    return rl_step(folder, prompts_per_step=2, max_new_tokens=150 * factor)


def distillation(folder: Path, factor: int) -> float:
    return grpo(folder, factor, keys={"teacher.path": model_in(folder, "qwen3", seed=1)})


async def four_turns(episode: Any) -> None:
    for _ in range(3):
        await episode.generate(max_new_tokens=10)
        episode.append("ok")
    await episode.generate(max_new_tokens=10)


async def three_branches(episode: Any) -> None:
    answer = await episode.chat(episode.prompt, max_new_tokens=10)
    for question in ("Why?", "How?", "Is that all?"):
        await episode.chat([*episode.prompt, answer.message, {"role": "user", "content": question}], max_new_tokens=10)


def episodes(folder: Path, factor: int, function: Callable[..., Any]) -> float:
    return grpo(folder, factor, function=f"tools.benchmarks.growth:{function.__name__}", max_new_tokens=400)


def preferences(folder: Path, factor: int, kind: Any) -> float:
    texts = sentences(3 * 48 * factor, 30)
    pairs = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in zip(*[texts] * 3, strict=True)]
    return second_step(kind, {"model.path": model_in(folder), "train.batch_size": 24 * factor}, pairs=pairs)


def command(*arguments: object) -> float:
    return timed(subprocess.run, [sys.executable, "-m", "mpt", *map(str, arguments)], check=True, capture_output=True)


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def pretraining(folder: Path, factor: int) -> float:
    model = model_in(folder)
    documents = write_rows(folder / "documents.jsonl", [{"text": text} for text in sentences(2000, 90)])
    command("preprocess", f"data.train={documents}", f"tokenizer.path={model}", f"output={folder / 'tokens'}")
    keys = {"model.path": model, "data.train": str(folder / "tokens"), "data.sequence_length": 600}
    return second_step(mpt.PretrainTrainer, keys | {"train.batch_size": 6 * factor})


def loading_chats(folder: Path, factor: int) -> float:
    """With a real tokenizer and template, and no token cache."""
    answers = [{"role": "assistant", "content": text} for text in sentences(3000 * factor, 60)]
    rows = [{"messages": [*chat, answer] * 2} for chat, answer in zip(chats(len(answers), 20), answers, strict=True)]
    keys = {"model.path": SMOL, "data.train": str(write_rows(folder / "chats.jsonl", rows)), "data.cache_gib": 0}
    return timed(mpt.SFTTrainer, mpt.load_config(None, keys, mpt.SFTConfig))


def sampling_command(folder: Path, factor: int, name: str, key: str, *keys: str) -> float:
    prompts = write_rows(folder / "prompts.jsonl", [{"prompt": chat} for chat in chats(400 * factor)])
    common = [f"model.path={model_in(folder)}", f"{key}={prompts}", f"output={folder / 'output'}.jsonl"]
    return command(name, *common, "rollout.max_new_tokens=56", *keys)


CASES: dict[str, Case] = {
    **{name: functools.partial(grpo, family=name) for name in ("llama", *MOE_ARCHITECTURES, *MORE_ARCHITECTURES)},
    "lora": functools.partial(grpo, keys={"lora.rank": 12}),
    "long-answers": long_answers,
    "agents": functools.partial(episodes, function=four_turns),
    "trees": functools.partial(episodes, function=three_branches),
    "distill": distillation,
    "reward": functools.partial(preferences, kind=mpt.RewardTrainer),
    "dpo": functools.partial(preferences, kind=mpt.DPOTrainer),
    "pretrain": pretraining,
    "chats": loading_chats,
    "eval": lambda folder, factor: sampling_command(
        folder, factor, "eval", "data.eval", "reward.function=tests.tiny:vowel_share"
    ),
    "generate": lambda folder, factor: sampling_command(folder, factor, "generate", "data.input"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no case is called {', '.join(sorted(unknown))}")
    for name in options.names or CASES:
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            small, large = CASES[name](Path(first), 1), CASES[name](Path(second), 10)
        print(f"{name}: {small:.2f} s, {large:.2f} s, {large / small:.1f} times", flush=True)


if __name__ == "__main__":
    main()
