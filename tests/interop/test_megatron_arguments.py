"""A conversion gives Megatron's logits, or is refused for the argument that differs."""

import argparse
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from mpt.errors import UsageError
from mpt.interop.megatron_arguments import check_arguments
from mpt.models.pretrained import Pretrained
from tests import other_packages, tiny
from tests.interop import megatron_runs
from tests.interop.test_megatron import GROUPED, SIZES, assert_same_logits, export

YARN = "--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 64"
# The flags, what the refusal says, and the config's fields that mend it. Rotary refusals spell those out.
MENDABLE = [
    ("--rotary-base 500000", "--rotary-base", None),
    ("--use-rope-scaling", "llama3", None),
    ("--rotary-seq-len-interpolation-factor 2", "linear", None),
    (f"{YARN} --mscale 0.7", "yarn", None),
    ("--norm-epsilon 0.01", "epsilon was 0.01, not 1e-06", {"rms_norm_eps": 0.01}),
    (
        "--num-attention-heads 8 --num-query-groups 4 --kv-channels 4",
        "number of heads was 8, not 4",
        {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4},
    ),
    ("--window-size 3,0", r"window was \[4, 4\]", {"sliding_window": 4}),
]
INEXPRESSIBLE = ["--rotary-interleaved", "--rotary-percent 0.5", "--no-rope-freq 2", "--use-mup"]
INEXPRESSIBLE += ["--activation-func-clamp-value 0.1", "--position-embedding-type none"]
RUNS = ["--apply-query-key-layer-scaling --fp16-lm-cross-entropy", *(flags for flags, *_ in MENDABLE), *INEXPRESSIBLE]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron_0_19")
    script = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); import {megatron_runs.__name__} as m"
    other_packages.run_with(megatron_runs.PACKAGES, f"{script}; m.main()", root, *RUNS)
    return {flags: root / str(number) for number, flags in enumerate(RUNS)}


def architecture(folder, family="mistral", **fields):
    defaults = GROUPED | {"sliding_window": None, "rms_norm_eps": 1e-6} if family == "mistral" else SIZES
    config = transformers.AutoConfig.for_model(family, vocab_size=101, eos_token_id=0, **defaults | fields)
    config.save_pretrained(folder / "architecture")
    tiny.make_tokenizer().save_pretrained(folder / "architecture")
    return folder / "architecture"


def assert_converts(run, folder, **fields):
    converted = export(run, folder / "out", architecture=architecture(folder, **fields))
    assert_same_logits(converted, torch.load(run.with_suffix(".logits")))


@pytest.mark.hub
@pytest.mark.slow
def test_a_0_19_checkpoint_that_agrees_converts(runs, tmp_path, capsys):
    assert not (runs[RUNS[0]] / "common.pt").exists()
    assert_converts(runs[RUNS[0]], tmp_path)
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "message", "fields"), MENDABLE)
@pytest.mark.hub
@pytest.mark.slow
def test_a_difference_is_refused_until_the_config_is_mended(flags, message, fields, runs, tmp_path):
    with pytest.raises(UsageError, match=message) as refusal:
        assert_converts(runs[flags], tmp_path)
    fields = fields or {"rope_parameters": json.loads(re.search(r"rope_parameters=(\{.*\})", str(refusal.value))[1])}
    assert_converts(runs[flags], tmp_path, **fields)
    with pytest.raises(UsageError, match="was not trained as"):
        assert_converts(runs[RUNS[0]], tmp_path, **fields)


@pytest.mark.parametrize("flags", INEXPRESSIBLE)
@pytest.mark.hub
@pytest.mark.slow
def test_what_no_family_expresses_is_refused(flags, runs, tmp_path):
    plain, other = (torch.load(runs[each].with_suffix(".logits")) for each in (RUNS[0], flags))
    assert (plain - other).abs().max() > 1e-3
    with pytest.raises(UsageError, match=f"trained with {flags.split()[0]}.*cannot express"):
        assert_converts(runs[flags], tmp_path)


@pytest.mark.parametrize(
    ("arguments", "fields", "message"),
    [
        ({"swiglu": False, "bias_gelu_fusion": True, "norm_epsilon": 1e-5}, {}, None),
        ({"swiglu": False, "bias_gelu_fusion": False}, {"activation_function": "gelu"}, None),
        ({"swiglu": False, "bias_gelu_fusion": False}, {}, "activation was gelu, not gelu_tanh"),
        ({"norm_epsilon": 1e-6}, {}, "epsilon was 1e-06"),
        ({"group_query_attention": False, "num_query_groups": 1, "num_attention_heads": 4}, {}, None),
        ({"use_rotary_position_embeddings": True}, {}, "rotary positions was True"),
        ({"softmax_scale": None}, {"scale_attn_weights": False}, "attention scale"),
        ({"window_size": (3, 0), "window_attn_skip_freq": 2}, {}, r"window was \[4, None\]"),
        ({"window_size": (3, 0), "window_attn_skip_freq": [0, 1]}, {}, r"window was \[None, 4\]"),
        ({"window_size": (-1, 0), "no_rope_freq": [0, 0]}, {}, None),
        ({"window_size": argparse.Namespace()}, {}, "cannot be read"),
    ],
)
def test_other_arguments_are_compared(arguments, fields, message, tmp_path):
    origin = Pretrained(architecture(tmp_path, "gpt2", **fields))
    if message:
        with pytest.raises(UsageError, match=message):
            check_arguments(arguments, tmp_path, origin)
    else:
        check_arguments(arguments, tmp_path, origin)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": 64}, "number of experts was 64, not 128"),
        ({"moe_router_topk": 2}, "num_experts_per_tok was 2, not 8"),
        ({"moe_router_pre_softmax": True}, "norm_topk_prob was False, not True"),
        ({"moe_router_score_function": "sigmoid"}, "--moe-router-score-function sigmoid"),
        ({"moe_router_topk_scaling_factor": 2.5}, "--moe-router-topk-scaling-factor"),
        ({"moe_router_group_topk": 2}, "--moe-router-group-topk"),
        ({"moe_router_load_balancing_type": ["sinkhorn"]}, "sinkhorn"),
    ],
)
def test_routing_arguments_are_compared(changes, message, tmp_path):
    origin = Pretrained(architecture(tmp_path, "qwen3_moe", norm_topk_prob=True))
    arguments = {"num_experts": 128, "moe_router_topk": 8, "moe_router_load_balancing_type": "aux_loss", "swiglu": True}
    check_arguments(arguments, tmp_path, origin)
    with pytest.raises(UsageError, match=message):
        check_arguments(arguments | changes, tmp_path, origin)
