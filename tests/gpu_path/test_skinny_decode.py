"""Decoding with skinny matmuls gives the samples that decoding without them does."""

import os
import zlib
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from mpt.config.generation import EngineConfig, SamplingConfig
from mpt.config.parallel import ParallelConfig
from mpt.errors import UsageError
from mpt.generation.engine import Engine
from mpt.models.config import PROJECTIONS, Adapter
from mpt.models.gpt import GPTModel
from mpt.models.layers import skinny
from mpt.models.tuning import add_adapter
from mpt.parallel.layout import Layout
from mpt_kernels.skinny import Problem, Tiling, measured
from tests.gpu_path.host_syncs import no_syncs
from tests.gpu_path.models import FAMILIES, build
from tests.gpu_path.test_graphs import graphed_engine
from tests.ranks import rank_device, run_ranks

PROMPTS = [np.arange(length) * 7 % 101 for length in (2, 9)]
QKV = ("attention.query", "attention.key", "attention.value")
GROUPINGS = {
    "none": (),
    "apart": tuple((name,) for name in PROJECTIONS),
    "fused": (QKV, ("mlp.gate", "mlp.up"), ("mlp.down",)),
    "some": (("attention.query",), ("attention.value",), ("mlp.up",)),
}


class Noise:
    """Biases, norms and adapters would otherwise start at values that hide a mistake."""

    def fill(self, shard):
        generator = torch.Generator().manual_seed(zlib.crc32(shard.name.encode()))
        scale = 0.7 if len(shard.shape) == 1 else 0.2
        shard.data.copy_(scale * torch.randn(shard.shape, generator=generator)[shard.index])


def gemma_like(config):
    norm = replace(config.layers[0].norm, zero_centered=True)
    layers = [
        replace(
            layer,
            norm=norm,
            output_norms=True,
            mixer=replace(layer.mixer, gated=True),
            feed_forward=replace(layer.feed_forward, activation="gelu_tanh"),
        )
        for layer in config.layers
    ]
    return replace(config, layers=tuple(layers))


def olmo_like(config):
    layers = [replace(layer, input_norms=False, output_norms=True) for layer in config.layers]
    return replace(config, layers=tuple(layers))


VARIANTS = {"gemma": gemma_like, "olmo": olmo_like}


def make_model(mode, family, grouping, layout, layers=2, **options):
    config = build(family if family in FAMILIES else "llama", "meta", layers=layers).config
    if family in VARIANTS:
        config = VARIANTS[family](config)
    with mock.patch.dict(os.environ, {skinny.MODE_VARIABLE: mode}):
        model = GPTModel(config, layout, weights=Noise(), **options)
    if groups := GROUPINGS[grouping]:
        add_adapter(model, Adapter(3, 5.0, groups, tuple(range(layers))), Noise())
    return model


def assert_same_samples(family, grouping, layout, tokens=6, **options):
    results = {}
    for mode in ("on", "off"):
        engine = Engine(make_model(mode, family, grouping, layout, **options))
        with mock.patch.object(skinny, "skinny_linear", wraps=skinny.skinny_linear) as spy:
            rows = engine.generate(PROMPTS, SamplingConfig(tokens, n_samples_per_prompt=2), range(len(PROMPTS)))
        engine.free_memory()
        assert spy.called == (mode == "on")
        results[mode] = [row.tokens for row in rows], [row.logprobs for row in rows]
    assert results["on"][0] == results["off"][0]
    torch.testing.assert_close(results["on"][1], results["off"][1], rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    ("family", "grouping"),
    [*(("llama", each) for each in GROUPINGS), *((each, "apart") for each in ("gpt2", "experts", "hybrid", *VARIANTS))],
)
def test_samples_are_the_same(family, grouping, device):
    assert_same_samples(family, grouping, Layout(device))


def compare_at_tp_2():
    layout = Layout.create(ParallelConfig(tp=2), rank_device())
    for family, grouping in ("gpt2", "apart"), ("llama", "fused"), ("llama", "some"):
        assert_same_samples(family, grouping, layout)


@pytest.mark.slow
def test_samples_are_the_same_at_tp_2():
    run_ranks(2, compare_at_tp_2)


@pytest.mark.slow
def test_replays_of_the_kernel_repeat_and_give_the_same_samples(device):
    engine, graphs = graphed_engine(make_model("on", "llama", "apart", Layout(device), layers=1, kernels="triton"))
    plain = Engine(make_model("off", "llama", "apart", Layout(device), layers=1, kernels="torch"))
    (actual,), (expected,) = (each.generate(PROMPTS[:1], SamplingConfig(4), [0]) for each in (engine, plain))
    assert actual.tokens == expected.tokens
    torch.testing.assert_close(actual.logprobs, expected.logprobs, rtol=0, atol=5e-5)
    if device.type == "cpu":
        assert graphs[0].replays > 1
        assert sum(call[0] == "multiply_slices" for call in graphs[0].first.calls) == 4


@torch.no_grad()
def decode_launches(mode, grouping, device="meta"):
    """The Triton launches of a prefill and of one decode step, neither of which may wait for the device."""
    layout = Layout(torch.device(device))
    model = make_model(mode, "llama", grouping, layout, layers=1, dtype=torch.bfloat16, kernels="triton")
    engine = Engine(model, config=EngineConfig(cuda_graphs=False))
    engine.add(PROMPTS[1], SamplingConfig(4, n_samples_per_prompt=2), seed=0)
    engine.scheduler.reserve()
    with no_syncs(device) as launches:
        engine.scheduler.schedule(4).prefill(engine.cache, max_tokens=16)
        engine.decoder.run_burst([engine.decoder._load(0, engine.scheduler.running)], steps=1)
    return launches


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_only_decoding_uses_the_kernel_and_it_never_waits(device):
    launches = decode_launches("on", "apart", device)
    if launches is not None:
        on, off = (Counter(each.name for each in found) for found in (launches, decode_launches("off", "apart")))
        assert on - off == {"multiply_slices": 4}
        assert off - on == {"norm_forward": 2, "swiglu_rows": 1}


def test_by_default_only_measured_problems_use_the_kernel(monkeypatch):
    def multiplies(mode, grouping):
        return [launch for launch in decode_launches(mode, grouping) if launch.name == "multiply_slices"]

    assert not multiplies("auto", "none")
    down = Problem(rows=16, outputs=64, inputs=96)
    monkeypatch.setitem(measured.FASTER, "meta", {down: Tiling(16, 16, 32, 3, 2, False)})
    (launch,) = multiplies("auto", "none")
    assert launch.grid == (1, 4, 3)
    assert not multiplies("auto", "apart") and not multiplies("off", "none")


def test_too_many_rows_keep_the_separate_ops():
    engine = Engine(make_model("on", "llama", "none", Layout(), layers=1))
    with mock.patch.object(skinny, "skinny_linear") as spy:
        assert len(engine.generate(PROMPTS[:1], SamplingConfig(1, n_samples_per_prompt=257), [0])) == 257
    assert not spy.called


def test_an_unknown_mode_is_refused():
    with pytest.raises(UsageError, match="MPT_SKINNY_MATMULS=yes is not one of: auto, on, off"):
        make_model("yes", "llama", "none", Layout())
