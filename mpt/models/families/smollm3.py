"""SmolLM3: Llama with some layers that have no rotary embedding."""

from dataclasses import replace
from typing import Any

from mpt.errors import require
from mpt.models.config import GPTConfig
from mpt.models.families.llama import LLAMA, read_attention, read_decoder, read_mlp
from mpt.models.families.llama_variants import with_windows


def read_config(hf: Any) -> GPTConfig:
    mixers = with_windows(hf, read_attention(hf, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias))
    # In transformers, such a model would have windows with some attention implementations and not with others.
    has_windows = any(mixer.window for mixer in mixers)
    require(hf.use_sliding_window or not has_windows, "layer_types has windows, so use_sliding_window must be true.")
    require(len(hf.no_rope_layers) >= len(mixers), "no_rope_layers must have an entry for each layer.")
    # Despite the field's name, a 1 marks a layer that rotates.
    mixers = [replace(mixer, rotary=bool(hf.no_rope_layers[depth])) for depth, mixer in enumerate(mixers)]
    return read_decoder(hf, mixers, read_mlp(hf, hf.mlp_bias))


SMOLLM3 = replace(
    LLAMA,
    causal_lm_class="SmolLM3ForCausalLM",
    classifier_class="SmolLM3ForSequenceClassification",
    read_config=read_config,
)
