"""Mistral, Qwen2 and Qwen3: Llama with windows, other biases, or norms on the queries and keys."""

from dataclasses import replace
from typing import Any

from mpt.data.hub_files import MAX_POSITIONS
from mpt.errors import require, require_choice
from mpt.models.config import GPTConfig
from mpt.models.families.llama import LLAMA, read_attention, read_decoder, read_norm
from mpt.models.families.rope import FULL, SLIDING
from mpt.models.layers import AttentionSpec


def read_layer_types(hf: Any, choices: tuple[str, ...]) -> list[str]:
    kinds = getattr(hf, "layer_types", None) or [SLIDING] * hf.num_hidden_layers
    for kind in kinds:
        require_choice("layer_types", kind, choices)
    require(len(kinds) == hf.num_hidden_layers, "layer_types must have one entry per layer.")
    return kinds


def read_windows(hf: Any) -> list[int | None]:
    """The sliding window of each layer, or None where a layer sees the whole context."""
    kinds = read_layer_types(hf, (FULL, SLIDING))
    window = hf.sliding_window
    if window is not None:
        # Kernels hold the window in 32 bits. No sequence is longer than this.
        window = min(window, MAX_POSITIONS)
    return [window if kind == SLIDING else None for kind in kinds]


def with_windows(hf: Any, attention: AttentionSpec) -> list[AttentionSpec]:
    """This attention for each layer, with the layer's window."""
    return [replace(attention, window=window) for window in read_windows(hf)]


def require_one_window(hf: Any) -> None:
    """For the families in which transformers masks every layer alike, whatever `layer_types` says."""
    is_uniform = hf.sliding_window is None or None not in read_windows(hf)
    require(is_uniform, f"A {hf.model_type} model has its sliding_window in every layer. Remove layer_types.")


def read_windowed(
    hf: Any,
    attention_bias: bool = True,
    attention_out_bias: bool | None = None,
    attention_scale: float | None = None,
    qk_norm: bool = False,
) -> GPTConfig:
    """Llama with the config's sliding windows. `attention_out_bias` defaults to `attention_bias`."""
    out_bias = attention_bias if attention_out_bias is None else attention_out_bias
    attention = read_attention(hf, qkv_bias=attention_bias, out_bias=out_bias, scale=attention_scale)
    if qk_norm:
        attention = replace(attention, qk_norm=read_norm(hf, attention.head_dim))
    return read_decoder(hf, with_windows(hf, attention))


MISTRAL = replace(
    LLAMA,
    causal_lm_class="MistralForCausalLM",
    classifier_class="MistralForSequenceClassification",
    read_config=lambda hf: read_windowed(hf, attention_bias=False),
)
QWEN2 = replace(
    LLAMA,
    causal_lm_class="Qwen2ForCausalLM",
    classifier_class="Qwen2ForSequenceClassification",
    read_config=lambda hf: read_windowed(hf, attention_bias=True, attention_out_bias=False),
)
QWEN3 = replace(
    LLAMA,
    causal_lm_class="Qwen3ForCausalLM",
    classifier_class="Qwen3ForSequenceClassification",
    read_config=lambda hf: read_windowed(hf, attention_bias=hf.attention_bias, qk_norm=True),
    block={**LLAMA.block, "self_attn.q_norm": ("attention.query_norm",), "self_attn.k_norm": ("attention.key_norm",)},
)
