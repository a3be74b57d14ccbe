import pytest

from tests.agents.tool_model import save_tool_model


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    return save_tool_model(tmp_path_factory.mktemp("tool_model"))
