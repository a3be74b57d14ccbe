"""Triton's interpreter truncates fp32 to bf16. A GPU rounds to nearest, and error bounds are meant for that."""

import numpy as np
import pytest
import torch


def round_like_a_gpu(monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    convert = interpreter._convert_float

    def rounded(values, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()
        return convert(values, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", rounded)
