import pytest

from tests.tiny import save_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of `make_model()`."""
    return save_model(tmp_path_factory.mktemp("tiny"))
