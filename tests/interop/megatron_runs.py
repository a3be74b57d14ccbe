"""Saves a model and its logits for each command line, with Megatron-LM's own parser, model and saver.

It runs in a process of its own, with a newer megatron-core than mpt's Python may have.
"""

import argparse
import sys
import typing
from pathlib import Path

import torch
import typing_extensions

from tests.interop import mcore
from tests.interop.extensions import CudaIsTheCpu

# Its Python code needs nothing else of Python 3.12.
PACKAGES = ("--python-version=3.12", "--ignore-requires-python", "--only-binary=:all:", "megatron-core==0.19.2")
IDS = torch.randint(101, (2, 11), generator=torch.Generator().manual_seed(0))
LLAMA = (
    "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --group-query-attention --num-query-groups 2 "
    "--ffn-hidden-size 44 --kv-channels 8 --max-position-embeddings 16 --normalization RMSNorm --norm-epsilon 1e-6 "
    "--swiglu --no-bias-swiglu-fusion --disable-bias-linear --untie-embeddings-and-output-weights "
    "--position-embedding-type rope --no-rope-fusion --no-persist-layer-norm --no-masked-softmax-fusion "
    "--no-bias-dropout-fusion --no-gradient-accumulation-fusion --use-cpu-initialization"
)


def save_run(parser, folder, flags):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.training.argument_utils import core_transformer_config_from_args

    args = parser.parse_args(f"{LLAMA} {flags}".split())
    args.params_dtype, args.overlap_p2p_comm = torch.float32, False
    model = GPTModel(
        core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(normalization=args.normalization),
        vocab_size=128,
        max_sequence_length=args.max_position_embeddings,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
    ).eval()
    mcore.draw_weights(model, 0)
    mcore.save_torch_dist(model, folder, args=args)
    with CudaIsTheCpu():
        torch.save(mcore.logits(model, IDS), folder.with_suffix(".logits"))


def main():
    """The arguments are a folder, and then the flags of each run. Run n is saved in the subfolder n."""
    typing.override = typing_extensions.override
    root = Path(sys.argv[1])
    with mcore.megatron_on_cpu(root / "store"):
        from megatron.training.arguments import add_megatron_arguments

        parser = add_megatron_arguments(argparse.ArgumentParser())
        for number, flags in enumerate(sys.argv[2:]):
            save_run(parser, root / str(number), flags)
