"""Small models of several kinds, on any device."""

from dataclasses import replace

import torch

from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.models.layers import DeltaNetSpec, MLPSpec, MoESpec, RouterSpec
from mpt.parallel.layout import Layout
from mpt.parallel.weights import RandomWeights
from mpt_kernels import ClampedGLU, RoutingRule

FAMILIES = {
    "gpt2": {},
    "alibi": {"alibi": True, "qk_norm": True, "windows": (8, None)},
    "llama": {
        "num_kv_heads": 1,
        "rms_norm": True,
        "activation": "silu",
        "gated_mlp": True,
        "mlp_bias": False,
        "tied_embeddings": False,
        "rotary_frequencies": tuple(0.5**pair for pair in range(16)),
    },
}
# It has every option of the families with experts: half of each head is rotated, and `with_experts` adds the rest.
FAMILIES["experts"] = FAMILIES["llama"] | {"rotary_frequencies": tuple(0.5**pair for pair in range(8))}
FAMILIES["hybrid"] = FAMILIES["llama"]
PENALTIES = {"min_p": 0.02, "presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.5}


def with_experts(config):
    rule = RoutingRule(2, "sigmoid", groups=4, top_groups=2)
    router = RouterSpec(64, 8, rule, bias=True, choice_bias=True)
    moe = MoESpec(router, 32, bias=True, activation=ClampedGLU(), shared=MLPSpec(64, 32, "silu", gated=True))
    layers = [replace(layer, mixer=replace(layer.mixer, sinks=True), feed_forward=moe) for layer in config.layers]
    return replace(config, layers=tuple(layers))


def with_delta_nets(config):
    """Every other layer is recurrent, from the first."""
    layers = list(config.layers)
    layers[::2] = [replace(layer, mixer=DeltaNetSpec(64, 1, 2, 16, 16)) for layer in layers[::2]]
    return replace(config, layers=tuple(layers))


def build(family, device="cpu", dtype=torch.float32, layers=2, layout=None, **options):
    config = GPTConfig(101, layers, 64, 96, num_heads=2, max_positions=128, **FAMILIES[family])
    if family == "experts":
        config = with_experts(config)
    if family == "hybrid":
        config = with_delta_nets(config)
    return GPTModel(
        config, layout or Layout(torch.device(device)), dtype=dtype, weights=RandomWeights(std=0.2), **options
    )
