"""Published models' shapes, for runs on random weights that download nothing."""

import json
from pathlib import Path
from typing import Any

_FIELDS = ("vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size")
_FIELDS += ("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings")
SHAPES = {
    "toy": (256, 2, 32, 64, 4, 2, 16, True),
    "Qwen2.5-0.5B": (151936, 24, 896, 4864, 14, 2, 64, True),
    "Qwen3-1.7B": (151936, 28, 2048, 6144, 16, 8, 128, True),
    "Llama-3.1-8B": (128256, 32, 4096, 14336, 32, 8, 128, False),
    "moe-70m": (16384, 8, 384, 192, 6, 2, 64, False),
    "moe-2b": (151936, 16, 1024, 512, 16, 4, 128, False),
    "hybrid-50m": (16384, 8, 512, 1792, 4, 1, 256, True),
    "hybrid-0.8b": (248320, 24, 1024, 3584, 8, 2, 256, True),
}
# Qwen2.5 is built as a Llama with biases: under its own name, transformers would replace the made-up tokenizer.
_VARIANTS: dict[str, dict[str, Any]] = {"Qwen2.5-0.5B": {"attention_bias": True}}
_VARIANTS["Qwen3-1.7B"] = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
# These two are not published. They are Qwen3-MoE at sizes that a CPU and one GPU can train in full.
_QWEN3_MOE = {"model_type": "qwen3_moe", "norm_topk_prob": True}
_VARIANTS["moe-70m"] = _QWEN3_MOE | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192}
_VARIANTS["moe-2b"] = _QWEN3_MOE | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
# These are Qwen3.5's text model, with a delta net in three layers of four. The smaller has half the other's width.
_QWEN3_5 = {"model_type": "qwen3_5_text", "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_VARIANTS["hybrid-50m"] = _QWEN3_5 | {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
_VARIANTS["hybrid-0.8b"] = _QWEN3_5 | {"linear_num_key_heads": 16, "linear_num_value_heads": 16}


def write_config(folder: Path, shape: str) -> Path:
    fields: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    fields |= {"model_type": "llama", "max_position_embeddings": 16384, "bos_token_id": 0, "eos_token_id": 0}
    fields |= _VARIANTS.get(shape, {})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def write_weights(folder: Path, seed: int) -> None:
    """Random bf16 weights for the folder's config, so that two libraries can start from the same ones."""
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def write_tokenizer(folder: Path, shape: str) -> None:
    """A made-up tokenizer, whose words are the numbers of its ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {str(token) if token else "<eos>": token for token in range(SHAPES[shape][0])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="<eos>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def even_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that needs no model."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
