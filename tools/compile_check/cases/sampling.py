"""Sampling from padded logits, with and without filters."""

import torch

from mpt_kernels.sampling import sample
from tools.compile_check.cases import ModelShape


def run(model: ModelShape) -> None:
    logits = model.empty(64, -(-model.vocab // 128) * 128, dtype=torch.float32)
    integers, floats = model.empty(64, dtype=torch.int64), model.empty(64, dtype=torch.float32)
    for filters in ((), (integers, floats)):
        sample(logits, integers, integers, floats, *filters, vocab_size=model.vocab, backend="triton")
