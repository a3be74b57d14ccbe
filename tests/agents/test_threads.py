"""Users' code sees the rank's own GPU on every thread that mpt runs it on."""

import asyncio
import threading

import pytest
import torch

from mpt.rollout.background import BackgroundLoop
from mpt.rollout.user_code import call_without_blocking
from tests.rollout.test_rewards import score


@pytest.fixture(params=["imitated", pytest.param("real", marks=pytest.mark.gpu)])
def on_second_gpu(request, monkeypatch):
    if request.param == "imitated":
        current = threading.local()
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "index", index))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    elif torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    before = torch.cuda.current_device()
    torch.cuda.set_device(1)
    yield
    torch.cuda.set_device(before)


def test_async_rewards_use_the_ranks_gpu(on_second_gpu):
    async def devices(completions):
        return [torch.cuda.current_device(), await asyncio.to_thread(torch.cuda.current_device)]

    assert score(devices).total == [1, 1]


def test_episodes_and_tools_use_the_ranks_gpu(on_second_gpu):
    async def episode():
        return torch.cuda.current_device(), await call_without_blocking(torch.cuda.current_device)

    loop = BackgroundLoop()
    try:
        assert loop.spawn(episode()).result() == (1, 1)
    finally:
        loop.close()
