"""A linear layer for the few rows of a decode step, with the ops around it fused in."""

from torch import Tensor

from mpt_kernels.backend import resolve_backend
from mpt_kernels.operands import needs_grad
from mpt_kernels.skinny import reference
from mpt_kernels.skinny.measured import measured_tilings
from mpt_kernels.skinny.operands import NO_GROUP, InputNorm, LowRank
from mpt_kernels.skinny.tiling import MAX_RANK, MAX_ROWS, Problem, Tiling, default_tiling

__all__ = ["NO_GROUP", "InputNorm", "LowRank", "Problem", "Tiling", "measured_tilings", "skinny_linear"]


def skinny_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: InputNorm | None = None,
    lora: LowRank | None = None,
    gated: bool = False,
    tiling: Tiling | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return `x @ weight.T + bias` for `x [rows, inputs]`, and the sum of `x` and the norm's residual, if it has one.

    `norm` comes before the product, and `lora` adds to it. With `gated`, `swiglu` follows, so the first half of the
    weight's rows is the gate. `tiling` replaces the kernel's own choice. There is no gradient.
    """
    _check_operands(x, weight, bias, norm, lora)
    if gated and len(weight) % 2:
        raise ValueError(f"A gated weight must have an even number of rows, not {len(weight)}.")
    if lora is not None:
        _check_projections(lora, len(weight), gated)
    problem = Problem(len(x), len(weight), x.shape[1], norm is not None, gated, lora.rank if lora else 0)
    if not problem.is_skinny:
        raise ValueError(
            f"skinny_linear takes up to {MAX_ROWS} rows and a LoRA rank up to {MAX_RANK}, "
            f"not {problem.rows} and {problem.rank}."
        )
    if resolve_backend(backend, x.device) == "torch":
        return reference.skinny_linear(x, weight, bias, norm, lora, gated)
    from mpt_kernels.skinny import launch

    tiling = tiling or measured_tilings(x.device, x.dtype).get(problem.bucket)
    tiling = tiling or default_tiling(problem.bucket, x.itemsize)
    return launch.skinny_linear(x, weight, bias, norm, lora, problem, tiling)


def _check_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: InputNorm | None, lora: LowRank | None
) -> None:
    if x.dim() != 2 or weight.dim() != 2:
        raise ValueError(f"x and the weight must be matrices, not {list(x.shape)} and {list(weight.shape)}.")
    outputs, inputs = len(weight), x.shape[1]
    expected = [("The weight", weight, [outputs, inputs]), ("The bias", bias, [outputs])]
    if norm is not None:
        expected += [("The residual", norm.residual, list(x.shape)), ("The norm's weight", norm.weight, [inputs])]
    if lora is not None:
        expected += [("lora_A", lora.lora_A, [len(lora.lora_A), inputs])]
        expected += [("lora_B", lora.lora_B, [outputs, lora.lora_B.shape[-1]])]
    for name, tensor, shape in expected:
        if tensor is not None and (list(tensor.shape), tensor.dtype, tensor.device) != (shape, x.dtype, x.device):
            raise ValueError(
                f"{name} must be {x.dtype} {shape} on {x.device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}."
            )
    if needs_grad(x, *(tensor for _, tensor, _ in expected)):
        raise ValueError("skinny_linear has no gradient: call it under torch.no_grad().")


def _check_projections(lora: LowRank, outputs: int, gated: bool) -> None:
    if sum(lora.widths) != outputs or min(lora.widths) < 1 or len(lora.groups) != len(lora.widths):
        raise ValueError(f"LoRA needs widths that add up to {outputs} and a group for each, not {lora[3:]}.")
    if gated and lora.widths != (outputs // 2, outputs // 2):
        raise ValueError(f"With a gate, LoRA's projections must be the weight's two halves, not {lora.widths}.")
    if lora.rank < 1 or min(lora.groups) < NO_GROUP or (max(lora.groups) + 1) * lora.rank > len(lora.lora_A):
        raise ValueError(f"lora_A has {len(lora.lora_A)} rows, which is not rank {lora.rank} for groups {lora.groups}.")
