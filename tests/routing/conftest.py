import pytest

from tests.tiny import WIDE_VOCAB, ppo_settings


@pytest.fixture(scope="session")
def _moe_run(tmp_path_factory):
    """The second of four layers is dense, so a layer's depth is not its column in the routes."""
    folder = tmp_path_factory.mktemp("moe")
    return ppo_settings(folder, "qwen3_moe", WIDE_VOCAB, num_hidden_layers=4, mlp_only_layers=[1])


@pytest.fixture
def settings(_moe_run, tmp_path):
    return _moe_run | {"output": str(tmp_path / "output")}


@pytest.fixture(scope="session")
def path(_moe_run):
    return _moe_run["model.path"]
