"""Tiny random models and runs. Biases and norm weights are random too, since their defaults would hide faults."""

import copy
import json
import random
import string
import zlib

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from mpt import load_config

EOS = 0
VOCAB = ["<eos>", *string.printable]  # 101 tokens, so the vocabulary is padded and one of two ranks has none.
# 401 tokens. Each of two or four TP ranks holds some of the prompts' characters, and the last one padding too.
WIDE_VOCAB = ["<eos>", *random.Random(0).sample([*string.printable, *map(chr, range(0x4E00, 0x4E00 + 300))], 400)]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}{{ 'a:' * add_generation_prompt }}"
)
ARCHITECTURES = {
    "gpt2": {"n_layer": 3, "n_embd": 32, "n_head": 4, "n_positions": 96},
    "llama": {
        "num_hidden_layers": 3,
        "hidden_size": 32,
        "intermediate_size": 45,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 96,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
}
_LLAMA_SIZES = {key: value for key, value in ARCHITECTURES["llama"].items() if "bias" not in key}
ARCHITECTURES |= {
    "opt": {
        "num_hidden_layers": 3,
        "hidden_size": 32,
        "ffn_dim": 45,
        "num_attention_heads": 4,
        "max_position_embeddings": 96,
        "pad_token_id": None,
    },
    "bloom": {"n_layer": 3, "hidden_size": 48, "n_head": 6},
    "mistral": _LLAMA_SIZES | {"sliding_window": 4, "tie_word_embeddings": False},
    "qwen2": _LLAMA_SIZES | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3": _LLAMA_SIZES | {"head_dim": 16, "num_key_value_heads": 1},
}
_MOE_SIZES = _LLAMA_SIZES | {"tie_word_embeddings": False, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24, "truncate": False}
# Every layer of qwen3_moe is sparse. `mlp_only_layers=[1]` makes the middle one dense.
MOE_ARCHITECTURES = {
    "qwen3_moe": _MOE_SIZES | {"head_dim": 16, "num_experts": 8, "moe_intermediate_size": 12, "norm_topk_prob": True},
    "mixtral": _MOE_SIZES | {"num_local_experts": 4, "intermediate_size": 12, "sliding_window": 4},
    "gpt_oss": _MOE_SIZES | {"head_dim": 8, "num_local_experts": 4, "intermediate_size": 12, "sliding_window": 4},
    "glm4_moe": _MOE_SIZES | {"head_dim": 16, "n_routed_experts": 8, "moe_intermediate_size": 12, "use_qk_norm": True},
}
# The limit is low enough for the activation to clamp.
MOE_ARCHITECTURES["gpt_oss"] |= {"swiglu_limit": 1.0, "rope_parameters": _YARN}
MOE_ARCHITECTURES["glm4_moe"] |= {
    "attention_bias": True,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_UNPADDED = _LLAMA_SIZES | {"pad_token_id": None}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 1, 0]},
}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 50.0,
    "short_factor": [1.1, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
# Tests that run on every entry of `ARCHITECTURES` leave these out.
MORE_ARCHITECTURES = {
    "qwen3_5_text": _LLAMA_SIZES | _HYBRID,
    "qwen3_5_moe_text": _MOE_SIZES | _HYBRID | {"num_experts": 8, "moe_intermediate_size": 12},
    "gemma3_text": _UNPADDED | _WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 9, "rope_parameters": _GEMMA_ROPE},
    "olmo3": _UNPADDED | _WINDOWS | {"num_key_value_heads": 1, "rope_parameters": {"full_attention": _YARN}},
    "smollm3": _UNPADDED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4},
    "phi3": _UNPADDED | {"sliding_window": 4, "partial_rotary_factor": 0.75, "rope_parameters": LONGROPE},
}
MORE_ARCHITECTURES["qwen3_5_moe_text"] |= {"shared_expert_intermediate_size": 9}
MORE_ARCHITECTURES["phi3"] |= {"original_max_position_embeddings": 96, "max_position_embeddings": 384}
_VISION = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "patch_size": 2}
_QWEN_VISION = _VISION | {"out_hidden_size": 32, "num_position_embeddings": 4}
# These hold the text model of the same name and `_text`.
WRAPPERS = {
    "qwen3_5": {"vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"vision_config": _QWEN_VISION},
    "gemma3": {"vision_config": _VISION | {"image_size": 4, "vision_use_head": False}, "mm_tokens_per_image": 4},
}
PROMPTS = ["a", "the dog", "one two three four", "why?", "cats and dogs and more cats", "x<eos>y", "hello there"]


def make_tokenizer(vocab=VOCAB):
    """A token for each character."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocab)}, []))
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>", chat_template=CHAT_TEMPLATE
    )


def classifier_class(config):
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]

    from transformers.modeling_layers import GenericForSequenceClassification

    # transformers has none for these families.
    base = getattr(transformers, type(config).__name__.replace("Text", "").replace("Config", "PreTrainedModel"))
    fields = {"config_class": type(config), "__module__": __name__}
    return type("Classifier", (GenericForSequenceClassification, base), fields)


def language_model_class(config):
    is_wrapper = config.model_type in WRAPPERS
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def make_config(family, **fields):
    """For a multimodal wrapper, `fields` are those of its text model."""
    if family in WRAPPERS:
        text = make_config(f"{family}_text", **fields)
        fields = WRAPPERS[family] | {"text_config": text.to_dict(), "tie_word_embeddings": text.tie_word_embeddings}
    else:
        special = {"vocab_size": len(VOCAB), "bos_token_id": EOS, "eos_token_id": EOS}
        fields = special | (ARCHITECTURES | MOE_ARCHITECTURES | MORE_ARCHITECTURES)[family] | fields
    # transformers edits the rope parameters that it is given.
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(fields))


def make_model(family="llama", seed=0, labels=0, **fields):
    """A transformers language model in eval mode or, with `labels`, a sequence classifier."""
    config = make_config(family, **fields)
    if labels:
        config.num_labels = labels
    build = classifier_class(config)._from_config if labels else language_model_class(config).from_config
    model = build(config).eval()
    choice_biases = [each for each in model.named_buffers() if each[0].endswith("e_score_correction_bias")]
    for name, parameter in [*model.named_parameters(), *choice_biases]:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}{name}".encode()))
        is_gain = parameter.ndim == 1 and name.endswith("weight") and bool(parameter.any())
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.15 + is_gain
        if name.endswith("A_log"):
            # Some of a delta net's heads then remember a hundred tokens.
            parameter.data -= torch.linspace(1, 5, len(parameter))
    return model


def save_model(folder, family="llama", seed=0, labels=0, vocab=VOCAB, **fields):
    """Saves `make_model`'s model with its tokenizer, and returns the folder as a string."""
    transformers.utils.logging.disable_progress_bar()
    model = make_model(family, seed, labels, **{"vocab_size": max(len(vocab), len(VOCAB))} | fields)
    # Qwen3.5's experts are published fused, but transformers would save each by itself.
    model.save_pretrained(folder, save_original_format=not family.startswith("qwen3_5_moe"))
    make_tokenizer(vocab).save_pretrained(folder)
    return str(folder)


def vowel_share(completions, **_):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(map(text.lower().count, "aeiou")) / (len(text) + 1) + 0.1 * len(text) for text in texts]


def ppo_settings(folder, family="llama", vocab=VOCAB, **fields):
    """A run with a random value head, a reference unlike the actor, unequal lengths and groups that get split."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    return {
        "output": str(folder / "output"),
        "model.path": save_model(folder / "actor", family, 0, vocab=vocab, **fields),
        "reference.path": save_model(folder / "reference", family, 1, vocab=vocab, **fields),
        "critic.path": save_model(folder / "critic", family, 2, labels=1, vocab=vocab, **fields),
        "data.train": str(folder / "prompts.jsonl"),
        "reward.function": "tests.tiny:vowel_share",
        "rollout.prompts_per_step": 5,
        "rollout.samples_per_prompt": 3,
        "rollout.max_new_tokens": 9,
        "rollout.temperature": 0.8,
        "rollout.stop_ids": list(range(1, 14)) if vocab == VOCAB else list(range(1, len(vocab), 8)),
        "algorithm.epochs": 2,
        "algorithm.minibatches": 2,
        "algorithm.loss_args": {"entropy_coef": 0.01},
        "optim.lr": 1e-3,
        "optim.eps": 1e-5,
        "optim.weight_decay": 0.1,
        "train.steps": 2,
        "train.microbatch_tokens": 32,
        "train.precision": "fp32",
    }


def ppo_config(settings, **changes):
    """`changes` have `__` for the dots of their keys."""
    return load_config(None, settings | {key.replace("__", "."): value for key, value in changes.items()})


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
