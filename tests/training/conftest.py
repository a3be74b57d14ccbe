import pytest

from tests.tiny import ppo_settings


@pytest.fixture(scope="session")
def _tiny_run(tmp_path_factory):
    return ppo_settings(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def settings(_tiny_run, tmp_path):
    return _tiny_run | {"output": str(tmp_path / "output")}


@pytest.fixture
def fresh(settings):
    """One update on one minibatch, with the actor as its own reference."""
    return settings | {"reference.path": None, "algorithm.epochs": 1, "algorithm.minibatches": 1, "train.steps": 1}
