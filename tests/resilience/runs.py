"""Runs PPO, and reads and compares what runs leave behind."""

from pathlib import Path

import torch

from mpt import PPOTrainer
from mpt.checkpoint.reading import Checkpoint
from tests.tiny import ppo_config, ppo_settings, read_rows
from tests.training.recording import results_only

GROUPS = [f"{role}.{kind}" for role in ("actor", "critic") for kind in ("weight", "exp_avg", "exp_avg_sq")]


def small_settings(folder):
    """A short PPO run of a GQA + SwiGLU model, with every controller that has state."""
    return ppo_settings(folder, num_hidden_layers=2) | {
        "rollout.prompts_per_step": 3,
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 4,
        "algorithm.epochs": 1,
        "algorithm.minibatches": 1,
        "algorithm.kl_target": 0.5,
        "algorithm.kl_horizon": 20,
        "algorithm.reward_scale": "running",
        "train.microbatch_tokens": 256,
    }


def train(settings, **changes):
    """Returns the steps that this call ran."""
    return [row["step"] for row in PPOTrainer(ppo_config(settings, **changes)).train()]


def checkpoint_names(output):
    return sorted(path.name for path in Path(output, "checkpoints").iterdir())


def stored_tensors(folder):
    groups = {group: Checkpoint(folder).tensors(group) for group in GROUPS}
    return {f"{group}.{name}": stored.whole(name) for group, stored in groups.items() for name in stored.shapes}


def assert_same_output(actual, expected, step, exact=True):
    """Metrics, samples, weights and moments; up to rounding unless `exact`."""
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 2e-5}
    rows = [results_only(read_rows(folder / "metrics.jsonl")) for folder in (actual, expected)]
    assert [row["step"] for row in rows[0]] == list(range(1, step + 1))
    torch.testing.assert_close(*rows, **tolerance)
    for number in range(1, step + 1):
        samples = [read_rows(folder / "rollouts" / f"step_{number}.jsonl") for folder in (actual, expected)]
        found, wanted = (each if exact else [row["completion_ids"] for row in each] for each in samples)
        assert found == wanted
    tensors = [stored_tensors(folder / "checkpoints" / f"checkpoint_{step}") for folder in (actual, expected)]
    assert len(tensors[0]) > 100
    torch.testing.assert_close(*tensors, **tolerance)
