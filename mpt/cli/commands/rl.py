"""`mpt ppo` and `mpt grpo`."""

import typer

from mpt.cli.keyed import add_keyed_command
from mpt.cli.training import run_job
from mpt.training.rl.config import GRPOConfig, PPOConfig


def ppo(config: PPOConfig) -> None:
    """Train a model with PPO. To try it: mpt ppo sentiment"""
    run_job("mpt.training.rl.trainer:PPOTrainer", config)


def grpo(config: GRPOConfig) -> None:
    """Train a model with GRPO, RLOO, REINFORCE++, DAPO or GSPO, which need no critic."""
    run_job("mpt.training.rl.trainer:GRPOTrainer", config)


def add_to(app: typer.Typer) -> None:
    add_keyed_command(app, "ppo", PPOConfig, ppo)
    add_keyed_command(app, "grpo", GRPOConfig, grpo)
