"""The type behind each name of `train.precision`."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def stays_fp32(name: str) -> bool:
    """Whether this whole tensor is fp32 in a model or an export of any type."""
    return name.endswith((".router.choice_bias", ".attention.A_log", ".attention.delta_norm.weight"))
