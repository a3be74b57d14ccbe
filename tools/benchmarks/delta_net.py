"""Times both passes of one gated delta net on a sequence of growing length, and measures their peak memory.

    python -m tools.benchmarks.delta_net [TOKENS ...]

On a CPU, the memory is the rise of the process's peak resident size.
"""

import argparse
import statistics
import time

import numpy as np
import torch
from torch import nn

from mpt.models.batch import TokenBatch
from mpt.models.layers import DeltaNetSpec
from mpt.parallel.layout import Layout
from mpt.runtime.devices import keep_freed_memory, peak_memory_gib
from mpt_kernels.backend import resolve_backend

CPU_SPEC = DeltaNetSpec(256, key_heads=2, value_heads=4, key_dim=128, value_dim=128)
# This is Qwen3.5-9B's.
GPU_SPEC = DeltaNetSpec(4096, key_heads=16, value_heads=32, key_dim=128, value_dim=128)
REPEATS = 3


def time_passes(layer: nn.Module, hidden_size: int, tokens: int) -> float:
    weight = next(layer.parameters())
    positions = np.arange(tokens)
    batch = TokenBatch.packed(positions, positions, np.full(tokens, tokens), weight.device)
    x = weight.new_empty(tokens, hidden_size).normal_().requires_grad_()
    start = time.perf_counter()
    layer(x, batch, None, None).sum().backward()
    if weight.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmarks.delta_net",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("tokens", nargs="*", type=int, default=[2000, 20000])
    options = parser.parse_args()
    keep_freed_memory()
    layout = Layout.create()
    spec, dtype = (GPU_SPEC, torch.bfloat16) if layout.device.type == "cuda" else (CPU_SPEC, torch.float32)
    layer = spec.build(layout, dtype, resolve_backend("auto", layout.device))
    torch.manual_seed(0)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.02)
    time_passes(layer, spec.hidden_size, 64)
    before = peak_memory_gib(layout.device)
    # A peak never falls, so the lengths rise.
    for tokens in sorted(options.tokens):
        first, *seconds = (time_passes(layer, spec.hidden_size, tokens) for _ in range(1 + REPEATS))
        mib = 1024 * (peak_memory_gib(layout.device) - before)
        print(f"{tokens:7,} tokens: {statistics.median(seconds):.2f} s (first {first:.2f}), {mib:,.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
