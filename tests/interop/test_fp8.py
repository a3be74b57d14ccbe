"""FP8 linears, through transformer-engine's real Python code."""

import contextlib
import copy
import io
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mpt.config.parallel import ParallelConfig
from mpt.errors import UsageError
from mpt.interop import fp8
from mpt.interop.fp8 import check_fp8
from mpt.models.gpt import GPTModel
from mpt.parallel.axis import Axis
from mpt.parallel.layout import Layout
from tests import other_packages
from tests.interop import extensions
from tests.interop import library_checks as checks
from tests.interop.library_checks import MODEL, Drawn, gradients
from tests.ranks import run_ranks
from tests.supervised.runs import make_trainer

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def engine():
    return other_packages.install(*extensions.ENGINE_PACKAGES)


def _compare_unrounded(kernels, layout):
    kernels.rounds = False
    for options in checks.VARIANTS:
        before = kernels.matmuls
        found = gradients(layout, True, **options)[0]
        assert kernels.matmuls - before >= 2 * 4 * MODEL.num_layers
        torch.testing.assert_close(found, gradients(layout, False, **options)[0])
    kernels.rounds = True


def _compare_in_one_process(engine, settings):
    kernels = extensions.load_engine(engine)
    _compare_unrounded(kernels, Layout())
    checks.assert_fp8_is_near_bf16(Layout())
    checks.assert_learns_alike(settings, {"train.fp8": True}, Layout(), 0.2)


@pytest.mark.hub
@pytest.mark.slow
def test_fp8_gives_the_plain_gradients_up_to_its_rounding(engine, tmp_path):
    run_ranks(1, _compare_in_one_process, engine, checks.sft_settings(tmp_path))


def _start_a_run(engine, settings):
    extensions.load_engine(engine)
    with contextlib.redirect_stdout(io.StringIO()) as console:
        make_trainer("sft", settings | {"train.fp8": True}, layout=Layout())
    return console.getvalue()


@pytest.mark.hub
@pytest.mark.slow
def test_a_run_says_that_fp8_has_never_run_on_a_gpu(engine, tmp_path):
    (console,) = run_ranks(1, _start_a_run, engine, checks.sft_settings(tmp_path))
    assert "Warning: train.fp8=true has never run on a GPU" in console


def _compare_on_ranks(engine, settings):
    kernels = extensions.load_engine(engine)
    for tp in (2, 1):
        _compare_unrounded(kernels, Layout.create(ParallelConfig(tp=tp), CPU))
    kernels.rounds, settings = False, settings | {"train.precision": "fp32"}
    for sizes in ({"tp": 2}, {"pp": 2}):
        keys = {f"parallel.{axis}": size for axis, size in sizes.items()}
        layout = Layout.create(ParallelConfig(**sizes), CPU)
        checks.assert_learns_alike(settings | keys, {"train.fp8": True}, layout, 1e-4)


@pytest.mark.hub
@pytest.mark.slow
def test_fp8_keeps_the_gradients_with_tp_dp_and_pp(engine, tmp_path):
    run_ranks(2, _compare_on_ranks, engine, checks.sft_settings(tmp_path))


def _check_inference(engine):
    kernels = extensions.load_engine(engine)
    model, plain, ids = gradients(Layout(), True)[1], GPTModel(MODEL, weights=Drawn()), torch.arange(9)[None]
    assert list(model.state_dict()) == list(plain.state_dict())
    with torch.no_grad():
        assert torch.equal(model(ids), plain(ids))
    # A reference model starts as a copy, and must not follow the trained weights.
    reference, kernels.rounds = copy.deepcopy(model).requires_grad_(False), False
    model.layers["0"].mlp.up.weight.data.zero_()
    torch.testing.assert_close(reference(ids), plain(ids))
    # The last block's MLP gets no rows when a micro-batch scores none.
    batch = SimpleNamespace(sequence_parallel=False)
    assert model.layers["0"].mlp(torch.ones(0, MODEL.hidden_size), batch, 0, None).shape == (0, MODEL.hidden_size)


@pytest.mark.hub
@pytest.mark.slow
def test_fp8_leaves_names_and_inference_alone(engine):
    run_ranks(1, _check_inference, engine)


def _check_refusals(engine):
    extensions.load_engine(engine)
    check_fp8(MODEL, Layout(tp=Axis(2)))
    with pytest.raises(UsageError, match=r"parallel\.tp=4 a rank's MLP width is 24"):
        check_fp8(MODEL, Layout(tp=Axis(4)))
    quantization = sys.modules["transformer_engine.pytorch.quantization"]
    quantization._FP8_SUPPORT, quantization.get_device_compute_capability = None, lambda: (8, 0)
    with pytest.raises(UsageError, match=r"needs a GPU with FP8.*8\.9 or higher"):
        check_fp8(MODEL, Layout())
    fp8._is_gpu = lambda _: False
    with pytest.raises(UsageError, match="This is a CPU"):
        check_fp8(MODEL, Layout())


@pytest.mark.hub
@pytest.mark.slow
def test_unfit_devices_and_sizes_are_named(engine):
    run_ranks(1, _check_refusals, engine)


@pytest.mark.parametrize("error", [ModuleNotFoundError, OSError, RuntimeError, AssertionError])
def test_an_engine_that_does_not_load_is_named(error):
    failing = mock.patch("importlib.import_module", side_effect=error("version mismatch"))
    with failing, pytest.raises(UsageError, match=r"train\.fp8=true needs transformer-engine.*version mismatch"):
        check_fp8(MODEL, Layout())
