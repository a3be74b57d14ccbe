"""Every family equals transformers, alone and sharded, and each config field is honoured or refused."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mpt import Actor, Layout, ParallelConfig, RewardModel, UsageError
from mpt.config.generation import SamplingConfig
from mpt.generation.engine import Engine
from mpt.models import GPTModel
from mpt.models.layers.attention import alibi_slopes
from mpt.models.pretrained import Pretrained
from tests.models.oracle import IDS, Job, hf_gradients
from tests.ranks import rank_device, run_ranks
from tests.tiny import LONGROPE, language_model_class, make_config, make_model, save_model
from tests.training.recording import assert_gradients_close

CASES = {name: (name, {}) for name in ("gpt2", "llama", "opt", "bloom", "mistral", "qwen2", "qwen3")}
CASES["opt-350m"] = ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 16})
CASES["qwen3_moe"] = ("qwen3_moe", {"mlp_only_layers": [1]})
CASES |= {name: (name, {}) for name in ("mixtral", "glm4_moe", "gpt_oss", "gemma3", "olmo3", "smollm3", "phi3")}
HYBRID_CASES = {name: (name, {}) for name in ("qwen3_5", "qwen3_5_moe")}
CASES |= HYBRID_CASES
PROMPTS = [IDS[0].tolist(), IDS[1, :3].tolist()]
NEW_TOKENS = 7


def observe(folder, export, layout):
    job = Job(folder, layout)
    with torch.no_grad():
        logits = job.role(IDS).cpu()
    greedy = Engine(job.model).generate(PROMPTS, SamplingConfig(NEW_TOKENS, temperature=0, ignore_eos=True), [0, 1])
    job.role.save_pretrained(folder / export)
    generated = [(each.tokens, each.logprobs) for each in greedy]
    return {"logits": logits, "gradients": job.hf_named(job.gradients()), "generated": generated}


def observe_sharded(root):
    layout = Layout.create(ParallelConfig(tp=2, pp=2), rank_device())
    return {case: observe(root / case, "sharded", layout) for case in CASES}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for case, (family, fields) in CASES.items():
        save_model(folder / case, family, **fields)
    return folder


@pytest.fixture(scope="module")
def sharded(root):
    return run_ranks(4, observe_sharded, root)[0]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("where", ["alone", "sharded"])
def test_logits_gradients_greedy_output_and_export(root, request, case, where):
    seen = request.getfixturevalue("sharded")[case] if where == "sharded" else observe(root / case, where, Layout())
    assert_equals_transformers(seen, root, case, where)


def assert_equals_transformers(seen, root, case, where):
    hf = make_model(CASES[case][0], **CASES[case][1])
    torch.testing.assert_close(seen["logits"], hf(IDS).logits, rtol=1e-4, atol=2e-5)
    assert_gradients_close(seen["gradients"], hf_gradients(hf))
    for prompt, (tokens, logprobs) in zip(PROMPTS, seen["generated"], strict=True):
        best = hf(torch.tensor([prompt + tokens])).logits[0, -NEW_TOKENS - 1 : -1].log_softmax(1).max(1)
        assert tokens == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(logprobs), best.values, rtol=0, atol=2e-5)
    original, exported = (load_file(root / case / name / "model.safetensors") for name in ("", where))
    torch.testing.assert_close(exported, original, rtol=0, atol=0)
    # Weights that are mapped from a file lie at other alignments, which changes the rounding of some products.
    loaded = copy.deepcopy(language_model_class(hf.config).from_pretrained(root / case / where))
    assert torch.equal(loaded(IDS).logits, hf(IDS).logits)


@pytest.mark.parametrize("case", CASES)
def test_classifiers(tmp_path, case):
    family, fields = CASES[case]
    hf = make_model(family, labels=1, **fields)
    hf.save_pretrained(tmp_path)
    expected = torch.cat([hf(row[None]).logits[0] for row in IDS])
    torch.testing.assert_close(RewardModel.from_pretrained(tmp_path)(IDS), expected, rtol=1e-4, atol=2e-5)


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **fields}}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *[
            ("gpt2", {"activation_function": name})
            for name in ("gelu", "gelu_fast", "gelu_pytorch_tanh", "relu", "swish")
        ],
        ("gpt2", {"n_inner": 50, "layer_norm_epsilon": 0.1, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.1, "head_dim": 12, "pretraining_tp": 2}),
        ("llama", {"attention_bias": False, "num_key_value_heads": 4, "tie_word_embeddings": False}),
        ("llama", {"mlp_bias": False, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        ("llama", rope("linear")),
        ("llama", rope("dynamic")),
        ("llama", rope("yarn", original_max_position_embeddings=24)),
        ("llama", rope("llama3", original_max_position_embeddings=24, low_freq_factor=1.0, high_freq_factor=4.0)),
        ("opt", {"enable_bias": False, "activation_function": "gelu", "tie_word_embeddings": False}),
        ("opt", {"_remove_final_layer_norm": True, "word_embed_proj_dim": 40}),
        ("bloom", {"layer_norm_epsilon": 0.1, "tie_word_embeddings": False, "pretraining_tp": 2, "n_head": 8}),
        ("mistral", {"sliding_window": None, "head_dim": 12}),
        ("qwen2", {"use_sliding_window": False, **rope("yarn", original_max_position_embeddings=24)}),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "attention_bias": True}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 3, "tie_word_embeddings": True}),
        ("mixtral", {"sliding_window": None, "head_dim": 12, "num_experts_per_tok": 1}),
        ("glm4_moe", {"use_qk_norm": False, "attention_bias": False, "first_k_dense_replace": 0, "topk_group": 4}),
        ("glm4_moe", {"norm_topk_prob": False, "n_shared_experts": 2, "partial_rotary_factor": 0.25}),
        ("glm4_moe", rope("yarn", original_max_position_embeddings=24)),
        ("gpt_oss", {"swiglu_alpha": 0.5, "attention_bias": False, "layer_types": ["full_attention"] * 3}),
        ("qwen3_5_text", {"attention_bias": True, "linear_conv_kernel_dim": 2, "rms_norm_eps": 0.1}),
        ("qwen3_5_text", rope("yarn", original_max_position_embeddings=24, mrope_section=[1, 1, 0])),
        ("gemma3_text", {"attention_bias": True, "hidden_activation": "silu", "rope_parameters": None}),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 3, "tie_word_embeddings": False}),
        ("olmo3", {"attention_bias": True, "num_key_value_heads": 4, "rms_norm_eps": 0.1}),
        ("smollm3", {"no_rope_layers": [0, 0, 1], "use_sliding_window": False, "mlp_bias": True}),
        ("phi3", {"rope_parameters": None, "sliding_window": None, "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_fields_off_their_defaults(tmp_path, family, fields):
    hf = make_model(family, **fields)
    hf.save_pretrained(tmp_path)
    torch.testing.assert_close(Actor.from_pretrained(tmp_path)(IDS), hf(IDS).logits, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "field", "value", "named"),
    [
        ("gpt2", "model_type", "falcon", "falcon"),
        ("gpt2", "add_cross_attention", True, ""),
        ("gpt2", "activation_function", "mish", ""),
        ("llama", "quantization_config", {"bits": 4}, ""),
        ("llama", "is_causal", False, ""),
        ("llama", "rope_parameters", {"rope_theta": 1e4, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", "rope_parameters", {"rope_type": "proportional", "rope_theta": 1e4}, "rope_type"),
        ("opt", "layerdrop", 0.1, ""),
        ("opt", "layer_norm_elementwise_affine", False, ""),
        ("bloom", "apply_residual_connection_post_layernorm", True, ""),
        ("qwen2", "layer_types", ["chunked_attention"] * 3, ""),
        ("qwen3_moe", "hidden_act", "gelu", ""),
        ("qwen3_moe", "num_experts_per_tok", 9, "only 8 experts"),
        ("mixtral", "router_jitter_noise", 0.01, ""),
        ("mixtral", "layer_types", ["full_attention"] * 3, ""),
        ("glm4_moe", "rope_parameters", {"rope_theta": 1e4, "partial_rotary_factor": 0.2}, "even number"),
        ("glm4_moe", "n_group", 3, "3 equal groups"),
        ("glm4_moe", "n_shared_experts", 0, ""),
        ("gpt_oss", "swiglu_limit", -1.0, ""),
        ("qwen3_5_text", "hidden_act", "gelu", ""),
        ("qwen3_5_text", "attn_output_gate", False, ""),
        ("qwen3_5_text", "layer_types", ["sliding_attention"] * 3, ""),
        ("qwen3_5_text", "linear_num_value_heads", 3, "key heads must divide"),
        ("qwen3_5_moe_text", "mlp_only_layers", [1], ""),
        ("gemma3_text", "final_logit_softcapping", 30.0, ""),
        ("gemma3_text", "attn_logit_softcapping", 50.0, ""),
        ("gemma3_text", "use_bidirectional_attention", True, ""),
        ("olmo3", "sliding_window", None, ""),
        ("smollm3", "use_sliding_window", False, ""),
        ("smollm3", "no_rope_layers", [1], ""),
        ("llama", "rope_parameters", LONGROPE, "rope_type"),
    ],
)
def test_fields_that_are_refused_by_name(tmp_path, family, field, value, named):
    fields = json.loads(make_config(family).to_json_string())
    (tmp_path / "config.json").write_text(json.dumps(fields | {field: value}))
    with pytest.raises(UsageError, match=named or field):
        Pretrained(tmp_path)


@pytest.mark.parametrize("is_long", [False, True])
def test_longrope_has_one_table_for_sequences_of_any_allowed_length(tmp_path, is_long):
    factors = LONGROPE | {"short_factor": LONGROPE["long_factor"]} if is_long else LONGROPE
    hf = make_model("phi3", rope_parameters=factors, original_max_position_embeddings=8)
    hf.save_pretrained(tmp_path)
    actor = Actor.from_pretrained(tmp_path)
    ids = IDS if is_long else IDS[:, :8]
    torch.testing.assert_close(actor(ids), hf(ids).logits, rtol=1e-4, atol=2e-5)
    assert actor.model.config.max_positions == (384 if is_long else 8)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_a_zero_centered_norm_starts_with_a_gain_of_one(tmp_path, family):
    make_config(family).save_pretrained(tmp_path)
    x = torch.randn(3, 32)
    normed = GPTModel(Pretrained(tmp_path).config).final_norm(x, None)[0]
    torch.testing.assert_close(normed, torch.nn.functional.rms_norm(x, [32], eps=1e-6))


@pytest.mark.parametrize(
    ("family", "hidden", "attention"),
    [
        ("gpt2", "resid_pdrop", "attn_pdrop"),
        ("phi3", "resid_pdrop", "attention_dropout"),
        ("opt", "dropout", "attention_dropout"),
        ("bloom", "hidden_dropout", "attention_dropout"),
    ],
)
def test_dropout_fields_are_read(tmp_path, family, hidden, attention):
    make_model(family, **{hidden: 0.25, attention: 0.5}).config.save_pretrained(tmp_path)
    config = Pretrained(tmp_path).config
    assert (config.hidden_dropout, config.attention_dropout) == (0.25, 0.5)


@pytest.mark.parametrize("heads", [1, 2, 6, 12, 16, 112])
def test_alibi_slopes(heads):
    expected = transformers.models.bloom.modeling_bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)
    torch.testing.assert_close(torch.tensor(alibi_slopes(heads)), expected[:, 0, 1])


@pytest.mark.parametrize("family", ["bloom", "qwen3", "gemma3_text"])
def test_triton_kernels(tmp_path, device, family):
    fields = {"n_layer": 1, "n_head": 3} if family == "bloom" else {"num_hidden_layers": 1, "layer_types": None}
    hf = make_model(family, **fields)
    hf.save_pretrained(tmp_path)
    logits = Actor.from_pretrained(tmp_path, Layout(device), kernels="triton")(IDS[:1, :5])
    torch.testing.assert_close(logits.cpu(), hf(IDS[:1, :5]).logits, rtol=1e-4, atol=2e-5)


@pytest.mark.hub
@pytest.mark.parametrize("path", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_real_models(path):
    ids = transformers.AutoTokenizer.from_pretrained(path)("The capital of France is Paris, and", return_tensors="pt")
    expected = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)(ids.input_ids).logits
    torch.testing.assert_close(Actor.from_pretrained(path)(ids.input_ids), expected, rtol=1e-5, atol=2e-4)
