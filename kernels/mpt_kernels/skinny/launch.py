"""Launches the skinny matmul's kernels."""

import torch
from torch import Tensor

from mpt_kernels.operands import ceil_div
from mpt_kernels.overlap import early_launch
from mpt_kernels.skinny.kernel import add_slices, multiply_slices
from mpt_kernels.skinny.operands import NO_GROUP, InputNorm, LowRank
from mpt_kernels.skinny.reference import apply_norm
from mpt_kernels.skinny.tiling import Problem, Tiling

# The number of sums that one program of the second launch completes.
FINISH_ELEMENTS = 512


def skinny_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: InputNorm | None,
    lora: LowRank | None,
    problem: Problem,
    tiling: Tiling,
) -> tuple[Tensor, Tensor]:
    total = x
    # A fused norm divides after the product, and its undivided input could overflow fp16.
    if norm is not None and (not tiling.fuses_norm or x.dtype == torch.float16):
        x, total = apply_norm(x, norm, "triton")
        norm = None
    residual, gain, eps, zero_centered = norm or (None, None, 0.0, False)
    new_total = None if residual is None else x.new_empty(x.shape)

    rows, outputs, inputs = problem[:3]
    widths: tuple[int, ...]
    if lora is None:
        widths = (outputs // 2, outputs // 2) if problem.gated else (outputs,)
        lora_a, lora_b, scale, groups = None, None, 0.0, (NO_GROUP,) * len(widths)
    else:
        lora_a, lora_b, scale, widths, groups = lora
    tiled_widths = (outputs,) if problem.gated else widths
    column_tiles = sum(ceil_div(width, tiling.block_n) for width in tiled_widths)
    slice_length = ceil_div(inputs, tiling.splits * tiling.block_k) * tiling.block_k
    slices = ceil_div(inputs, slice_length)

    output = x.new_empty(rows, outputs // 2 if problem.gated else outputs)
    sums = squares = None
    if slices > 1:
        sums = x.new_empty(slices, rows, column_tiles * tiling.block_n, dtype=torch.float32)
        squares = None if norm is None else x.new_empty(slices, rows, dtype=torch.float32)
    operands = [_contiguous(each) for each in (x, residual, gain, weight, lora_a, lora_b)]
    results = sums, squares, _contiguous(bias), output, rows, float(eps)
    shared = {"N": outputs, "K": inputs, "WIDTHS": widths, "GROUPS": groups, "GATED": problem.gated}
    shared |= {"BLOCK_N": tiling.block_n, **early_launch(x)}
    with torch.cuda.device_of(x):
        multiply_slices[ceil_div(rows, tiling.block_m), column_tiles, slices](
            *operands,
            new_total,
            *results,
            float(scale),
            ZERO_CENTERED=zero_centered,
            RANK=problem.rank,
            SLICE=slice_length,
            BLOCK_M=tiling.block_m,
            BLOCK_K=tiling.block_k,
            BLOCK_LOW=problem.low_columns,
            num_warps=8 if tiling.block_m > 64 else 4,
            num_stages=tiling.stages,
            **shared,
        )
        if slices > 1:
            block_m = FINISH_ELEMENTS // tiling.block_n
            add_slices[ceil_div(rows, block_m), column_tiles](*results, SLICES=slices, BLOCK_M=block_m, **shared)
    return output, total if new_total is None else new_total


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
