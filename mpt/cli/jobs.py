"""The training jobs, by the names of their commands."""

import re
from typing import NamedTuple

from mpt.config.distill import DistillConfig
from mpt.config.rl import GRPOConfig, PPOConfig
from mpt.config.run import RunConfig
from mpt.config.supervised import DPOConfig, PretrainConfig, RewardModelConfig, SFTConfig


class JobKind(NamedTuple):
    schema: type[RunConfig]
    trainer: str
    """The name under which `mpt` exports it, so that torch loads only when a job runs."""
    help: str
    recipe: str


JOBS = {
    "ppo": JobKind(PPOConfig, "PPOTrainer", "Train a model with PPO.", "sentiment"),
    "grpo": JobKind(GRPOConfig, "GRPOTrainer", "Train with GRPO, RLOO, REINFORCE++, DAPO or GSPO.", "larger"),
    "distill": JobKind(DistillConfig, "DistillTrainer", "Learn from a teacher on own samples.", "distill_gpt2"),
    "sft": JobKind(SFTConfig, "SFTTrainer", "Fine-tune on texts, chats or completions.", "tiny_sft"),
    "reward": JobKind(RewardModelConfig, "RewardTrainer", "Train a reward model on preference pairs.", "tiny_reward"),
    "dpo": JobKind(DPOConfig, "DPOTrainer", "Train on preference pairs with DPO.", "tiny_dpo"),
    "pretrain": JobKind(PretrainConfig, "PretrainTrainer", "Pretrain on tokenised text.", "tiny_pretrain"),
}


def job_of_recipe(name: str) -> str | None:
    """A recipe's first line shows its command."""
    from mpt.config.settings import RECIPES, recipe_names

    text = (RECIPES / f"{name}.yaml").read_text() if name in recipe_names() else ""
    command = re.search(r"mpt (\w+)", text)
    return command[1] if command else None
