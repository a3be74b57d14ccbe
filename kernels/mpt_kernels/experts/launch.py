"""Tile sizes and launches for the Triton kernels of the grouped ops. `reference` says what each op computes."""

from typing import NamedTuple

import torch
from torch import Tensor

from mpt_kernels import backend
from mpt_kernels.experts import kernel, operands
from mpt_kernels.experts.operands import ClampedGLU, Pairs, Product
from mpt_kernels.operands import ceil_div, power_of_two
from mpt_kernels.overlap import early_launch

# Up to this many pairs are sorted in one launch, whose work grows with pairs x experts. torch sorts more.
FEW_PAIRS = 8192
SORT_BLOCK = 1024
COMBINE_BLOCK = 1024
ACTIVATION_ROWS, ACTIVATION_COLUMNS = 8, 128
BIAS_ROWS, BIAS_COLUMNS = 32, 64


class Tile(NamedTuple):
    """An `[m, n]` tile of a product, which is summed `k` terms at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    few_rows: Tile
    """For decoding, where reading the weights is all the cost: narrow tiles keep many loads in flight."""
    some_rows: Tile
    many_rows: Tile
    weight_gradient: Tile
    """Its stages are divided between looking up the tokens and loading their rows."""


# No tile has been timed. They are the usual sizes of dense matmuls, within the compiler's counts of registers and of
# shared memory. Ampere's fit the 99 KB that consumer cards have.
HOPPER_TILES = Tiles(
    Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 7)
)
AMPERE_TILES = Tiles(
    Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3), Tile(128, 128, 32, 8, 7)
)
FP32_TILES = Tiles(Tile(16, 64, 32, 4, 2), Tile(32, 64, 32, 4, 2), Tile(64, 64, 32, 4, 2), Tile(64, 64, 32, 4, 2))


def check_supported(x: Tensor) -> None:
    if x.dtype == torch.bfloat16 and x.is_cpu:
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly: use float16, float32 or the torch kernels.")


def sort_pairs(indices: Tensor, first_expert: int, experts: int, capacity: int) -> Pairs:
    if indices.numel() > FEW_PAIRS:
        return operands.sort_pairs(indices, first_expert, experts, capacity)
    tensors = [indices.new_empty(shape, dtype=torch.int32) for shape in (capacity, experts + 1, indices.shape)]
    with torch.cuda.device_of(indices):
        kernel.sort_few_pairs[(experts + 1,)](
            indices.contiguous(), *tensors, indices.numel(), first_expert, capacity, SORT_BLOCK, **early_launch(indices)
        )
    ids, offsets, rows = tensors
    return Pairs(ids, offsets, rows)


def project(
    pairs: Pairs, product: Product, update: Product | None = None, bias: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    out = product.inputs.new_empty(pairs.ids.shape[0], product.width(pairs.experts))
    _launch_projection(pairs, product, update, bias, out, scale=None if scale == 1 else float(scale))
    return out


def project_gated(
    pairs: Pairs,
    product: Product,
    update: Product | None,
    bias: Tensor | None,
    activation: ClampedGLU | None,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    capacity, width = pairs.ids.shape[0], product.width(pairs.experts)
    hidden = product.inputs.new_empty(capacity, width // 2)
    gate_up = product.inputs.new_empty(capacity, width) if keep else None
    _launch_projection(pairs, product, update, bias, gate_up, hidden=hidden, activation=activation)
    return hidden, gate_up


def combine(pairs: Pairs, outputs: Tensor, weights: Tensor | None) -> Tensor:
    capacity, width = outputs.shape
    tokens = pairs.rows.shape[0]
    out = outputs.new_empty(tokens, width)
    with torch.cuda.device_of(out):
        kernel.combine_rows[tokens, ceil_div(width, COMBINE_BLOCK)](
            pairs.rows, outputs, weights, out, capacity, pairs.top_k, width, COMBINE_BLOCK, **early_launch(out)
        )
    return out


def activation_backward(
    pairs: Pairs,
    d_hidden: Tensor,
    gate_up: Tensor,
    weights: Tensor,
    activation: ClampedGLU | None,
    grad: Tensor,
    down_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(gate_up), torch.empty_like(d_hidden), torch.zeros_like(weights)
    with torch.cuda.device_of(grad):
        kernel.activation_gradients[(_most_row_tiles(pairs, ACTIVATION_ROWS),)](
            pairs.ids, pairs.offsets, d_hidden, gate_up, weights, grad, down_bias, *results,
            pairs.experts, pairs.top_k, d_hidden.shape[1], grad.shape[1], *_constants(activation),
            power_of_two(pairs.experts), ACTIVATION_ROWS, ACTIVATION_COLUMNS,
        )  # fmt: skip
    return results


def add_outer_products(
    pairs: Pairs, total: Tensor, left: Tensor, left_by_token: bool, right: Tensor, right_by_token: bool
) -> None:
    tile = _tiles(left).weight_gradient
    m, n = left.shape[1], right.shape[1]
    block_m, block_n = _fit(tile.m, m), _fit(tile.n, n)
    with torch.cuda.device_of(total):
        kernel.sum_outer_products[ceil_div(m, block_m) * ceil_div(n, block_n), pairs.experts](
            pairs.ids, pairs.offsets, left, right, total, pairs.top_k, m, n, left_by_token, right_by_token,
            block_m, block_n, tile.k, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


def add_row_sums(pairs: Pairs, total: Tensor, values: Tensor, weights: Tensor | None) -> None:
    width = values.shape[1]
    with torch.cuda.device_of(total):
        kernel.sum_rows[ceil_div(width, BIAS_COLUMNS), pairs.experts](
            pairs.ids, pairs.offsets, values, weights, total, pairs.top_k, width, BIAS_ROWS, BIAS_COLUMNS
        )


def _launch_projection(
    pairs: Pairs,
    product: Product,
    update: Product | None,
    bias: Tensor | None,
    out: Tensor | None,
    *,
    hidden: Tensor | None = None,
    activation: ClampedGLU | None = None,
    scale: float | None = None,
) -> None:
    inputs = product.inputs
    n, k = product.width(pairs.experts), inputs.shape[1]
    low, low_matrices = (None, None) if update is None else (update.inputs, update.matrices)
    rank = 0 if low is None else low.shape[1]
    tile = _projection_tile(pairs, inputs)
    block_n = _fit(tile.n, n)
    programs = _most_row_tiles(pairs, tile.m) * ceil_div(n, block_n)
    with torch.cuda.device_of(inputs):
        kernel.project_rows[(programs,)](
            pairs.ids, pairs.offsets, inputs, product.matrices, low, low_matrices, bias, out, hidden, scale,
            pairs.experts, pairs.top_k, n, k, rank, product.by_token, product.backward, *_constants(activation),
            power_of_two(pairs.experts), tile.m, block_n, _fit(tile.k, k), _fit(tile.k, rank),
            num_warps=tile.warps, num_stages=tile.stages, **early_launch(inputs),
        )  # fmt: skip


def _tiles(operand: Tensor) -> Tiles:
    if operand.dtype == torch.float32:
        return FP32_TILES
    return HOPPER_TILES if backend.cuda_capability(operand.device) == 90 else AMPERE_TILES


def _projection_tile(pairs: Pairs, inputs: Tensor) -> Tile:
    """A taller tile reads an expert's weights fewer times, but wastes more arithmetic on its last rows."""
    tiles = _tiles(inputs)
    rows_per_expert = pairs.ids.shape[0] * pairs.used_share / pairs.experts
    if rows_per_expert <= tiles.few_rows.m:
        return tiles.few_rows
    return tiles.some_rows if rows_per_expert <= tiles.many_rows.m else tiles.many_rows


def _most_row_tiles(pairs: Pairs, height: int) -> int:
    """A bound for any routing: an expert's first tile takes one row, and each further tile `height` more."""
    capacity = pairs.ids.shape[0]
    in_use = min(capacity, pairs.experts)
    return in_use + (capacity - in_use) // height


def _fit(block: int, size: int) -> int:
    """Shrinks a tile's side for a small size, such as a LoRA rank. The tensor cores need at least 16."""
    return max(16, min(block, power_of_two(size)))


def _constants(activation: ClampedGLU | None) -> tuple[float, float | None]:
    """The kernels' ALPHA and LIMIT."""
    return (1.0, None) if activation is None else (float(activation.alpha), float(activation.limit))
