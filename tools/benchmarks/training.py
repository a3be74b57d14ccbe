"""Times updates on long sequences beside megatron-core's GPTModel: python -m tools.benchmarks.training [--toy]

mpt runs as `SFTTrainer`. The peer has pure bf16 weights under fused AdamW, which is less work than fp32 masters, and
its own fused SwiGLU and cross-entropy. Its attention is torch's SDPA, in the place of transformer-engine's.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import mpt
from mpt.interop.megatron_arguments import first_sublayers
from mpt.models.config import GPTConfig
from mpt.models.pretrained import Pretrained
from tools.benchmarks.model_shapes import write_config, write_tokenizer

H100_PEAK_FLOPS = 989e12


def mpt_update(folder: Path, config: GPTConfig, sequences: int, length: int) -> Callable[[], Any]:
    rng = random.Random(0)
    words = range(1, config.vocab_size)
    examples = [" ".join(map(str, rng.choices(words, k=length - 1))) for _ in range(sequences)]
    keys = [f"model.path={folder}", "model.random_init=true", f"train.batch_size={sequences}", "train.precision=bf16"]
    return mpt.SFTTrainer(mpt.load_config(None, keys, mpt.SFTConfig), examples=examples).train_step


class FusedAttention(torch.nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).permute(2, 0, 1, 3).flatten(2)


def megatron_update(folder: Path, config: GPTConfig, sequences: int, length: int) -> Callable[[], Any]:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    attention, mlp = first_sublayers(config)
    qk_norm = attention.qk_norm is not None
    sizes = {"num_layers": config.num_layers, "hidden_size": config.hidden_size, "ffn_hidden_size": mlp.ffn_size}
    sizes |= {"num_attention_heads": attention.heads, "num_query_groups": attention.kv_heads}
    settings = TransformerConfig(
        **sizes,
        kv_channels=attention.head_dim,
        qk_layernorm=qk_norm,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        bf16=True,
        params_dtype=torch.bfloat16,
        bias_activation_fusion=True,
        cross_entropy_loss_fusion=True,
    )
    layer = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=qk_norm)
    layer.submodules.self_attention.submodules.core_attention = FusedAttention
    options = {"share_embeddings_and_output_weights": config.tied_embeddings, "position_embedding_type": "rope"}
    model = GPTModel(settings, layer, config.vocab_size, length, **options).cuda().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ids = torch.randint(config.vocab_size, (sequences, length + 1), device="cuda")

    def update() -> None:
        # Two sequences per pass are faster than one, and still fit.
        for rows in ids.split(2):
            (model(rows[:, :-1], None, None, labels=rows[:, 1:]).sum() / ids.numel()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()

    return update


def needed_flops(config: GPTConfig, sequences: int, length: int) -> float:
    """Both passes of the weights' matmuls and of causal attention, with nothing recomputed."""
    per_token = config.flops_per_token + config.head_flops + config.flops_per_pair * length / 2
    return 3 * sequences * length * per_token


def seconds_of(update: Callable[[], Any]) -> float:
    start = time.perf_counter()
    update()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="mpt alone at a tiny size, to check that it runs")
    parser.add_argument("--sides", default="mpt,megatron")
    options = parser.parse_args()
    if not (options.toy or torch.cuda.is_available()):
        parser.error("torch sees no GPU.")
    shape, sequences, length = ("toy", 2, 32) if options.toy else ("Qwen3-1.7B", 8, 4096)
    sides = ["mpt"] if options.toy else options.sides.split(",")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), shape)
        write_tokenizer(folder, shape)
        config = Pretrained(folder).config
        for side in sides:
            make_update = {"mpt": mpt_update, "megatron": megatron_update}[side]
            update = make_update(folder, config, sequences, length)
            seconds_of(update)  # The first update warms up.
            seconds = statistics.median(seconds_of(update) for _ in range(3))
            rate = needed_flops(config, sequences, length) / seconds
            print(
                f"{side:9}{shape}, {sequences} x {length}: {seconds:.3f} s per step, {rate / 1e12:.0f} TFLOP/s, "
                f"{rate / H100_PEAK_FLOPS:.1%} of an H100's peak"
            )
            del update
            gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
