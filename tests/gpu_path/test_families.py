"""On a GPU, with its kernels and CUDA graphs, each kind of norm, gate and rotary table equals transformers on a CPU."""

import pytest

from mpt import Layout
from tests.models.test_families import assert_equals_transformers, observe
from tests.tiny import save_model


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "olmo3", "smollm3", "phi3"])
def test_logits_gradients_and_greedy_output(tmp_path, device, family):
    save_model(tmp_path / family, family)
    assert_equals_transformers(observe(tmp_path / family, "export", Layout(device)), tmp_path, family, "export")
