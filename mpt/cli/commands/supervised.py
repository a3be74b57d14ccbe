"""`mpt preprocess`, `pretrain`, `sft`, `reward` and `dpo`."""

import typer

from mpt.cli.keyed import add_keyed_command
from mpt.cli.training import run_job
from mpt.data.config import PreprocessConfig
from mpt.training.supervised.config import DPOConfig, PretrainConfig, RewardModelConfig, SFTConfig


def preprocess(config: PreprocessConfig) -> None:
    """Tokenise text for pretraining. To try it: mpt preprocess tiny_preprocess"""
    from mpt.data.preprocess import preprocess

    documents, tokens = preprocess(config)
    print(f"{documents:,} documents with {tokens:,} tokens are in {config.output}")


def pretrain(config: PretrainConfig) -> None:
    """Pretrain a model on tokenised text. To try it: mpt pretrain tiny_pretrain"""
    run_job("mpt.training.supervised.language:PretrainTrainer", config)


def sft(config: SFTConfig) -> None:
    """Fine-tune a model on texts, chats or completions. To try it: mpt sft tiny_sft"""
    run_job("mpt.training.supervised.language:SFTTrainer", config)


def reward(config: RewardModelConfig) -> None:
    """Train a reward model on preference pairs. To try it: mpt reward tiny_reward"""
    run_job("mpt.training.supervised.preferences:RewardTrainer", config)


def dpo(config: DPOConfig) -> None:
    """Train a model on preference pairs with DPO. To try it: mpt dpo tiny_dpo"""
    run_job("mpt.training.supervised.preferences:DPOTrainer", config)


def add_to(app: typer.Typer) -> None:
    add_keyed_command(app, "preprocess", PreprocessConfig, preprocess)
    add_keyed_command(app, "pretrain", PretrainConfig, pretrain)
    add_keyed_command(app, "sft", SFTConfig, sft)
    add_keyed_command(app, "reward", RewardModelConfig, reward)
    add_keyed_command(app, "dpo", DPOConfig, dpo)
