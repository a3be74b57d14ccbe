"""The reference implementations of the grouped ops.

They read the experts' row counts on the host, so their buffers have no spare rows. They loop over the experts in use
where `F.grouped_mm` does not serve: it needs rows that are multiples of 16 bytes, and cannot add to an fp32 gradient.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt_kernels.experts import operands
from mpt_kernels.experts.operands import ClampedGLU, Pairs, Product
from mpt_kernels.matmul import add_product


def sort_pairs(indices: Tensor, first_expert: int, experts: int, capacity: int) -> Pairs:
    pairs = operands.sort_pairs(indices, first_expert, experts, indices.numel())
    count = capacity if indices.is_meta else int(pairs.offsets[-1])
    if count > capacity:
        raise ValueError(f"max_pairs is {capacity}, but this rank's experts were chosen {count} times.")
    return pairs._replace(ids=pairs.ids[:count])


def project(
    pairs: Pairs, product: Product, update: Product | None = None, bias: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """`scale * (product + update + bias)`, with a row for each pair."""
    out = _multiply(pairs, product)
    if update is not None:
        out += _multiply(pairs, update)
    if bias is not None:
        out += _bias_rows(pairs, bias)
    return out if scale == 1 else out.mul_(scale)


def project_gated(
    pairs: Pairs,
    product: Product,
    update: Product | None,
    bias: Tensor | None,
    activation: ClampedGLU | None,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    """The activation of `project`'s result, and with `keep` that result too."""
    gate_up = project(pairs, product, update, bias)
    return _activate(gate_up, activation), gate_up if keep else None


def combine(pairs: Pairs, outputs: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the sum of its pairs' rows in the order of its slots, taken in fp32."""
    is_local = pairs.rows >= 0
    # The pairs of other experts read a row of zeros, which comes first.
    padded = F.pad(outputs, (0, 0, 1, 0)).float()
    factors = None if weights is None else weights.where(is_local, 0)
    return F.embedding_bag(pairs.rows + 1, padded, mode="sum", per_sample_weights=factors).to(outputs.dtype)


def activation_backward(
    pairs: Pairs,
    d_hidden: Tensor,
    gate_up: Tensor,
    weights: Tensor,
    activation: ClampedGLU | None,
    grad: Tensor,
    down_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradient of `gate_up`, the activation times the routing weights, and those weights' gradient.

    `grad` is the gradient of the layer's result, and `d_hidden` is its product with `down`, not yet weighted.
    """
    row_weights = _row_weights(pairs, weights)
    with torch.enable_grad():
        wide = gate_up.detach().float().requires_grad_()
        hidden = _activate(wide, activation)
    (d_gate_up,) = torch.autograd.grad(hidden, wide, d_hidden * row_weights)
    d_rows = (hidden * d_hidden).sum(1)
    if down_bias is not None:
        d_rows += (_gather(pairs, grad, True).float() * _bias_rows(pairs, down_bias)).sum(1)
    d_weights = torch.zeros_like(weights)
    d_weights.view(-1)[pairs.ids] = d_rows
    return d_gate_up.to(gate_up.dtype), (hidden * row_weights).to(gate_up.dtype), d_weights


def add_outer_products(
    pairs: Pairs, total: Tensor, left: Tensor, left_by_token: bool, right: Tensor, right_by_token: bool
) -> None:
    """Adds `left.T @ right` over each expert's rows to that expert's part of the fp32 `total`."""
    left, right = _gather(pairs, left, left_by_token), _gather(pairs, right, right_by_token)
    totals = total.unflatten(0, (pairs.experts, -1))
    for expert, rows in _runs(pairs):
        add_product(totals[expert], left[rows].T, right[rows])


def add_row_sums(pairs: Pairs, total: Tensor, values: Tensor, weights: Tensor | None) -> None:
    """Adds each expert's rows to its part of `total`. With routing `weights`, `values` has a row for each token."""
    if weights is not None:
        values = _gather(pairs, values, True) * _row_weights(pairs, weights)
    totals = total.view(pairs.experts, -1)
    for expert, rows in _runs(pairs):
        totals[expert] += values[rows].sum(0, dtype=torch.float32)


def _runs(pairs: Pairs) -> list[tuple[int, slice]]:
    """Each expert in use, with its rows. The meta device has no values, so there the first expert gets all rows."""
    offsets = [0, len(pairs.ids)] if pairs.offsets.is_meta else pairs.offsets.tolist()
    bounds = enumerate(itertools.pairwise(offsets))
    return [(expert, slice(start, stop)) for expert, (start, stop) in bounds if start < stop]


def _multiply(pairs: Pairs, product: Product) -> Tensor:
    inputs = _gather(pairs, product.inputs, product.by_token)
    matrices = product.matrices.unflatten(0, (pairs.experts, -1))
    if not product.backward:
        matrices = matrices.mT
    is_aligned = all(size * inputs.element_size() % 16 == 0 for size in matrices.shape[1:])
    if is_aligned and inputs.is_cpu and inputs.numel():
        return F.grouped_mm(inputs, matrices, offs=pairs.offsets[1:])
    out = inputs.new_empty(len(inputs), matrices.shape[2])
    for expert, rows in _runs(pairs):
        torch.mm(inputs[rows], matrices[expert], out=out[rows])
    return out


def _gather(pairs: Pairs, values: Tensor, by_token: bool) -> Tensor:
    return values.index_select(0, pairs.ids // pairs.top_k) if by_token else values


def _row_weights(pairs: Pairs, weights: Tensor) -> Tensor:
    return weights.flatten().index_select(0, pairs.ids)[:, None]


def _bias_rows(pairs: Pairs, bias: Tensor) -> Tensor:
    return bias.view(pairs.experts, -1).repeat_interleave(pairs.offsets.diff(), 0, output_size=len(pairs.ids))


def _activate(gate_up: Tensor, activation: ClampedGLU | None) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    if activation is None:
        return F.silu(gate) * up
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
