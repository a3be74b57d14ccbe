"""How fast an update has computed: `perf/tflops`, and its share of the device's peak, `perf/mfu`."""

from collections import Counter

import numpy as np
import torch

from mpt.config.run import LogConfig
from mpt.data.packing import Pack
from mpt.models.config import GPTConfig
from mpt.parallel.layout import Layout
from mpt.reporting.metrics import Metrics

FLOPS = "perf/flops"
"""An update's model FLOPs on all ranks. A trainer replaces it with the rates."""
# NVIDIA's figures for dense 16-bit matmuls, by the words in a GPU's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


def pass_flops(config: GPTConfig, pack: Pack, has_vocabulary: bool) -> tuple[int, int]:
    """The FLOPs of a forward pass in matmuls with weights, and in attention. Padding does not count."""
    rows = len(pack.ids) - pack.padding
    in_weights = rows * config.flops_per_token + (len(pack.scored_rows) * config.head_flops if has_vocabulary else 0)
    # A query sees the keys up to its own, less those whose `end` it has reached.
    ended = np.bincount(pack.end, minlength=rows)[:rows].cumsum()
    keys_seen = np.arange(1, rows + 1) - ended
    per_pair: Counter[int | None] = Counter()
    for attention in config.attention_specs:
        per_pair[attention.window] += attention.flops_per_pair
    in_attention = sum(flops * int(np.minimum(keys_seen, window or rows).sum()) for window, flops in per_pair.items())
    return in_weights, in_attention


def rates(flops: float, seconds: float, layout: Layout, config: LogConfig) -> Metrics:
    """Per rank of `layout`. MFU is None on a device whose peak is not known."""
    tflops = flops / seconds / layout.world.size / 1e12 if flops and seconds else None
    peak = config.peak_tflops or _peak_tflops(layout.device)
    return {"perf/tflops": tflops, "perf/mfu": tflops / peak if tflops and peak else None}


def _peak_tflops(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split())
    return next((peak for name, peak in _PEAK_TFLOPS.items() if words.issuperset(name.split())), None)
