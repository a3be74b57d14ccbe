import pytest

from tests.resilience.runs import small_settings


@pytest.fixture(scope="session")
def base_settings(tmp_path_factory):
    return small_settings(tmp_path_factory.mktemp("resilience"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def settings(base_settings, out):
    return base_settings | {"output": str(out)}
