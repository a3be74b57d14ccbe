"""What layer specs report, and models whose layers differ, against transformers."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mpt import Actor, Layout, UsageError
from mpt.config.generation import SamplingConfig
from mpt.config.parallel import ParallelConfig
from mpt.generation.engine import Engine
from mpt.interop.megatron import check_expressible
from mpt.models import GPTConfig
from mpt.models.families import FAMILIES
from mpt.models.families.llama import LLAMA
from mpt.models.pretrained import Pretrained
from tests.models.oracle import IDS
from tests.ranks import rank_device, run_ranks
from tests.tiny import make_model

SECOND_LAYER = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 200}
NEW_TOKENS = 6


@pytest.mark.parametrize("family", ["gpt2", "bloom", "llama", "qwen3"])
def test_flops_are_those_that_torch_counts_in_transformers(family):
    model = make_model(family)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(IDS[:1])
    counts = counter.get_flop_counts()
    rotary = sum(sum(counts[name].values()) for name in counts if name.endswith("rotary_emb"))
    config, tokens = FAMILIES[family].read_config(model.config), IDS.shape[1]
    # Eager attention computes every pair, and masks them afterwards.
    expected = tokens * (config.flops_per_token + config.head_flops) + tokens**2 * config.flops_per_pair
    assert counter.get_total_flops() - rotary == expected


def second_layer_config(hf_config):
    changed = copy.deepcopy(hf_config)
    changed.update(SECOND_LAYER)
    return changed


def read_mixed(hf_config):
    config, other = LLAMA.read_config(hf_config), LLAMA.read_config(second_layer_config(hf_config))
    return replace(config, layers=(config.layers[0], other.layers[1], *config.layers[2:]))


def open_mixed(folder):
    with mock.patch.dict(FAMILIES, llama=replace(LLAMA, read_config=read_mixed)):
        return Pretrained(folder)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A Llama whose second layer has other heads and a wider MLP."""
    model = copy.deepcopy(make_model("llama"))
    other = make_model("llama", head_dim=model.config.head_dim, **SECOND_LAYER)
    model.model.layers[1] = other.model.layers[1]
    model.save_pretrained(folder := tmp_path_factory.mktemp("mixed"))
    return model, folder


def run_mixed(folder, layout):
    actor = Actor.from_pretrained(open_mixed(folder), layout)
    engine = Engine(actor.model)
    sampling = SamplingConfig(temperature=0, max_new_tokens=NEW_TOKENS, ignore_eos=True)
    (completion,) = engine.generate([IDS[0].numpy()], sampling, [0])
    with torch.no_grad():
        return actor(IDS).cpu(), completion.tokens


def _run_split(folder):
    return [run_mixed(folder, Layout.create(ParallelConfig(**{axis: 2}), rank_device())) for axis in ("tp", "pp")]


def test_layers_that_differ_match_transformers_on_any_layout(mixed):
    model, folder = mixed
    ids = IDS[:1]
    for _ in range(NEW_TOKENS):
        ids = torch.cat((ids, model(ids).logits[:, -1:].argmax(2)), 1)
    for logits, generated in [run_mixed(folder, Layout()), *run_ranks(2, _run_split, folder)[0]]:
        torch.testing.assert_close(logits, model(IDS).logits, rtol=1e-4, atol=2e-5)
        assert generated == ids[0, -NEW_TOKENS:].tolist()


def test_a_page_is_as_large_as_what_the_layers_store(mixed):
    cache = Engine(Actor.from_pretrained(open_mixed(mixed[1])).model).cache
    cache.reserve(3)
    assert cache.page_bytes == sum(pages[0].nbytes for layer in cache.layers for pages in layer)


def test_every_layer_limits_tp_and_conversion(mixed):
    origin = open_mixed(mixed[1])
    with pytest.raises(UsageError, match=r"tp=4 cannot split 2 query heads and 1 KV heads. These would work: 1, 2\."):
        origin.config.check_tp(4)
    with pytest.raises(UsageError, match="layers that differ"):
        check_expressible(origin)


def test_flat_keywords_stand_for_a_familys_specs():
    hf = make_model("gpt2", scale_attn_by_inverse_layer_idx=True).config
    specs = FAMILIES["gpt2"].read_config(hf)
    sizes = (hf.vocab_size, hf.n_layer, hf.n_embd, hf.n_inner or 4 * hf.n_embd, hf.n_head, hf.n_positions)
    flat = GPTConfig(*sizes, scale_by_depth=True)
    assert (flat.layers, flat.final_norm) == (specs.layers, specs.final_norm)
