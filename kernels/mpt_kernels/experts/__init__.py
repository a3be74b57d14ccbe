"""The experts of a mixture-of-experts layer: a gated MLP for each, and the weighted sum of their outputs.

Shapes: T tokens, k experts per token, E experts on this rank, H hidden size, I an expert's intermediate size.
"""

from types import ModuleType

import torch
from torch import Tensor

from mpt_kernels.backend import resolve_backend
from mpt_kernels.experts import reference
from mpt_kernels.experts.operands import ClampedGLU, ExpertLinear
from mpt_kernels.experts.passes import Experts, ExpertsFunction
from mpt_kernels.operands import needs_grad

__all__ = ["ClampedGLU", "ExpertLinear", "expert_mlp"]


def expert_mlp(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: ExpertLinear,
    down: ExpertLinear,
    *,
    first_expert: int = 0,
    all_experts: int | None = None,
    activation: ClampedGLU | None = None,
    max_pairs: int | None = None,
    recompute: bool = False,
    backend: str = "auto",
) -> Tensor:
    """For each row of `x [T, H]`, the sum of its experts' outputs times their fp32 `weights [T, k]`, as `[T, H]`.

    `gate_up.weight` is `[E * 2I, H]`, with each expert's gate rows before its up rows. `down.weight` is `[E * H, I]`.
    These are the E experts from `first_expert` on. Any other entry of `indices [T, k]`, such as -1, adds nothing, so
    the results and the gradients of `x` and `weights` are partial sums over the ranks that split the experts. The
    activation is SwiGLU unless one is given. `all_experts`, their number on all ranks, lets the kernels expect fewer
    rows than their buffers have, and choose their tiles for that.

    If an expert tensor has an fp32 `main_grad`, the backward pass adds its gradient there and leaves `grad` alone.

    The Triton kernels never tell the host how many pairs of a token and an expert are local. Their buffers have a row
    for each of the T * k pairs, or `max_pairs` rows if the caller knows that bound. Spare rows take memory but no
    arithmetic. A bound that is too low gives NaN, or an error in the reference implementation.

    The backward pass needs `x` and 2I values per row. With `recompute`, it computes those values again instead.
    """
    experts = _check_operands(x, indices, weights, gate_up, down)
    if first_expert < 0:
        raise ValueError(f"first_expert must be at least 0, not {first_expert}.")
    if max_pairs is not None and max_pairs < 0:
        raise ValueError(f"max_pairs must be at least 0, not {max_pairs}.")
    capacity = indices.numel() if max_pairs is None else min(max_pairs, indices.numel())

    ops: ModuleType = reference
    if resolve_backend(backend, x.device) == "triton":
        from mpt_kernels.experts import launch as ops

        ops.check_supported(x)
    x, weights = x.contiguous(), weights.contiguous()
    pairs = ops.sort_pairs(indices, first_expert, experts, capacity)
    if all_experts and max_pairs is None:
        pairs = pairs._replace(used_share=experts / all_experts)
    layer = Experts(ops, gate_up, down, activation)
    if needs_grad(x, weights, *layer.tensors):
        return ExpertsFunction.apply(layer, pairs, recompute, x, weights, *layer.tensors)
    return layer.forward(pairs, x, weights, keep=False)[0]


def _check_operands(x: Tensor, indices: Tensor, weights: Tensor, gate_up: ExpertLinear, down: ExpertLinear) -> int:
    """Returns the number of experts on this rank."""
    if x.dim() != 2 or not x.shape[1] or x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"x must be fp32, bf16 or fp16 [tokens, hidden], not {_describe(x)}.")
    tokens, hidden = x.shape
    if indices.dim() != 2 or indices.shape[0] != tokens or not indices.shape[1] or indices.is_floating_point():
        raise ValueError(f"indices must be integers [{tokens}, top_k], not {_describe(indices)}.")
    if weights.shape != indices.shape or weights.dtype != torch.float32:
        raise ValueError(f"weights must be float32 {list(indices.shape)}, not {_describe(weights)}.")
    if not x.device == indices.device == weights.device:
        raise ValueError(f"indices and weights must be on {x.device}, not {indices.device} and {weights.device}.")
    if down.weight.dim() != 2 or not down.weight.numel() or down.weight.shape[0] % hidden:
        raise ValueError(f"down.weight must be [experts * {hidden}, intermediate], not {_describe(down.weight)}.")
    experts, intermediate = down.weight.shape[0] // hidden, down.weight.shape[1]
    _check_linear("gate_up", gate_up, experts, 2 * intermediate, hidden, x)
    _check_linear("down", down, experts, hidden, intermediate, x)
    return experts


def _check_linear(name: str, linear: ExpertLinear, experts: int, outputs: int, inputs: int, x: Tensor) -> None:
    if (linear.lora_a is None) != (linear.lora_b is None):
        raise ValueError(f"{name} needs both lora_a and lora_b, or neither.")
    rank = 1 if linear.lora_b is None else max(linear.lora_b.shape[-1], 1)
    shapes = (experts * outputs, inputs), (experts * outputs,), (experts * rank, inputs), (experts * outputs, rank)
    for field, tensor, shape in zip(linear._fields, linear.tensors, shapes, strict=False):
        if tensor is None:
            continue
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, x.dtype, x.device):
            raise ValueError(
                f"{name}.{field} must be {x.dtype} {list(shape)} on {x.device} for {experts} experts, "
                f"not {_describe(tensor)} on {tensor.device}."
            )
        if not tensor.is_contiguous():
            raise ValueError(f"{name}.{field} must be contiguous.")
        total = getattr(tensor, "main_grad", None)
        if total is not None and (total.shape != shape or total.dtype != torch.float32 or not total.is_contiguous()):
            raise ValueError(f"{name}.{field}.main_grad must be contiguous fp32 {list(shape)}, not {_describe(total)}.")


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
