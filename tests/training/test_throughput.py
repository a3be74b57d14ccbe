"""`perf/tflops` and `perf/mfu`."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import mpt
from mpt.data.packing import pack_samples
from mpt.data.sample import Sample
from mpt.models.pretrained import Pretrained
from mpt.training.throughput import pass_flops
from tests.tiny import ppo_config, save_model


def test_the_flops_are_those_that_torch_counts_in_transformers(tmp_path):
    path = save_model(tmp_path / "model", "llama")
    keys = {"model.path": path, "output": tmp_path / "run", "train.batch_size": 1, "log.peak_tflops": 2}
    row = mpt.SFTTrainer(mpt.load_config(None, keys, mpt.SFTConfig), examples=["a cat and a dog"]).train_step()
    rows = row["perf/tokens"]
    model = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, rows, dtype=torch.int64)).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    # Eager attention also computes the pairs that its mask hides.
    attention = 3 * 4 * model.config.num_attention_heads * model.config.head_dim * model.config.num_hidden_layers
    assert counts[torch.ops.aten.bmm] == pytest.approx(attention * rows**2, rel=0.01)
    in_weights = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    expected = in_weights + attention * rows * (rows + 1) / 2
    assert row["perf/tflops"] * 1e12 * row["time/update"] == pytest.approx(expected)
    assert row["perf/mfu"] == row["perf/tflops"] / 2


def test_attention_counts_only_the_keys_that_a_query_sees(tmp_path):
    config = Pretrained(save_model(tmp_path, "mistral", sliding_window=4)).config
    prompt = np.arange(3)
    pack = pack_samples([Sample(prompt, np.arange(size), np.ones(size, bool), 0) for size in (1, 4)], 8)
    # Two shared rows, and then each sample's own.
    pairs = (1 + 2) + 3 + (3 + 4 + 4 + 4)
    assert pass_flops(config, pack, has_vocabulary=False) == (7 * config.flops_per_token, pairs * config.flops_per_pair)


def test_an_rl_step_has_no_mfu_on_a_device_of_unknown_peak(settings):
    row = mpt.PPOTrainer(ppo_config(settings)).train_step()
    assert row["perf/tflops"] > 0
    assert row["perf/mfu"] is None
    assert "perf/flops" not in row
