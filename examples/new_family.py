"""A new model family is a translation of its config and a table of its weights' names.

This adds Phi-3, which is Llama with fused projections, and checks it against transformers on a tiny random model.
"""

import tempfile
from dataclasses import replace

import torch
import transformers

import mpt
from mpt.models.families import FAMILIES
from mpt.models.families.llama_variants import read_windowed

FAMILIES["phi3"] = replace(
    FAMILIES["llama"],
    causal_lm_class="Phi3ForCausalLM",
    classifier_class="Phi3ForSequenceClassification",
    read_config=lambda hf: read_windowed(hf, attention_bias=False),
    block={
        "input_layernorm": ("attention_norm",),
        "self_attn.qkv_proj": ("attention.query", "attention.key", "attention.value"),
        "self_attn.o_proj": ("attention.out",),
        "post_attention_layernorm": ("mlp_norm",),
        "mlp.gate_up_proj": ("mlp.gate", "mlp.up"),
        "mlp.down_proj": ("mlp.down",),
    },
)

sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
theirs = transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes, num_key_value_heads=2, sliding_window=5)).eval()
with tempfile.TemporaryDirectory() as folder:
    theirs.save_pretrained(folder)
    ours = mpt.Actor.from_pretrained(folder)
ids = torch.randint(1000, (2, 12))
torch.testing.assert_close(ours(ids), theirs(ids).logits)
print("Phi-3's logits match.")
