"""Small models of several kinds, on any device."""

import torch

from mpt.models.config import GPTConfig
from mpt.models.gpt import GPTModel
from mpt.parallel.layout import Layout
from mpt.parallel.weights import RandomWeights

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
PENALTIES = {"min_p": 0.02, "presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.5}


def build(family, device="cpu", dtype=torch.float32, layers=2, **options):
    config = GPTConfig(101, layers, 64, 96, num_heads=2, max_positions=128, **FAMILIES[family])
    return GPTModel(config, Layout(torch.device(device)), dtype=dtype, weights=RandomWeights(std=0.2), **options)
