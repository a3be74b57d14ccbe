import pytest

from mpt import GRPOConfig, GRPOTrainer, load_config
from tests.tiny import ppo_settings


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """A GRPO run of two steps with a KL term, which evaluates and saves at each."""
    settings = ppo_settings(tmp_path_factory.mktemp("daily"), num_hidden_layers=2)
    shared = ("model.path", "data.train", "reward.function", "rollout.stop_ids", "train.precision", "train.steps")
    return {key: settings[key] for key in shared} | {
        "data.eval": settings["data.train"],
        "rollout.prompts_per_step": 2,
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 5,
        "algorithm.kl_coef": 0.1,
        "optim.lr": 0.02,
        "eval.every": 1,
        "eval.samples_per_prompt": 2,
        "eval.prompts_per_round": 3,
        "checkpoint.every": 1,
    }


def trained(keys, folder):
    GRPOTrainer(load_config(None, keys | {"output": folder}, GRPOConfig)).train()
    return folder


@pytest.fixture(scope="session")
def run(keys, tmp_path_factory):
    return trained(keys, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def lora_run(keys, tmp_path_factory):
    return trained(keys | {"lora.rank": 2, "train.precision": "bf16"}, tmp_path_factory.mktemp("lora_run"))
