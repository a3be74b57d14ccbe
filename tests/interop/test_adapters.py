"""apex's Adam and FP8 linears: their logic against stand-ins, and the real libraries where there is a GPU."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch

from mpt.errors import UsageError
from mpt.interop.fp8 import check_fp8, use_fp8
from mpt.models.config import PROJECTIONS, Adapter, GPTConfig
from mpt.models.gpt import GPTModel
from mpt.models.tuning import add_adapter
from mpt.parallel import apex_adam
from mpt.parallel.apex_adam import check_apex
from mpt.parallel.axis import Axis
from mpt.parallel.config import OptimConfig, ParallelConfig
from mpt.parallel.layout import Layout
from mpt.parallel.optimizer import ShardedAdam
from tests.interop import stand_ins
from tests.parallel.test_optimizer import CONFIG, assert_matches_torch, train
from tests.ranks import rank_device, run_ranks

APEX = replace(CONFIG, implementation="apex")
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
MODEL = GPTConfig(200, 2, 64, 96, 4, 32, num_kv_heads=2, gated_mlp=True, activation="silu")


def test_apex_updates_mpts_own_state_as_torch_does(monkeypatch):
    monkeypatch.setattr(apex_adam, "check_apex", lambda _: stand_ins.FusedAdam)
    norms, weights, adam = train(Layout(), APEX)
    assert_matches_torch(norms, weights)
    for ours, expected in zip(adam.buckets, train(Layout())[2].buckets, strict=True):
        torch.testing.assert_close(ours.state, expected.state)


@pytest.mark.gpu
def test_the_real_apex_matches_torch():
    pytest.importorskip("amp_C")
    assert_matches_torch(*train(Layout(CUDA), APEX)[:2])


@pytest.mark.parametrize("error", [ModuleNotFoundError, OSError, RuntimeError])
def test_a_library_that_does_not_load_is_named(error):
    with mock.patch("importlib.import_module", side_effect=error("libcudnn.so")):
        with pytest.raises(UsageError, match=r"optim\.implementation=apex needs .*libcudnn"):
            check_apex(CUDA)
        with pytest.raises(UsageError, match=r"train\.fp8=true needs transformer-engine.*libcudnn"):
            check_fp8(MODEL, Layout(CUDA))


def test_unfit_devices_and_sizes_are_named():
    with stand_ins.apex(), stand_ins.engine() as te:
        assert check_apex(CUDA) is stand_ins.FusedAdam
        with pytest.raises(UsageError, match="needs a CUDA device"):
            check_apex(CPU)
        check_fp8(MODEL, Layout(CUDA, tp=Axis(2)))
        with pytest.raises(UsageError, match=r"parallel\.tp=4 a rank's MLP width is 24"):
            check_fp8(MODEL, Layout(CUDA, tp=Axis(4)))
        with pytest.raises(UsageError, match="needs a GPU with FP8"):
            check_fp8(MODEL, Layout(CPU))
        te.is_fp8_available = lambda return_reason: (False, "8.9 or higher")
        with pytest.raises(UsageError, match=r"needs a GPU with FP8.*8\.9 or higher"):
            check_fp8(MODEL, Layout(CUDA))


class Drawn:
    """Random biases, norms and adapters too, the same on any layout."""

    def fill(self, shard):
        generator = torch.Generator().manual_seed(sum(shard.name.encode()))
        whole = torch.randn(shard.shape, generator=generator) * 0.1 + shard.name.endswith("norm.weight")
        shard.data.copy_(whole[shard.index])


def gradients(layout, fp8, lora=False, **options):
    """Of two passes over 22 tokens, which FP8 must pad. Also returns the model."""
    model = GPTModel(MODEL, layout, weights=Drawn(), **options)
    if lora:
        add_adapter(model, Adapter(4, 8, tuple((name,) for name in PROJECTIONS), (0, 1)), Drawn())
    if fp8:
        use_fp8(model)
    adam = ShardedAdam(model, layout, OptimConfig(), model.tied_weight)
    adam.expect_backward(2)
    generator = torch.Generator().manual_seed(layout.dp.rank)
    for ids in torch.randint(200, (2, 2, 11), generator=generator).to(layout.device):
        model(ids, labels=ids.roll(1)).mean().backward()
    adam.finish_gradients()
    return {(shard.name, shard.offset): shard.data.cpu() for shard in adam.shards("gradient")}, model


def compare_with_plain(layout):
    for options in ({}, {"recompute": True}, {"lora": True}):
        with stand_ins.engine() as te:
            found = gradients(layout, True, **options)[0]
        assert te.calls >= 2 * 4 * MODEL.num_layers
        torch.testing.assert_close(found, gradients(layout, False, **options)[0])


def _compare_on_ranks():
    for tp in (2, 1):
        compare_with_plain(Layout.create(ParallelConfig(tp=tp), rank_device()))


def test_fp8_keeps_the_gradients_alone_and_with_tp_and_dp():
    compare_with_plain(Layout())
    run_ranks(2, _compare_on_ranks)


def test_fp8_leaves_names_and_inference_alone():
    with stand_ins.engine() as te:
        model, plain, ids = gradients(Layout(), True)[1], GPTModel(MODEL, weights=Drawn()), torch.arange(9)[None]
        assert te.calls == 2 * 4 * MODEL.num_layers
        assert list(model.state_dict()) == list(plain.state_dict())
        with torch.no_grad():
            assert torch.equal(model(ids), plain(ids))
        assert te.calls == 2 * 4 * MODEL.num_layers
        # A reference model starts as a copy, and must not follow the trained weights.
        reference = copy.deepcopy(model).requires_grad_(False)
        model.layers["0"].mlp.up.weight.data.zero_()
        torch.testing.assert_close(reference(ids), plain(ids))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"lora": True}])
def test_real_fp8_gradients_are_near_those_of_bf16(options):
    try:
        check_fp8(MODEL, Layout(CUDA))
    except UsageError as error:
        pytest.skip(str(error))
    found, expected = (gradients(Layout(CUDA), fp8, dtype=torch.bfloat16, **options)[0] for fp8 in (True, False))
    # Gradients travel as E5M2, whose rounding is up to an eighth; a missing or doubled term is far outside this.
    errors = [(found[key] - expected[key]).norm() / expected[key].norm() for key in expected if "bias" not in key[0]]
    assert 0 < max(errors) < 0.3
