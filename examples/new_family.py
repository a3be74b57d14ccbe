"""A new model family is a translation of its config and a table of its weights' names.

This adds EXAONE 4, and checks it against transformers on a tiny random model. Its norms follow the sublayers, as
OLMo 3's do. If some of its layers have a window, the others have no rotary embedding.
"""

import tempfile
from dataclasses import replace

import torch
import transformers

import mpt
from mpt.models.families import FAMILIES
from mpt.models.families.llama import read_attention, read_decoder, read_norm
from mpt.models.families.llama_variants import with_windows
from mpt.models.families.rope import read_head_dim


def read_config(hf):
    attention = read_attention(hf, qkv_bias=False, out_bias=False, qk_norm=read_norm(hf, read_head_dim(hf)))
    mixers = [replace(each, rotary=each.window == hf.sliding_window) for each in with_windows(hf, attention)]
    return read_decoder(hf, mixers, input_norms=False, output_norms=True)


FAMILIES["exaone4"] = replace(
    FAMILIES["llama"],
    causal_lm_class="Exaone4ForCausalLM",
    classifier_class="Exaone4ForSequenceClassification",
    read_config=read_config,
    block={
        **FAMILIES["qwen3"].block,
        "post_attention_layernorm": ("attention_output_norm",),
        "post_feedforward_layernorm": ("mlp_output_norm",),
    },
)

sizes = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
config = transformers.Exaone4Config(**sizes, num_attention_heads=4, num_key_value_heads=2, sliding_window=5)
theirs = transformers.Exaone4ForCausalLM(config).eval()
with tempfile.TemporaryDirectory() as folder:
    theirs.save_pretrained(folder)
    ours = mpt.Actor.from_pretrained(folder)
ids = torch.randint(1000, (2, 12))
torch.testing.assert_close(ours(ids), theirs(ids).logits)
print("EXAONE 4's logits match.")
