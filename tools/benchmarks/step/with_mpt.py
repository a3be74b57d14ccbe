"""A workload on mpt, through its Python interface and with its defaults."""

import time
from dataclasses import replace
from typing import Any

import torch

import mpt
from mpt.generation import Engine
from mpt.generation.scheduler import Generation
from mpt.models.dtypes import DTYPES
from tools.benchmarks.model_shapes import even_share
from tools.benchmarks.step.verified import verify
from tools.benchmarks.step.workloads import Workload


def run(
    work: Workload, path: str, rows: list[dict[str, Any]], steps: int, seed: int, settings: list[str]
) -> dict[str, Any]:
    trainer = _trainer(work, path, rows, seed, settings)
    if work.median_tokens:
        _force_lengths(trainer.source.stream.engine.engine, work)
    marks = [time.time()]
    metrics = []
    for _ in range(steps):
        metrics.append(trainer.train_step())
        marks.append(time.time())
        if work.has_reached_goal([metrics[-1].get("reward/mean")]):
            break
    config = trainer.loader.origin.config
    rate = matmul_rate(trainer.layout.device, DTYPES[work.precision])
    return {
        "marks": marks,
        "rewards": [row.get("reward/mean") for row in metrics],
        "tokens": [row.get("rollout/length", 0) * work.prompts * work.samples for row in metrics],
        "phases": [_phases(row) for row in metrics],
        "floor_seconds": needed_flops(work, config, metrics[-1]) / rate,
    }


def _force_lengths(engine: Engine, work: Workload) -> None:
    """Each sample ends at its length as it would at an EOS."""
    add, step = engine.add, engine.step

    def add_with_lengths(ids: Any, sampling: Any, seed: int, first_index: int, generated: int) -> list[Generation]:
        rows = add(ids, sampling, seed, first_index, generated)
        for index, row in enumerate(rows, first_index):
            length = work.forced_length(ids[: len(ids) - generated], index)
            row.sampling = replace(sampling, max_new_tokens=length - generated)
        return rows

    def step_to_eos() -> list[Generation]:
        rows = step()
        for row in rows:
            row.finish_reason = row.finish_reason and "stop"
        return rows

    vars(engine).update(add=add_with_lengths, step=step_to_eos)


def _phases(metrics: dict[str, Any]) -> dict[str, float]:
    return {name.removeprefix("time/"): seconds for name, seconds in metrics.items() if name.startswith("time/")}


def _trainer(work: Workload, path: str, rows: list[dict[str, Any]], seed: int, settings: list[str]) -> Any:
    keys = [f"model.path={path}", f"lora.rank={work.lora_rank}", f"optim.lr={work.lr}", f"train.seed={seed}"]
    keys += [f"train.precision={work.precision}", "data.shuffle=false", f"model.random_init={work.draws_own_weights}"]
    if work.is_sentiment:
        return mpt.PPOTrainer(mpt.load_config("sentiment", [f"train.seed={seed}", *settings]))
    if work.job in ("ppo", "grpo", "distill"):
        keys += [f"rollout.prompts_per_step={work.prompts}", f"rollout.samples_per_prompt={work.samples}"]
        keys += [f"rollout.max_new_tokens={work.new_tokens}", f"rollout.ignore_eos={not work.honours_eos}"]
        if work.teacher:
            keys += [f"teacher.path={work.teacher}", *settings]
            return mpt.DistillTrainer(mpt.load_config(None, keys, mpt.DistillConfig), prompts=rows)
        keys += [f"algorithm.{name}={getattr(work, name)}" for name in ("epochs", "minibatches", "kl_coef")]
        keys.append(f"rollout.max_staleness={work.staleness}")
        trainer = mpt.PPOTrainer if work.job == "ppo" else mpt.GRPOTrainer
        reward = verify if work.is_verified else even_share
        return trainer(mpt.load_config(None, keys + settings, trainer.schema), prompts=rows, reward_fn=reward)
    keys += [f"train.batch_size={work.prompts}", *settings]
    if work.job == "sft":
        return mpt.SFTTrainer(mpt.load_config(None, keys, mpt.SFTConfig), examples=rows)
    if work.job == "reward":
        return mpt.RewardTrainer(mpt.load_config(None, keys, mpt.RewardModelConfig), pairs=rows)
    return mpt.DPOTrainer(mpt.load_config(None, keys, mpt.DPOConfig), pairs=rows)


def needed_flops(work: Workload, config: Any, metrics: dict[str, Any]) -> float:
    """The weights' matmuls of an RL step, with each prompt computed once per pass. Attention is left out."""
    if "rollout/length" not in metrics or work.teacher:
        return 0
    answer_tokens = metrics["rollout/length"] * work.prompts * work.samples
    prompt_tokens = (metrics["perf/tokens"] - answer_tokens) / work.samples
    trunk_flops = (prompt_tokens + answer_tokens) * config.flops_per_token
    head_flops = answer_tokens * 2 * config.hidden_size * config.vocab_size
    # Sampling and the reference take a forward pass each; an epoch takes three, or two with frozen weights.
    training_passes: float = work.epochs * (2 if work.lora_rank else 3)
    if work.is_verified:
        # Half of the groups need no update.
        training_passes /= 2
    flops = (1 + bool(work.kl_coef) + training_passes) * (trunk_flops + head_flops)
    if work.job == "ppo":
        # The critic has no vocabulary head, and takes one forward pass for its values.
        flops += (1 + training_passes) * trunk_flops
    return flops


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    best = float("inf")
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
