"""apex's Adam. No package registry has NVIDIA's apex, so the tests of its real code need APEX_SOURCE, a checkout."""

import os
from unittest import mock

import pytest
import torch

from mpt.config.parallel import ParallelConfig
from mpt.errors import UsageError
from mpt.parallel import apex_adam
from mpt.parallel.apex_adam import check_apex
from mpt.parallel.layout import Layout
from tests.interop import extensions
from tests.interop import library_checks as checks
from tests.ranks import run_ranks
from tests.supervised.runs import make_trainer

CPU = torch.device("cpu")


def _compare_with_torch(source, settings):
    extensions.load_apex(source)
    for layout in (Layout(), Layout.create(ParallelConfig(), CPU)):
        checks.assert_apex_matches_torch(layout)
        checks.assert_learns_alike(settings, {"optim.implementation": "apex"}, layout, 0.02)


@pytest.mark.skipif(not os.environ.get("APEX_SOURCE"), reason="set APEX_SOURCE to a checkout of NVIDIA/apex")
def test_apexs_real_code_updates_as_torch_does(tmp_path):
    run_ranks(2, _compare_with_torch, os.environ["APEX_SOURCE"], checks.sft_settings(tmp_path))


class TorchAsFusedAdam(torch.optim.AdamW):
    """torch's AdamW behind apex's arguments. It is only the sound case for the start-up test's faulty ones."""

    def __init__(self, groups, adam_w_mode, **options):
        super().__init__(groups, **options)

    def step(self):
        (group,) = self.param_groups
        for state in self.state.values():
            state["step"] = torch.tensor(float(group["step"]))
        super().step()


def _skip_weights(group, state):
    group["params"] = []


def _forget_steps(group, state):
    group["step"] = 0


def _forget_moments(group, state):
    for moments in state.values():
        moments["exp_avg"] = torch.zeros_like(moments["exp_avg"])


def _skip_decay(group, state):
    group["weight_decay"] = 0


@pytest.mark.parametrize("fault", [_skip_weights, _forget_steps, _forget_moments, _skip_decay])
def test_an_optimizer_that_departs_from_adamw_is_refused_at_the_start(fault, monkeypatch):
    class Faulty(TorchAsFusedAdam):
        def step(self):
            fault(self.param_groups[0], self.state)
            super().step()

    monkeypatch.setattr(apex_adam, "_is_gpu", lambda _: True)
    monkeypatch.setattr(apex_adam, "_import_fused_adam", lambda: TorchAsFusedAdam)
    check_apex(CPU)
    monkeypatch.setattr(apex_adam, "_import_fused_adam", lambda: Faulty)
    with pytest.raises(UsageError, match="does not make AdamW's update"):
        check_apex(CPU)


def test_a_run_says_that_apex_has_never_run_on_a_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(apex_adam, "_is_gpu", lambda _: True)
    monkeypatch.setattr(apex_adam, "_import_fused_adam", lambda: TorchAsFusedAdam)
    for name, is_warned in (("torch", False), ("apex", True)):
        make_trainer("sft", checks.sft_settings(tmp_path) | {"optim.implementation": name})
        assert ("optim.implementation=apex has never run on a GPU" in capsys.readouterr().out) == is_warned


@pytest.mark.parametrize("error", [ModuleNotFoundError, OSError, RuntimeError])
def test_an_apex_that_does_not_load_is_named(error):
    failing = mock.patch("importlib.import_module", side_effect=error("libcudart.so"))
    with failing, pytest.raises(UsageError, match=r"optim\.implementation=apex needs .*libcudart"):
        check_apex(CPU)


def test_a_cpu_is_refused(monkeypatch):
    monkeypatch.setattr(apex_adam, "_import_fused_adam", lambda: TorchAsFusedAdam)
    with pytest.raises(UsageError, match="needs a CUDA device"):
        check_apex(CPU)
