"""`mpt ppo`."""

import typer

from mpt.cli.keyed import add_keyed_command
from mpt.cli.training import run_job
from mpt.training.config import PPOConfig


def ppo(config: PPOConfig) -> None:
    """Train a model with PPO. To try it: mpt ppo sentiment"""
    run_job("mpt.training.ppo:PPOTrainer", config)


def add_to(app: typer.Typer) -> None:
    add_keyed_command(app, "ppo", PPOConfig, ppo)
