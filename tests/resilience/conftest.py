import pytest

from tests.tiny import ppo_settings


@pytest.fixture(scope="session")
def base_settings(tmp_path_factory):
    """A short PPO run of a GQA + SwiGLU model, with every controller that has state."""
    folder = tmp_path_factory.mktemp("resilience")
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


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def settings(base_settings, out):
    return base_settings | {"output": str(out)}
