"""Sampling from padded logits, with and without filters and penalties."""

from typing import Any

import torch

from mpt_kernels.sampling import Penalties, filter_kernel, sample
from tools.compile_check.cases import ModelShape


def run(model: ModelShape) -> None:
    logits = model.empty(64, -(-model.vocab // 128) * 128, dtype=torch.float32)
    integers, floats = model.empty(64, dtype=torch.int64), model.empty(64, dtype=torch.float32)
    penalties = Penalties(model.empty(64, 512, dtype=torch.int32), integers, floats, floats, floats)
    options: dict[str, Any]
    for filters in ((), (integers, floats)):
        for options in ({}, {"min_p": floats, "penalties": penalties}):
            sample(logits, integers, integers, floats, *filters, **options, vocab_size=model.vocab, backend="triton")
    # Only a vocabulary that is split over ranks needs this one.
    filter_kernel.weights(logits, floats, floats)
