import atexit
import gc
import os
import shutil
import socket
import tempfile
import uuid

import pytest
import torch

# At Python's default of 700, imports and Triton's interpreter spend much of their time collecting garbage.
gc.set_threshold(50_000)
# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# No test, and no process that one starts, touches the user's own cache.
if "MPT_TEST_CACHES" not in os.environ:
    os.environ["MPT_TEST_CACHES"] = os.environ["MPT_CACHE_DIR"] = tempfile.mkdtemp(prefix="mpt-test-caches-")
    atexit.register(shutil.rmtree, os.environ["MPT_TEST_CACHES"], ignore_errors=True)


@pytest.fixture(autouse=True)
def empty_token_cache(monkeypatch):
    monkeypatch.setenv("MPT_CACHE_DIR", os.path.join(os.environ["MPT_TEST_CACHES"], uuid.uuid4().hex))


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def port():
    """It stays bound, so no other test is given it. Nothing listens on it, so torchrun can still take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_collection_finish():
    # The modules that the tests import live to the end, so no later collection needs to visit them.
    gc.freeze()
    # Triton's extension reports objects that are not collected at exit as leaks.
    atexit.register(gc.unfreeze)
